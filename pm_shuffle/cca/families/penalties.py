"""Weak priors for point fits. Each falls to zero at its boundary, so an optimum is admissible."""

import numpy as np

from pm_shuffle.cca.families.correlation import correlation_matrix, log_determinant

# Minus a log prior, its gradient, and a positive semi-definite matrix of curvatures.
Expansion = tuple[float, np.ndarray, np.ndarray]


def bounded_penalty(values: np.ndarray, bound: float, scale: float) -> Expansion | None:
    """Expand Σ x² / (2 scale² (1 − (x / bound)²)): near zero, a normal prior."""
    room = 1 - (values / bound) ** 2
    if not (room > 0).all():
        return None
    value = (values**2 / room).sum() / (2 * scale**2)
    return value, values / (room * scale) ** 2, np.diag((4 - 3 * room) / room**3 / scale**2)


def determinant_penalty(pairs: np.ndarray, values: np.ndarray) -> Expansion | None:
    """Expand −½ log det of the correlation matrix with the given entries."""
    value, inverse = log_determinant(correlation_matrix(pairs.max(initial=0) + 1, pairs, values))
    if value == -np.inf:
        return None
    first, second = pairs.T
    curvature = inverse[np.ix_(first, first)] * inverse[np.ix_(second, second)]
    curvature += inverse[np.ix_(first, second)] * inverse[np.ix_(second, first)]
    return -float(value) / 2, -inverse[first, second], curvature
