"""Two log likelihoods of the pair tables, compiled, with their gradients.

Each takes the parameters and then the arrays that its companion function prepares, and returns the
value and its gradient. Neither checks that the parameters are valid.
"""

import math

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag, solve_triangular

from pm_shuffle.backend.jit import jit
from pm_shuffle.cca.families.family import GAUSSIAN
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.laws import pair_grids as layer
from pm_shuffle.cca.laws.pair_grids import SMALLEST_CELL, corners, edge_links, make_links, pair_cdfs
from pm_shuffle.cca.laws.parameters import Parameters
from pm_shuffle.cca.pairs.fit import fit_graph
from pm_shuffle.cca.pairs.implied import implied_correlations, to_parameters
from pm_shuffle.cca.pairs.statistics import PairStatistics
from pm_shuffle.cca.pairs.tables import PairTables


def composite_arrays(tables: PairTables, graph: ItemGraph) -> tuple[np.ndarray, ...]:
    """Return the constant arguments of `composite_loglik`."""
    edges = tables.edge_pairs(graph)
    others = np.setdiff1d(np.arange(len(tables.counts)), edges)
    first, second = tables.pairs
    plain = make_links(first[others], second[others], 0 * graph.degree, graph.is_reversed)
    links = np.vstack([edge_links(graph), plain])
    return graph.item_factor, links, np.ascontiguousarray(tables.joint[np.append(edges, others)])


def calibrated_arrays(statistics: PairStatistics, graph: ItemGraph) -> tuple[np.ndarray, ...]:
    """Return the constant arguments of `calibrated_loglik`.

    The statistics are reduced to one for each parameter: the thresholds, the diagonally weighted
    sums over the pairs without an edge, and each edge's own correlation. Their covariance is the
    sandwich estimate, so the likelihood's curvature is the Godambe information.
    """
    fit = fit_graph(statistics, graph.with_family(GAUSSIAN))
    fit.warn_unless_converged()
    pattern, edges = fit.model.pattern, fit.model.edge_pairs
    slopes, weight = pattern.correlations(fit.vector)[1], 1 / statistics.variance
    weight[edges] = 0
    weighted = slopes * weight[pattern.terms[:, 3], None] * (pattern.terms[:, :3] >= 0)
    projection, jacobian = pattern.jacobian(weighted).T, pattern.jacobian(slopes)

    # The bread turns the statistics into estimates: an edge's is what the factors leave.
    inverse = np.linalg.inv((projection @ jacobian).toarray() + np.eye(pattern.size))
    bread = block_diag(inverse, np.eye(len(edges)))
    left = -(jacobian[edges] @ inverse) * statistics.tables.testable[edges, None]
    bread[pattern.size :, : pattern.size] = left
    own = sparse.eye_array(len(weight), format="csr")[edges]
    covariance = statistics.sandwich(sparse.vstack([projection, own], format="csr"), bread)
    basis = block_diag(np.eye(len(covariance) - len(bread)), bread)
    whitening = solve_triangular(_shrunk_root(statistics, covariance), basis, lower=True)

    of_edges = graph.item_factor, edge_links(graph), corners(statistics.expected_influence[edges])
    observed = statistics.thresholds, statistics.correlation
    return *of_edges, *observed, pattern.terms, weighted, np.ascontiguousarray(whitening)


def _shrunk_root(statistics: PairStatistics, covariance: np.ndarray) -> np.ndarray:
    """Shrink a covariance toward independence, as few rows leave it noisy, and factorise it."""
    item = np.nonzero(np.isfinite(statistics.thresholds))[0]
    group = np.append(item, -1 - np.arange(len(covariance) - len(item)))
    n_rows = statistics.tables.margins.sum(axis=1).min()
    shrunk = covariance * np.where(group[:, None] == group, 1, n_rows / (n_rows + len(group) / 4))
    # A statistic without any data is always zero; any variance serves for it.
    return np.linalg.cholesky(shrunk + np.diag(shrunk.diagonal() == 0))


@jit
def _zeros_like(parameters: Parameters) -> Parameters:
    corr, slope, cutpoints, dependence = parameters
    return Parameters(0 * corr, 0 * slope, np.zeros(cutpoints.shape), 0 * dependence)


@jit
def _grids(parameters: Parameters, item_factor: np.ndarray, links: np.ndarray) -> np.ndarray:
    """Evaluate pairs, of which the first are the edges."""
    corr, slope, cutpoints, dependence = parameters
    factor_corr, padded = np.ones(len(links)), np.zeros(len(links))
    for pair in range(len(links)):
        one, other = item_factor[links[pair, 0]], item_factor[links[pair, 1]]
        if one != other:
            factor_corr[pair] = (corr[one, other] + corr[other, one]) / 2
        if pair < len(dependence):
            padded[pair] = dependence[pair]
    return pair_cdfs(links, factor_corr, padded, slope, cutpoints)


