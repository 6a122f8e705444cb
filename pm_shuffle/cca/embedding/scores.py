"""Factor scores with their uncertainty, for known parameters."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import numba
import numpy as np
from scipy.linalg import block_diag
from scipy.special import softmax

from pm_shuffle.cca.data.answers import distinct_rows
from pm_shuffle.cca.embedding.composite import composite_modes
from pm_shuffle.cca.embedding.propagation import propagate
from pm_shuffle.cca.families.correlation import correlation_matrix
from pm_shuffle.cca.families.residuals import residual_correlation
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.laws.elimination import GraphTooWideError, plan_circuit
from pm_shuffle.cca.laws.exact import exact_logp
from pm_shuffle.cca.laws.pair_grids import edge_links
from pm_shuffle.cca.laws.parameters import Parameters

METHODS = ("auto", "exact", "composite")

# Takes codes (rows, items) and factors (rows, points, factors). Gives values and gradients.
LogPosterior = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

_CHUNK_ROWS = 1000
# Gauss–Hermite nodes on each axis, for as many factors as make a product rule affordable.
_NODES = {1: 21, 2: 9, 3: 5}
_MAX_STEPS = 12
# A normal approximation is final once a step moves it by less than this many of its own sds.
_SETTLED = 0.15


def factor_scores(
    codes: np.ndarray, graph: ItemGraph, parameters: Parameters, method: str = "auto"
) -> tuple[np.ndarray, np.ndarray, str]:
    """Return each row's scores and their sds, whatever the other rows, and the method used.

    "exact" gives the moments of the posterior under the full likelihood. "composite" gives the
    maximum of Silva's pairwise objective, and its root mean square distance from the factors.
    "auto" is "exact" or, if the graph is too wide, "normal": the posterior under normal residuals
    that have the edges' correlations.
    """
    method = _choose_method(graph, method)
    parameters = Parameters._make(np.array(each, dtype=float, order="C") for each in parameters)
    corr, slope, cutpoints, dependence = parameters
    (patterns, which), links = distinct_rows(codes), edge_links(graph)
    # A copula's residuals are not jointly normal, but normal ones of their correlations are near.
    residual = np.array(list(map(residual_correlation, *links[:, 2:4].T, dependence)), dtype=float)
    residual *= links[:, 4] * links[:, 5]
    joined, residuals = (
        graph.degree > 0,
        correlation_matrix(len(cutpoints), graph.edge_items, residual),
    )
    prior = block_diag(corr, residuals[np.ix_(joined, joined)])
    place = np.where(joined, len(corr) + np.cumsum(joined) - 1, -1)
    log_posterior = partial(_log_posterior, graph, parameters)

    def score(chunk: np.ndarray) -> np.ndarray:
        mean, covariance = propagate(chunk, graph.loadings, place, prior, slope, cutpoints)
        variance = np.einsum("nkk->nk", covariance)
        if method == "composite":
            mode = composite_modes(chunk, graph, parameters)
            mean, variance = mode, variance + (mode - mean) ** 2
        elif method == "exact" and (not graph.edges or graph.edge_family.is_copula):
            root = np.linalg.cholesky(covariance)
            if graph.edges:
                _fit_normal(log_posterior, chunk, mean, root)
                variance = (root**2).sum(axis=2)
            if len(corr) in _NODES:
                mean, variance = _integrate(log_posterior, chunk, mean, root)
        return np.stack([mean, np.sqrt(variance)])

    chunks = np.array_split(patterns, len(patterns) // _CHUNK_ROWS + 1)
    with ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS) as pool:
        mean, sd = np.concatenate(list(pool.map(score, chunks)), axis=1)
    return mean[which], sd[which], method


def _choose_method(graph: ItemGraph, method: str) -> str:
    if method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}, not {method!r}.")
    if method != "composite" and graph.edge_family.is_copula:
        try:
            plan_circuit(graph)
        except GraphTooWideError as error:
            if method == "exact":
                raise ValueError(f"{error} For scores, use method='auto'.") from None
            return "normal"
    return "exact" if method == "auto" else method


def _log_posterior(
    graph: ItemGraph, parameters: Parameters, codes: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    corr, *shared = parameters
    answers = np.repeat(codes, points.shape[1], axis=0).astype(np.int32)
    latent = np.ascontiguousarray(points).reshape(-1, len(corr))
    weights, circuit = np.ones(len(latent)), plan_circuit(graph)
    value, gradient, *_ = exact_logp(answers, latent, *shared, weights, circuit)
    pull = latent @ np.linalg.inv(corr)
    value -= (pull * latent).sum(axis=1) / 2
    return value.reshape(points.shape[:2]), (gradient - pull).reshape(points.shape)


def _fit_normal(
    log_posterior: LogPosterior, codes: np.ndarray, mean: np.ndarray, root: np.ndarray
) -> None:
    """Move each row's normal approximation, in place, to the closest one to its posterior.

    At the minimum of KL(normal ‖ posterior), the gradient of the log posterior averages zero,
    and its regression on the factors is minus the precision. The averages use 2 × factors
    points that are exact for cubics, and that spread over all axes.
    """
    size = mean.shape[1]
    angles = 2 * np.pi * np.outer(np.arange(size), np.arange(size)) / size
    nodes = np.vstack([np.cos(angles) + np.sin(angles), -np.cos(angles) - np.sin(angles)])
    active = np.arange(len(codes))
    for iteration in range(_MAX_STEPS):
        own = root[active]
        gradient = log_posterior(codes[active], mean[active, None] + nodes @ own.mT)[1] @ own
        precision = -nodes.T @ gradient / len(nodes)
        values, vectors = np.linalg.eigh((precision + precision.mT) / 2)
        # The posterior need not be log-concave. Bounded and shrinking steps keep this stable.
        values = values.clip(0.4, 10) ** (1 if iteration < 3 else 0.5)
        change = vectors * values[:, None] ** -0.5 @ vectors.mT
        step = change @ change @ gradient.mean(axis=1)[:, :, None]
        step = step.clip(-1, 1) * (1 if iteration < 3 else 0.5)
        mean[active] += (own @ step)[:, :, 0]
        root[active] = own @ change
        moved = np.maximum(np.abs(step[:, :, 0]), np.abs(np.log(values)) / 4)
        active = active[moved.max(axis=1) > _SETTLED]
        if not len(active):
            break


def _integrate(
    log_posterior: LogPosterior, codes: np.ndarray, mean: np.ndarray, root: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return posterior means and variances by Gauss–Hermite quadrature around a normal."""
    size = mean.shape[1]
    nodes, weights = (
        np.array(list(product(axis, repeat=size)))
        for axis in np.polynomial.hermite_e.hermegauss(_NODES[size])
    )
    points = mean[:, None] + nodes @ root.mT
    offset = (np.log(weights) + nodes**2 / 2).sum(axis=1)
    mass = softmax(log_posterior(codes, points)[0] + offset, axis=1)[:, :, None]
    mean = (mass * points).sum(axis=1)
    return mean, (mass * (points - mean[:, None]) ** 2).sum(axis=1)
