"""What the studies of structure learning measure."""

import numpy as np

METHODS = ["single_shot", "pairwise", "latent", "posterior"]


def errors(truth, edges, slope):
    """Return the numbers of missed and false edges, and the slopes' mean squared error."""
    true, found = set(map(frozenset, truth.graph.edges)), set(map(frozenset, edges))
    squared = np.mean((np.asarray(slope) - truth.slope) ** 2)
    return {"missed": len(true - found), "false": len(found - true), "slope MSE": squared}