@jit
def _pull_back(
    grid: np.ndarray,
    weights: np.ndarray,
    pair: int,
    item_factor: np.ndarray,
    links: np.ndarray,
    gradient: Parameters,
) -> None:
    """Add the gradient of Σ weights × grid."""
    by_corr, by_slope, by_cutpoints, by_dependence = gradient
    i, j, size = links[pair, 0], links[pair, 1], len(weights)
    for k in range(1, size):
        for m in range(1, size):
            weight = weights[k, m]
            by_slope[i] += weight * grid[layer.SLOPE_1, k, m]
            by_slope[j] += weight * grid[layer.SLOPE_2, k, m]
            if k < size - 1:
                by_cutpoints[i, k - 1] += weight * grid[layer.CUT_1, k, m]
            if m < size - 1:
                by_cutpoints[j, m - 1] += weight * grid[layer.CUT_2, k, m]
            if item_factor[i] != item_factor[j]:
                by_corr[item_factor[i], item_factor[j]] += weight * grid[layer.CORR, k, m] / 2
                by_corr[item_factor[j], item_factor[i]] += weight * grid[layer.CORR, k, m] / 2
            if pair < len(by_dependence):
                by_dependence[pair] += weight * grid[layer.DEPENDENCE, k, m]


@jit
def composite_loglik(
    parameters: Parameters, item_factor: np.ndarray, links: np.ndarray, counts: np.ndarray
) -> tuple[float, Parameters]:
    """Return the sum over pairs of their tables' log likelihoods, and its gradient."""
    grids, gradient = _grids(parameters, item_factor, links), _zeros_like(parameters)
    value, size = 0.0, counts.shape[1]
    for pair in range(len(links)):
        cdf, weights = grids[pair, layer.VALUE], np.zeros((size + 1, size + 1))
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
        _pull_back(grids[pair], weights, pair, item_factor, links, gradient)
    return value, gradient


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
    parameters: Parameters,
    item_factor: np.ndarray,
    links: np.ndarray,
    edge_weights: np.ndarray,
    thresholds: np.ndarray,
    observed: np.ndarray,
    terms: np.ndarray,
    weighted: np.ndarray,
    whitening: np.ndarray,
) -> tuple[float, Parameters]:
    """Return the normal log likelihood of the reduced statistics, and its gradient."""
    corr, slope, cutpoints, _ = parameters
    shrink, finite = 1 / np.sqrt(1 + slope**2), np.argwhere(thresholds != np.inf)
    upper = np.column_stack(np.triu_indices(len(corr), 1))
    start, last = len(finite), len(whitening) - len(links)
    vector, misfit = np.ones(last - start + 1), np.zeros(len(whitening))
    for i in range(len(slope)):
        vector[i] = slope[i] * shrink[i]
    for at, (k, m) in enumerate(upper):
        vector[len(slope) + at] = (corr[k, m] + corr[m, k]) / 2

    implied, slopes = implied_correlations(terms, vector, len(observed))
    grids = _grids(parameters, item_factor, links)
    for at, (i, k) in enumerate(finite):
        misfit[at] = cutpoints[i, k] * shrink[i] - thresholds[i, k]
    misfit[start:last] = to_parameters(terms, weighted, implied - observed, last - start)
    for edge, k, m in np.ndindex(edge_weights.shape):
        misfit[last + edge] += edge_weights[edge, k, m] * grids[edge, layer.VALUE, k, m]
    value, pull = _quadratic_form(whitening, misfit)

    gradient, by_pair = _zeros_like(parameters), np.zeros(len(observed))
    for term, which in np.ndindex(weighted.shape):
        by_pair[terms[term, 3]] += weighted[term, which] * pull[start + terms[term, which]]
    by_vector = to_parameters(terms, slopes, by_pair, last - start)
    for i in range(len(slope)):
        gradient.slope[i] = by_vector[i] * shrink[i] ** 3
    for at, (k, m) in enumerate(upper):
        gradient.corr[k, m] = gradient.corr[m, k] = by_vector[len(slope) + at] / 2
    for at, (i, k) in enumerate(finite):
        gradient.cutpoints[i, k] = pull[at] * shrink[i]
        gradient.slope[i] -= pull[at] * cutpoints[i, k] * slope[i] * shrink[i] ** 3
    for edge in range(len(links)):
        weights = pull[last + edge] * edge_weights[edge]
        _pull_back(grids[edge], weights, edge, item_factor, links, gradient)
    return value, gradient
