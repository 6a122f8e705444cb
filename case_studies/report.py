"""How the studies and benchmarks print their results."""

import pandas as pd


def print_table(title, rows, digits=3):
    """Print a DataFrame's columns, or a list of dicts, as a Markdown table."""
    table = pd.DataFrame(rows)
    cells = table.map(lambda value: f"{value:.{digits}f}" if isinstance(value, float) else value)
    print(f"\n{title}\n")
    for line in [table.columns, ["---"] * table.shape[1], *cells.to_numpy()]:
        print("|", " | ".join(map(str, line)), "|", flush=True)
