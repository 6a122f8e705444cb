"""Priors for a questionnaire's constrained parameters, the same on both PyMC lines."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor.variable import TensorVariable
from scipy.special import ndtr

from pm_shuffle.cca.data.encoding import MAX_CATEGORIES
from pm_shuffle.cca.families.family import residual_log_determinant
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.models.checks import as_parameter
from pm_shuffle.cca.models.transforms import Rescaled

_GIBBS_SWEEPS = 30


def correlation_prior(name: str, graph: ItemGraph, eta: float = 2.0) -> TensorVariable:
    """Add the factors' correlation matrix to the model, with an LKJ prior.

    The free variable ``{name}_partial`` holds partial correlations, mapped to (0, 1), so that
    every step of a sampler gives a valid matrix. The graph's uncorrelated factors get zeros.

    Parameters
    ----------
    name : str
    graph : ItemGraph
    eta : float
        The density is det(corr)^(eta − 1): 1 is uniform, and more favours independence.

    Examples
    --------
    >>> graph = ItemGraph({"manager": ["a", "b"], "leaving": ["c", "d"]})
    >>> with pm.Model(coords=graph.coords):
    ...     corr = correlation_prior("corr", graph)
    """
    if graph.is_correlated.sum() < 2:
        return pt.constant(np.eye(len(graph.factors)))
    shape = partial_shapes(graph.is_correlated.sum(), eta)
    root = correlation_root(pm.Beta(f"{name}_partial", shape, shape), graph)
    return record_correlation(name, graph, root)


def partial_shapes(size: int, eta: float) -> np.ndarray:
    """Return the Beta shapes under which a C-vine's partial correlations give the LKJ law."""
    if not eta > 0:
        raise ValueError(f"eta must be positive, not {eta!r}.")
    return eta + (size - 2 - np.tril_indices(size, -1)[1]) / 2


def correlation_root(shares: TensorVariable, graph: ItemGraph) -> TensorVariable:
    """Return the Cholesky factor for partial correlations that are mapped to (0, 1)."""
    size, free = len(graph.factors), np.outer(graph.is_correlated, graph.is_correlated)
    partial = pt.zeros((size, size))[np.nonzero(np.tril(free, -1))].set(2 * shares - 1)
    used = pt.log1p(-(partial**2))
    return (partial + np.eye(size)) * pt.exp((pt.cumsum(used, axis=1) - used) / 2)


def partial_shares(corr: np.ndarray) -> np.ndarray:
    """Return the argument of `correlation_root` that gives a correlation matrix."""
    root = np.linalg.cholesky(corr)
    below = np.tril_indices(len(corr), -1)
    left = 1 - np.cumsum(root**2, axis=1) + root**2
    return (root[below] / np.sqrt(left[below]) + 1) / 2


def record_correlation(name: str, graph: ItemGraph, root: TensorVariable) -> TensorVariable:
    """Add the correlation matrix of a Cholesky factor to the trace."""
    # Rounding errors on the diagonal would look like a chain that mixes badly.
    product = (root[:, None] * root).sum(axis=2)
    corr = pt.where(np.eye(len(graph.factors), dtype=bool), 1.0, product)
    return pm.Deterministic(name, corr, dims=_dims(graph, "factor", "other_factor"))


def cutpoints_prior(
    name: str, graph: ItemGraph, n_levels: int | Sequence[int], slope: Any
) -> TensorVariable:
    """Add each item's cutpoints to the model, under which all shares of its levels are as likely.

    The shares of an item's levels in the population are Dirichlet(1, …, 1), whatever its slope.
    The free variable ``{name}_share`` holds the share of each level among the answers at that
    level or above. Cutpoints increase in prior draws too, and shorter rows end in ``inf``.

    Parameters
    ----------
    name : str
    graph : ItemGraph
    n_levels : int or sequence of int
        The number of levels of all items, or of each.
    slope : tensor, shape (items,)
        On each item's own factor.

    Examples
    --------
    >>> graph = ItemGraph({"mood": ["a", "b", "c"]})
    >>> with pm.Model(coords=graph.coords):
    ...     slope = pm.HalfNormal("slope", 2, dims="item")
    ...     cutpoints = cutpoints_prior("cutpoints", graph, [5, 5, 2], slope)
    """
    sizes = as_parameter(n_levels, "n_levels", graph.items).eval(mode="FAST_COMPILE")
    if not np.isin(sizes, range(2, MAX_CATEGORIES + 1)).all():
        raise ValueError(f"n_levels must be whole numbers from 2 to {MAX_CATEGORIES}: {n_levels}.")
    sizes = sizes.astype(int)
    shares = pm.Beta(f"{name}_share", 1, levels_above(sizes))
    cutpoints = cutpoints_from_shares(shares, sizes, as_parameter(slope, "slope", graph.items) ** 2)
    return record_cutpoints(name, graph, cutpoints, sizes)


