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
from pm_shuffle.cca.pairs.fit import fit_graph, toward_likelihood
from pm_shuffle.cca.pairs.implied import (
    product_matrix,
    pull_back_products,
    shared_correlation,
    to_products,
)
from pm_shuffle.cca.pairs.statistics import PairStatistics
from pm_shuffle.cca.pairs.tables import PairTables


def composite_arrays(tables: PairTables, graph: ItemGraph) -> tuple[np.ndarray, ...]:
    """Return the constant arguments of `composite_loglik`."""
    edges = tables.edge_pairs(graph)
    others = np.setdiff1d(np.arange(len(tables.counts)), edges)
    first, second = tables.pairs
    plain = make_links(first[others], second[others], 0 * graph.degree, graph.is_reversed)
    links = np.vstack([edge_links(graph), plain])
    return graph.loadings, links, np.ascontiguousarray(tables.joint[np.append(edges, others)])


def calibrated_arrays(statistics: PairStatistics, graph: ItemGraph) -> tuple[np.ndarray, ...]:
    """Return the constant arguments of `calibrated_loglik`.

    The statistics are reduced to one for each parameter: the thresholds, the weighted
    sums over the pairs without an edge, and each edge's own correlation. Their covariance is the
    sandwich estimate, so the likelihood's curvature is the Godambe information.
    """
    fit = fit_graph(statistics, graph.with_family(GAUSSIAN))
    if not (graph.edges and graph.edge_family.is_copula):
        fit = toward_likelihood(fit)
    fit.warn_unless_converged()
    pattern, edges = fit.model.pattern, fit.model.edge_pairs
    jacobian = pattern.jacobian(fit.vector)[: pattern.n_pairs]
    projection = sparse.csr_array(fit.precision.without(edges).times(jacobian).T)

    # The bread turns the statistics into estimates: an edge's is what the factors leave.
    inverse = np.linalg.inv((projection @ jacobian).toarray() + np.eye(pattern.size))
    bread = block_diag(inverse, np.eye(len(edges)))
    left = -(jacobian[edges] @ inverse) * statistics.tables.testable[edges, None]
    bread[pattern.size :, : pattern.size] = left
    own = sparse.eye_array(pattern.n_pairs, format="csr")[edges]
    covariance = statistics.sandwich(sparse.vstack([projection, own], format="csr"), bread)
    basis = block_diag(np.eye(len(covariance) - len(bread)), bread)
    whitening = solve_triangular(_shrunk_root(statistics, covariance), basis, lower=True)

    of_edges = graph.loadings, edge_links(graph), corners(statistics.expected_influence[edges])
    observed = statistics.thresholds, statistics.correlation
    entries = sparse.coo_array(projection)
    places = np.array(entries.coords, dtype=np.int64)
    return *of_edges, *observed, places, entries.data, np.ascontiguousarray(whitening)


def _shrunk_root(statistics: PairStatistics, covariance: np.ndarray) -> np.ndarray:
    """Shrink a covariance toward independence, as few rows leave it noisy, and factorise it."""
    item = np.nonzero(np.isfinite(statistics.thresholds))[0]
    group = np.append(item, -1 - np.arange(len(covariance) - len(item)))
    n_rows = statistics.tables.margins.sum(axis=1).min()
    # A prior on a continuous item's many thresholds would otherwise pull the slopes along.
    is_tied = ~np.isin(group, np.flatnonzero(statistics.tables.rows.encoding.is_continuous))
    between = np.outer(is_tied, is_tied) * n_rows / (n_rows + len(group) / 4)
    shrunk = covariance * np.where(group[:, None] == group, 1, between)
    # A statistic without any data is always zero; any variance serves for it.
    return np.linalg.cholesky(shrunk + np.diag(shrunk.diagonal() == 0))


