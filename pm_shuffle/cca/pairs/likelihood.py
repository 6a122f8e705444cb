"""Two log likelihoods of the pair tables, compiled, with their gradients.

Each takes ``corr, slope, cutpoints, dependence`` and then the arrays that its companion
function prepares. Each returns the value and its gradient in those four. Neither checks that
the parameters are valid.
"""

import math

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular

from pm_shuffle.backend.jit import jit
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.laws.pair_grids import (
    CORR,
    CUT_1,
    CUT_2,
    DEPENDENCE,
    SLOPE_1,
    SLOPE_2,
    SMALLEST_CELL,
    VALUE,
    corners,
    edge_links,
    make_links,
    pair_cdfs,
)
from pm_shuffle.cca.pairs.fit import fit_graph
from pm_shuffle.cca.pairs.statistics import PairStatistics
from pm_shuffle.cca.pairs.tables import PairTables

Gradient = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
ValueAndGradient = tuple[float, np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def composite_arrays(tables: PairTables, graph: ItemGraph, family: str) -> tuple[np.ndarray, ...]:
    """Return the constant arguments of `composite_loglik`."""
    edges = tables.edge_pairs(graph)
    others = np.setdiff1d(np.arange(len(tables.counts)), edges)
    first, second = tables.pairs
    plain = make_links(first[others], second[others], 0 * graph.degree, graph.is_reversed)
    links = np.vstack([edge_links(graph, family), plain])
    return graph.item_factor, links, np.ascontiguousarray(tables.joint[np.append(edges, others)])


def calibrated_arrays(
    statistics: PairStatistics, graph: ItemGraph, family: str
) -> tuple[np.ndarray, ...]:
    """Return the constant arguments of `calibrated_loglik`.

    The statistics are reduced to one for each parameter: the thresholds, the diagonally weighted
    scores of the pairs without an edge, and each edge's own correlation. Their covariance is the
    sandwich estimate, so the likelihood's curvature is the Godambe information.
    """
    fit = fit_graph(statistics, graph, "gaussian")
    fit.warn_unless_converged()
    model, tables = fit.model, statistics.tables
    edges, n_shared = model.edge_pairs, model.n_shared
    slopes = model.common(fit.vector)[1]
    weight = 1 / statistics.variance
    weight[edges] = 0
    scores = slopes * weight[:, None] * (model.columns >= 0)
    entries = np.ones(len(edges)), (np.arange(len(edges)), edges)
    own = sparse.csr_array(entries, shape=(len(edges), len(weight)))
    covariance = statistics.covariance(sparse.vstack([model.scatter(scores).T, own], format="csr"))

    # With few rows the covariance is noisy or singular. Shrink it toward independence on the
    # scale of the estimates, where that leaves each one's standard error as it is.
    item = np.nonzero(np.isfinite(statistics.thresholds))[0]
    shared, last = slice(len(item), len(item) + n_shared), slice(len(item) + n_shared, None)
    jacobian = model.scatter(slopes)
    inverse = np.linalg.inv((model.scatter(scores).T @ jacobian).toarray() + np.eye(n_shared))
    basis = np.eye(len(covariance))
    basis[shared, shared] = inverse
    basis[last, shared] = -(jacobian[edges] @ inverse) * tables.testable[edges, None]
    covariance = basis @ covariance @ basis.T
    group = np.append(item, -1 - np.arange(len(covariance) - len(item)))
    n_rows = tables.margins.sum(axis=1).min()
    covariance *= np.where(group[:, None] == group, 1, n_rows / (n_rows + len(group) / 4))
    # A statistic without any data is always zero; any variance serves for it.
    covariance += np.diag(covariance.diagonal() == 0)
    whitening = solve_triangular(np.linalg.cholesky(covariance), basis, lower=True)
    return (
        graph.item_factor,
        edge_links(graph, family),
        corners(statistics.expected_influence[edges]),
        statistics.thresholds,
        tables.square(statistics.correlation),
        np.maximum(model.columns[:, 2], 0),
        scores,
        np.ascontiguousarray(whitening),
    )


@jit
def _grids(
    corr: np.ndarray,
    slope: np.ndarray,
    cutpoints: np.ndarray,
    dependence: np.ndarray,
    item_factor: np.ndarray,
    links: np.ndarray,
) -> np.ndarray:
    """Evaluate pairs, of which the first are the edges."""
    factor_corr, padded = np.ones(len(links)), np.zeros(len(links))
    for pair in range(len(links)):
        one, other = item_factor[links[pair, 0]], item_factor[links[pair, 1]]
        if one != other:
            factor_corr[pair] = (corr[one, other] + corr[other, one]) / 2
        if pair < len(dependence):
            padded[pair] = dependence[pair]
    return pair_cdfs(links, factor_corr, padded, slope.copy(), cutpoints.copy())


@jit
def _pull_back(
    grid: np.ndarray,
    weights: np.ndarray,
    scale: float,
    pair: int,
    item_factor: np.ndarray,
    links: np.ndarray,
    gradient: Gradient,
) -> None:
    """Add the gradient of scale × Σ weights × grid."""
    by_corr, by_slope, by_cutpoints, by_dependence = gradient
    i, j, size = links[pair, 0], links[pair, 1], len(weights)
    for k in range(1, size):
        for m in range(1, size):
            weight = scale * weights[k, m]
            by_slope[i] += weight * grid[SLOPE_1, k, m]
            by_slope[j] += weight * grid[SLOPE_2, k, m]
            if k < size - 1:
                by_cutpoints[i, k - 1] += weight * grid[CUT_1, k, m]
            if m < size - 1:
                by_cutpoints[j, m - 1] += weight * grid[CUT_2, k, m]
            if item_factor[i] != item_factor[j]:
                by_corr[item_factor[i], item_factor[j]] += weight * grid[CORR, k, m] / 2
                by_corr[item_factor[j], item_factor[i]] += weight * grid[CORR, k, m] / 2
            if pair < len(by_dependence):
                by_dependence[pair] += weight * grid[DEPENDENCE, k, m]


@jit
def composite_loglik(
    corr: np.ndarray,
    slope: np.ndarray,
    cutpoints: np.ndarray,
    dependence: np.ndarray,
    item_factor: np.ndarray,
    links: np.ndarray,
    counts: np.ndarray,
) -> ValueAndGradient:
    """Return the sum over pairs of their tables' log likelihoods, and its gradient."""
    grids = _grids(corr, slope, cutpoints, dependence, item_factor, links)
    by_corr, by_slope = np.zeros(corr.shape), np.zeros(len(slope))
    gradient = by_corr, by_slope, np.zeros(cutpoints.shape), np.zeros(len(dependence))
    value, size = 0.0, counts.shape[1]
    for pair in range(len(links)):
        cdf, weights = grids[pair, VALUE], np.zeros((size + 1, size + 1))
        for k in range(size):
            for m in range(size):
                mass = cdf[k + 1, m + 1] - cdf[k, m + 1] - cdf[k + 1, m] + cdf[k, m]
                if mass < SMALLEST_CELL:
                    value += counts[pair, k, m] * math.log(SMALLEST_CELL)
                    continue
                value += counts[pair, k, m] * math.log(mass)
                ratio = counts[pair, k, m] / mass
                weights[k + 1, m + 1] += ratio
                weights[k, m + 1] -= ratio
                weights[k + 1, m] -= ratio
                weights[k, m] += ratio
        _pull_back(grids[pair], weights, 1.0, pair, item_factor, links, gradient)
    return value, by_corr, by_slope, gradient[2], gradient[3]


@jit(fastmath={"contract", "reassoc"})
def _quadratic_form(whitening: np.ndarray, misfit: np.ndarray) -> tuple[float, np.ndarray]:
    value, pull = 0.0, np.zeros(len(misfit))
    for row in range(len(whitening)):
        z = 0.0
        for column in range(len(misfit)):
            z += whitening[row, column] * misfit[column]
        value -= z * z / 2
        for column in range(len(misfit)):
            pull[column] -= z * whitening[row, column]
    return value, pull


@jit
def calibrated_loglik(
    corr: np.ndarray,
    slope: np.ndarray,
    cutpoints: np.ndarray,
    dependence: np.ndarray,
    item_factor: np.ndarray,
    links: np.ndarray,
    edge_weights: np.ndarray,
    thresholds: np.ndarray,
    observed: np.ndarray,
    corr_place: np.ndarray,
    scores: np.ndarray,
    whitening: np.ndarray,
) -> ValueAndGradient:
    """Return the normal log likelihood of the reduced statistics, and its gradient."""
    n_items, n_edges = len(slope), len(links)
    shrink = np.empty(n_items)
    misfit, place = np.zeros(len(whitening)), 0
    for i in range(n_items):
        shrink[i] = 1 / math.sqrt(1 + slope[i] ** 2)
        for k in range(thresholds.shape[1]):
            if thresholds[i, k] != np.inf:
                misfit[place] = cutpoints[i, k] * shrink[i] - thresholds[i, k]
                place += 1
    start, pair = place, 0
    for i in range(n_items):
        for j in range(i + 1, n_items):
            one, other = item_factor[i], item_factor[j]
            rho = 1.0 if one == other else (corr[one, other] + corr[other, one]) / 2
            gap = slope[i] * shrink[i] * slope[j] * shrink[j] * rho - observed[i, j]
            misfit[start + i] += scores[pair, 0] * gap
            misfit[start + j] += scores[pair, 1] * gap
            misfit[start + corr_place[pair]] += scores[pair, 2] * gap
            pair += 1
    grids = _grids(corr, slope, cutpoints, dependence, item_factor, links)
    last = len(misfit) - n_edges
    for edge in range(n_edges):
        for k in range(grids.shape[2]):
            for m in range(grids.shape[2]):
                misfit[last + edge] += edge_weights[edge, k, m] * grids[edge, VALUE, k, m]

    value, pull = _quadratic_form(whitening, misfit)

    by_corr, by_slope = np.zeros(corr.shape), np.zeros(n_items)
    gradient = by_corr, by_slope, np.zeros(cutpoints.shape), np.zeros(n_edges)
    place = pair = 0
    for i in range(n_items):
        for k in range(thresholds.shape[1]):
            if thresholds[i, k] != np.inf:
                gradient[2][i, k] = pull[place] * shrink[i]
                by_slope[i] -= pull[place] * cutpoints[i, k] * slope[i] * shrink[i] ** 3
                place += 1
        for j in range(i + 1, n_items):
            one, other = item_factor[i], item_factor[j]
            rho = 1.0 if one == other else (corr[one, other] + corr[other, one]) / 2
            by_gap = scores[pair, 0] * pull[start + i] + scores[pair, 1] * pull[start + j]
            by_gap += scores[pair, 2] * pull[start + corr_place[pair]]
            by_gap *= shrink[i] * shrink[j]
            by_slope[i] += by_gap * rho * slope[j] * shrink[i] ** 2
            by_slope[j] += by_gap * rho * slope[i] * shrink[j] ** 2
            if one != other:
                by_corr[one, other] += by_gap * slope[i] * slope[j] / 2
                by_corr[other, one] += by_gap * slope[i] * slope[j] / 2
            pair += 1
    for edge in range(n_edges):
        scale = pull[last + edge]
        _pull_back(grids[edge], edge_weights[edge], scale, edge, item_factor, links, gradient)
    return value, by_corr, by_slope, gradient[2], gradient[3]