def levels_above(sizes: np.ndarray) -> np.ndarray:
    """Return the number of levels above each cutpoint, item by item."""
    return np.concatenate([np.arange(size - 1, 0, -1) for size in sizes])


def cutpoints_from_shares(
    shares: TensorVariable, sizes: np.ndarray, variance: TensorVariable
) -> TensorVariable:
    """Return the cutpoints at which each level takes its share of the answers that are left.

    ``variance`` is that of each item's predictor.
    """
    exists = np.arange(1, sizes.max()) < sizes[:, None]
    log_left = pt.zeros(exists.shape)[np.nonzero(exists)].set(pt.log1p(-shares))
    thresholds = np.sqrt(2) * pt.erfcinv(2 * pt.exp(pt.cumsum(log_left, axis=1)))
    return pt.where(exists, thresholds * pt.sqrt(1 + variance)[:, None], np.inf)


def level_shares(thresholds: np.ndarray) -> np.ndarray:
    """Return the shares that give standard normal thresholds."""
    left = np.pad(ndtr(-thresholds), [(0, 0), (1, 0)], constant_values=1)
    exists = np.isfinite(thresholds)
    return 1 - left[:, 1:][exists] / left[:, :-1][exists]


def record_cutpoints(
    name: str, graph: ItemGraph, cutpoints: TensorVariable, sizes: np.ndarray
) -> TensorVariable:
    """Add cutpoints to the trace. The one at level k lies between the codes k and k + 1."""
    pm.modelcontext(None).add_coord(f"{name}_level", range(sizes.max() - 1))
    return pm.Deterministic(name, cutpoints, dims=(*_dims(graph, "item"), f"{name}_level"))


def residual_prior(name: str, graph: ItemGraph, eta: float = 2.0, **kwargs: Any) -> TensorVariable:
    """Add the ``dependence`` of Gaussian edges to the model, with a positive definite prior.

    The density is proportional to det(R)^(eta − 1), where the correlation matrix R of the
    residuals is zero away from the edges. Prior draws come from a short run of Gibbs sampling.

    Parameters
    ----------
    name : str
    graph : ItemGraph
    eta : float
        At least 1. More favours independence.
    **kwargs
        Passed to ``pm.CustomDist``.

    Examples
    --------
    >>> graph = ItemGraph({"mood": ["a", "b", "c", "d", "e"]}, edges=[("a", "b"), ("b", "c")])
    >>> with pm.Model(coords=graph.coords):
    ...     dependence = residual_prior("dependence", graph)
    """
    if not eta >= 1:
        raise ValueError(f"eta must be at least 1, not {eta!r}.")
    if not graph.edges:
        return pt.zeros(0)

    def logp(value: TensorVariable, _: TensorVariable) -> TensorVariable:
        log_determinant = residual_log_determinant(graph.edge_items, value)
        return pt.where(log_determinant > -np.inf, (eta - 1) * log_determinant, -np.inf)

    def random(_: np.ndarray, rng: np.random.Generator, size: Any = None) -> np.ndarray:
        shape = () if size is None else tuple(size)
        draws = [_draw_residuals(rng, graph, eta) for _ in np.ndindex(shape)]
        return np.reshape(draws, (*shape, len(graph.edges)))

    # Samplers start within ±1 of zero on the transformed scale. A diagonally dominant matrix is
    # positive definite, so this scale makes every such start valid.
    defaults = {
        "default_transform": Rescaled(1 / graph.degree[graph.edge_items].max(axis=1), "tanh"),
        "support_point": lambda rv, *_: pt.zeros(rv.shape),
    }
    return pm.CustomDist(
        name,
        np.zeros(len(graph.edges)),
        logp=logp,
        random=random,
        signature="(e)->(e)",
        dims=_dims(graph, "edge"),
        class_name="SparseLKJ",
        **defaults | kwargs,
    )


def _draw_residuals(rng: np.random.Generator, graph: ItemGraph, eta: float) -> np.ndarray:
    """Given the other entries, one entry is Beta(eta, eta) on the range that keeps R valid."""
    matrix = np.eye(len(graph.degree))
    for _ in range(_GIBBS_SWEEPS):
        inverse = np.linalg.inv(matrix)
        for pair in graph.edge_items:
            (i, j), block = pair, np.ix_(pair, pair)
            given = np.linalg.inv(inverse[block])
            reach = np.sqrt(given[0, 0] * given[1, 1])
            step = reach * (2 * rng.beta(eta, eta) - 1) - given[0, 1]
            matrix[i, j] = matrix[j, i] = matrix[i, j] + step
            change = np.array([[0, step], [step, 0]])
            gain = np.linalg.solve(np.eye(2) + change @ inverse[block], change)
            inverse -= inverse[:, pair] @ gain @ inverse[pair]
    return matrix[tuple(graph.edge_items.T)]


def _dims(graph: ItemGraph, *names: str) -> tuple[str, ...]:
    """Return dimensions of the graph, and add those that the model lacks."""
    pm.modelcontext(None).add_coords({name: graph.coords[name] for name in names})
    return names