@jit
def _products(parameters: Parameters, loadings: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the slopes, their products and each item's total slope."""
    corr, slope, cutpoints, _ = parameters
    # A total is a divisor.
    slope = slope + 1e-9 * (np.abs(slope) < 1e-12)
    products = product_matrix(loadings, slope, corr, len(cutpoints))
    total = np.empty(len(cutpoints))
    for item in range(len(total)):
        total[item] = math.copysign(math.sqrt(products[item, item]), slope[item])
    return slope, products, total


@jit
def _grids(
    parameters: Parameters, products: np.ndarray, total: np.ndarray, links: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Evaluate pairs, of which the first are the edges. Also return their `shared_correlation`."""
    shared, padded = np.empty(len(links)), np.zeros(len(links))
    for pair in range(len(links)):
        i, j = links[pair, 0], links[pair, 1]
        shared[pair] = shared_correlation(products[i, j], total[i], total[j])
        if pair < len(parameters.dependence):
            padded[pair] = parameters.dependence[pair]
    return pair_cdfs(links, shared, padded, total, parameters.cutpoints), shared


@jit
def _pull_back(
    grid: np.ndarray,
    weights: np.ndarray,
    link: np.ndarray,
    total: np.ndarray,
    rho: float,
    by_products: np.ndarray,
    by_cutpoints: np.ndarray,
) -> float:
    """Add the gradient of Σ weights × grid, and return its slope in the dependence."""
    i, j, size = link[0], link[1], len(weights)
    by_first = by_second = by_rho = by_dependence = 0.0
    for k in range(1, size):
        for m in range(1, size):
            weight = weights[k, m]
            by_first += weight * grid[layer.SLOPE_1, k, m]
            by_second += weight * grid[layer.SLOPE_2, k, m]
            by_rho += weight * grid[layer.CORR, k, m]
            by_dependence += weight * grid[layer.DEPENDENCE, k, m]
            if k < size - 1:
                by_cutpoints[i, k - 1] += weight * grid[layer.CUT_1, k, m]
            if m < size - 1:
                by_cutpoints[j, m - 1] += weight * grid[layer.CUT_2, k, m]
    by_first, by_second, by_pair = to_products(
        (by_first, by_second, by_rho), total[i], total[j], rho
    )
    by_products[i, i] += by_first
    by_products[j, j] += by_second
    by_products[i, j] += by_pair
    return by_dependence


@jit
def composite_loglik(
    parameters: Parameters, loadings: np.ndarray, links: np.ndarray, counts: np.ndarray
) -> tuple[float, Parameters]:
    """Return the sum over pairs of their tables' log likelihoods, and its gradient."""
    slope, products, total = _products(parameters, loadings)
    grids, shared = _grids(parameters, products, total, links)
    by_products, by_cutpoints = np.zeros(products.shape), np.zeros(parameters.cutpoints.shape)
    value, size, by_dependence = 0.0, counts.shape[1], np.empty(len(links))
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
        by_dependence[pair] = _pull_back(
            grids[pair], weights, links[pair], total, shared[pair], by_products, by_cutpoints
        )
    by_slope, by_corr = pull_back_products(loadings, slope, parameters.corr, by_products)
    by_dependence = by_dependence[: len(parameters.dependence)].copy()
    return value, Parameters(by_corr, by_slope, by_cutpoints, by_dependence)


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
    loadings: np.ndarray,
    links: np.ndarray,
    edge_weights: np.ndarray,
    thresholds: np.ndarray,
    observed: np.ndarray,
    places: np.ndarray,
    projection: np.ndarray,
    whitening: np.ndarray,
) -> tuple[float, Parameters]:
    """Return the normal log likelihood of the reduced statistics, and its gradient."""
    slope, products, total = _products(parameters, loadings)
    grids, shared = _grids(parameters, products, total, links)
    shrink, finite = 1 / np.sqrt(1 + total**2), np.argwhere(thresholds != np.inf)
    (first, second), cutpoints = np.triu_indices(len(total), 1), parameters.cutpoints
    start, last = len(finite), len(whitening) - len(links)
    implied, misfit = np.empty(len(observed)), np.zeros(len(whitening))
    for at, (i, k) in enumerate(finite):
        misfit[at] = cutpoints[i, k] * shrink[i] - thresholds[i, k]
    for pair in range(len(observed)):
        i, j = first[pair], second[pair]
        implied[pair] = products[i, j] * shrink[i] * shrink[j]
    for at in range(len(projection)):
        pair = places[1, at]
        misfit[start + places[0, at]] += projection[at] * (implied[pair] - observed[pair])
    for edge, k, m in np.ndindex(edge_weights.shape):
        misfit[last + edge] += edge_weights[edge, k, m] * grids[edge, layer.VALUE, k, m]
    value, pull = _quadratic_form(whitening, misfit)

    by_products, by_cutpoints = np.zeros(products.shape), np.zeros(cutpoints.shape)
    by_pair, by_dependence = np.zeros(len(observed)), np.empty(len(links))
    for at in range(len(projection)):
        by_pair[places[1, at]] += projection[at] * pull[start + places[0, at]]
    for pair in range(len(observed)):
        i, j = first[pair], second[pair]
        by_products[i, j] = by_pair[pair] * shrink[i] * shrink[j]
        by_products[i, i] -= by_pair[pair] * implied[pair] * shrink[i] ** 2 / 2
        by_products[j, j] -= by_pair[pair] * implied[pair] * shrink[j] ** 2 / 2
    for at, (i, k) in enumerate(finite):
        by_cutpoints[i, k] = pull[at] * shrink[i]
        by_products[i, i] -= pull[at] * cutpoints[i, k] * shrink[i] ** 3 / 2
    for edge in range(len(links)):
        weights = pull[last + edge] * edge_weights[edge]
        by_dependence[edge] = _pull_back(
            grids[edge], weights, links[edge], total, shared[edge], by_products, by_cutpoints
        )
    by_slope, by_corr = pull_back_products(loadings, slope, parameters.corr, by_products)
    return value, Parameters(by_corr, by_slope, by_cutpoints, by_dependence)
