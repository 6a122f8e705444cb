"""What the studies of structure learning measure, and how they print it."""

import numpy as np
import pandas as pd

METHODS = ["single_shot", "pairwise", "latent", "posterior"]


def errors(truth, edges, slope):
    """Return the numbers of missed and false edges, and the slopes' mean squared error."""
    true, found = set(map(frozenset, truth.graph.edges)), set(map(frozenset, edges))
    squared = np.mean((np.asarray(slope) - truth.slope) ** 2)
    return {"missed": len(true - found), "false": len(found - true), "slope MSE": squared}


def print_table(title, rows, digits=3):
    """Print a DataFrame's columns, or a list of dicts, as a Markdown table."""
    table = pd.DataFrame(rows)
    cells = table.map(lambda value: f"{value:.{digits}f}" if isinstance(value, float) else value)
    print(f"\n{title}\n")
    for line in [table.columns, ["---"] * table.shape[1], *cells.to_numpy()]:
        print("|", " | ".join(map(str, line)), "|", flush=True)
