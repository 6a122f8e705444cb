"""The families of edges. Each holds its kernel, its bounds, its priors and its start."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pm_shuffle.cca.families.correlation import CorrelationLogDet
from pm_shuffle.cca.families.penalties import Expansion, bounded_penalty, determinant_penalty
from pm_shuffle.cca.families.residuals import draw_frank, draw_gaussian


@dataclass(frozen=True, eq=False)
class EdgeFamily:
    """How edges join their items' residuals. Functions take the edges' items and parameters.

    Attributes
    ----------
    is_copula : bool
        Whether an item shares itself among its edges' copulas, or all residuals are one normal.
    draw : callable
        The compiled kernel that draws answers.
    admits, rule : callable, str
        Whether a tensor of parameters is within the bounds, and those in words.
    penalty : callable
        The weak prior of a point fit. Gives None where no fit can be.
    prior : float
        For `cca_model`: a copula parameter's standard deviation, or else the LKJ shape.
    start : float
        A point fit starts at this multiple of the residual correlation.
    """

    name: str
    is_copula: bool
    draw: Callable[..., np.ndarray]
    admits: Callable[[np.ndarray, Any], Any]
    rule: str
    penalty: Callable[[np.ndarray, np.ndarray], Expansion | None]
    prior: float
    start: float


def residual_log_determinant(edge_items: np.ndarray, dependence: Any) -> Any:
    """Return the log determinant of the residuals' correlations, which no reversal changes."""
    joined, ends = np.unique(edge_items, return_inverse=True)
    half = pt.zeros((len(joined),) * 2)[tuple(ends.reshape(-1, 2).T)].set(dependence)
    return CorrelationLogDet()(half + half.T + np.eye(len(joined)))[0]


# Products of two exp(−θ) must stay inside the range of a double.
_LARGEST_THETA = 300

FRANK = EdgeFamily(
    "frank",
    is_copula=True,
    draw=draw_frank,
    admits=lambda _, theta: pt.all(pt.abs(theta) <= _LARGEST_THETA),
    rule=f"|dependence| <= {_LARGEST_THETA}",
    penalty=lambda _, theta: bounded_penalty(theta, bound=50.0, scale=10.0),
    prior=10.0,
    start=8.0,
)
GAUSSIAN = EdgeFamily(
    "gaussian",
    is_copula=False,
    draw=draw_gaussian,
    admits=lambda edges, rho: not len(edges) or residual_log_determinant(edges, rho) > -np.inf,
    rule="dependence holds residual correlations that form a positive definite matrix",
    penalty=determinant_penalty,
    prior=2.0,
    start=1.0,
)

FAMILIES = {family.name: family for family in (FRANK, GAUSSIAN)}
