"""A graph's parameters as one vector: the correlations they imply, and their weak prior.

The vector holds the standardised loadings λ = slope / √(1 + slope²), the factor correlations
above the diagonal, and each edge's dependence. Thresholds stay at their marginal estimates.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.laws.pair_grids import (
    CORR,
    CUT_1,
    CUT_2,
    DEPENDENCE,
    SLOPE_1,
    SLOPE_2,
    VALUE,
    corners,
    edge_links,
    pair_cdfs,
)
from pm_shuffle.cca.pairs.statistics import PairStatistics
from pm_shuffle.cca.pairs.tables import PairTables

SLOPE_SCALE = 3.0
THETA_SCALE = 10.0
THETA_BOUND = 50.0

# A value, its gradient, and a positive semi-definite matrix of curvatures.
Expansion = tuple[float, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class PairModel:
    """The pairwise model of one graph and family, for given statistics.

    Besides "frank" and "gaussian" there is the family "free": residual correlations that need
    not form a valid matrix together. It measures an edge's effect whatever its true family.
    """

    statistics: PairStatistics
    graph: ItemGraph
    family: str = "gaussian"

    @property
    def tables(self) -> PairTables:
        """The pair tables."""
        return self.statistics.tables

    @cached_property
    def edge_pairs(self) -> np.ndarray:
        """The position among the pairs of each edge."""
        return self.tables.edge_pairs(self.graph)

    @cached_property
    def factor_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The two factors of each correlation in the vector."""
        return np.triu_indices(len(self.graph.factors), 1)

    @property
    def n_shared(self) -> int:
        """The number of loadings and factor correlations, which lead the vector."""
        return len(self.graph.item_factor) + len(self.factor_pairs[0])

    def split(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the loadings, the factors' correlation matrix and the dependence."""
        n_items = len(self.graph.item_factor)
        corr = _correlation_matrix(
            len(self.graph.factors), *self.factor_pairs, vector[n_items : self.n_shared]
        )
        return vector[:n_items], corr, vector[self.n_shared :]

    def natural(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the slopes and the cutpoints."""
        loading = vector[: len(self.graph.item_factor)]
        stretch = (1 - loading**2) ** -0.5
        return loading * stretch, self.statistics.thresholds * stretch[:, None]

    def factor_corr(self, vector: np.ndarray) -> np.ndarray:
        """Return the correlation of each pair's two factors."""
        first, second = self.tables.pairs
        return self.split(vector)[1][self.graph.item_factor[first], self.graph.item_factor[second]]

    def residual_scale(self, vector: np.ndarray) -> np.ndarray:
        """Return what a residual correlation of 1 adds to each pair's correlation."""
        first, second = self.tables.pairs
        return np.sqrt((1 - vector[first] ** 2) * (1 - vector[second] ** 2))

    def common(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the correlations due to the factors, and their slopes in `columns`."""
        first, second = self.tables.pairs
        one, other, corr = vector[first], vector[second], self.factor_corr(vector)
        return one * other * corr, np.column_stack([other * corr, one * corr, one * other])

    @cached_property
    def columns(self) -> np.ndarray:
        """For each pair, the places in the vector of two loadings and a factor correlation.

        Two items of one factor have no such correlation, and the place −1.
        """
        first, second = self.tables.pairs
        factor, n_factors = self.graph.item_factor, len(self.graph.factors)
        place = np.full((n_factors, n_factors), -1)
        place[self.factor_pairs] = np.arange(len(factor), self.n_shared)
        return np.column_stack([first, second, place[factor[first], factor[second]]])

    def scatter(self, slopes: np.ndarray) -> sparse.csr_array:
        """Spread each pair's slopes in `columns` into a matrix, pairs × shared parameters."""
        rows, which = np.nonzero(self.columns >= 0)
        entries = slopes[rows, which], (rows, self.columns[rows, which])
        return sparse.csr_array(entries, shape=(len(slopes), self.n_shared))

    def edge_grids(
        self, vector: np.ndarray, pairs: np.ndarray, links: np.ndarray, dependence: np.ndarray
    ) -> np.ndarray:
        """Return the grids of some pairs as edges, with their slopes in the vector's terms.

        The five layers are the value, the slopes in `columns`, and the slope in the dependence.
        """
        slope, cutpoints = self.natural(vector)
        grids = pair_cdfs(links, self.factor_corr(vector)[pairs], dependence, slope, cutpoints)
        # At fixed thresholds, a loading moves the cutpoints as well as the slope.
        by_slope = (1 + slope**2) ** 1.5
        by_cut = np.pad(np.where(np.isfinite(cutpoints), cutpoints, 0), [(0, 0), (1, 1)])
        by_cut *= (slope * np.sqrt(1 + slope**2))[:, None]
        first, second = links[:, 0], links[:, 1]
        grids[:, SLOPE_1] *= by_slope[first, None, None]
        grids[:, SLOPE_1] += grids[:, CUT_1] * by_cut[first, :, None]
        grids[:, SLOPE_2] *= by_slope[second, None, None]
        grids[:, SLOPE_2] += grids[:, CUT_2] * by_cut[second, None, :]
        return grids[:, [VALUE, SLOPE_1, SLOPE_2, CORR, DEPENDENCE]]

    def misfit(self, vector: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
        """Return the implied less the observed correlations, and the Jacobian of that."""
        implied, slopes = self.common(vector)
        misfit = implied - self.statistics.correlation
        pairs, dependence = self.edge_pairs, vector[self.n_shared :]
        links = edge_links(self.graph, self.family)
        if self.family == "frank":
            weights = corners(self.statistics.expected_influence[pairs])
            layers = np.einsum(
                "elkm,ekm->el", self.edge_grids(vector, pairs, links, dependence), weights
            )
            misfit[pairs], slopes[pairs], by_dependence = layers[:, 0], layers[:, 1:4], layers[:, 4]
        else:
            by_dependence = self.residual_scale(vector)[pairs] * links[:, 4] * links[:, 5]
            added, loading = by_dependence * dependence, vector[links[:, :2]]
            misfit[pairs] += added
            slopes[pairs, :2] -= added[:, None] * loading / (1 - loading**2)
        entries = by_dependence, (pairs, np.arange(len(pairs)))
        own = sparse.csr_array(entries, shape=(len(misfit), len(pairs)))
        return misfit, sparse.hstack([self.scatter(slopes), own], format="csr")

    def penalty(self, vector: np.ndarray) -> Expansion | None:
        """Return minus the log prior, or None outside the valid parameters.

        The prior is weak, but falls to zero at every boundary, so an optimum is always
        admissible. A vector may stop before the dependence.
        """
        n_items, n_shared = len(self.graph.item_factor), self.n_shared
        parts = [
            _bounded_penalty(vector[:n_items], 1.0, SLOPE_SCALE),
            _determinant_penalty(
                len(self.graph.factors), *self.factor_pairs, vector[n_items:n_shared]
            ),
        ]
        if len(vector) > n_shared and self.family == "frank":
            parts.append(_bounded_penalty(vector[n_shared:], THETA_BOUND, THETA_SCALE))
        elif len(vector) > n_shared and self.family == "free":
            parts.append(_bounded_penalty(vector[n_shared:], 1.0, SLOPE_SCALE))
        elif len(vector) > n_shared:
            # Reversing items changes signs by rows and columns, and not the determinant.
            first, second = self.graph.edge_items.T
            parts.append(_determinant_penalty(n_items, first, second, vector[n_shared:]))
        value, gradient, curvature = 0.0, np.zeros(len(vector)), np.zeros((len(vector),) * 2)
        start = 0
        for part in parts:
            if part is None:
                return None
            own = slice(start, start + len(part[1]))
            value, gradient[own], curvature[own, own] = value + part[0], part[1], part[2]
            start = own.stop
        return value, gradient, curvature

    def start(self) -> np.ndarray:
        """Return a valid vector: principal axes of each factor's items, and no dependence."""
        observed = self.tables.square(self.statistics.correlation)
        factor, n_factors = self.graph.item_factor, len(self.graph.factors)
        loading = np.empty(len(factor))
        for index in range(n_factors):
            block = observed[np.ix_(factor == index, factor == index)]
            values, vectors = np.linalg.eigh(block + np.diag(np.abs(block).max(axis=0)))
            loading[factor == index] = vectors[:, -1] * np.sqrt(max(values[-1], 0.1))
        loading = np.clip(loading, -0.9, 0.9)
        pattern = loading[:, None] * (factor[:, None] == np.arange(n_factors))
        known = self.tables.square(self.tables.testable)
        corr = pattern.T @ observed @ pattern / ((pattern**2).T @ known @ pattern**2 + 1e-3)
        np.fill_diagonal(corr, 0)
        corr *= 0.9 / max(-np.linalg.eigvalsh(corr)[0], 0.9)
        return np.concatenate([loading, corr[self.factor_pairs], np.zeros(len(self.edge_pairs))])

    def orient(self, vector: np.ndarray) -> np.ndarray:
        """Turn each factor so that its standardised loadings have a positive sum."""
        loading, corr, dependence = self.split(vector)
        sign = np.where(np.bincount(self.graph.item_factor, loading) < 0, -1, 1)
        corr = (corr * np.outer(sign, sign))[self.factor_pairs]
        return np.concatenate([loading * sign[self.graph.item_factor], corr, dependence])


def _correlation_matrix(
    size: int, first: np.ndarray, second: np.ndarray, values: np.ndarray
) -> np.ndarray:
    matrix = np.eye(size)
    matrix[first, second] = matrix[second, first] = values
    return matrix


def _bounded_penalty(values: np.ndarray, bound: float, scale: float) -> Expansion | None:
    """Expand Σ x² / (2 scale² (1 − (x / bound)²)): for loadings, a normal prior on the slopes."""
    room = 1 - (values / bound) ** 2
    if not (room > 0).all():
        return None
    value = (values**2 / room).sum() / (2 * scale**2)
    return value, values / (room * scale) ** 2, np.diag((4 - 3 * room) / room**3 / scale**2)


def _determinant_penalty(
    size: int, first: np.ndarray, second: np.ndarray, values: np.ndarray
) -> Expansion | None:
    """Expand −½ log det of the correlation matrix with the given entries."""
    matrix = _correlation_matrix(size, first, second, values)
    try:
        root = np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return None
    inverse = np.linalg.inv(matrix)
    curvature = inverse[np.ix_(first, first)] * inverse[np.ix_(second, second)]
    curvature += inverse[np.ix_(first, second)] * inverse[np.ix_(second, first)]
    return -np.log(root.diagonal()).sum(), -inverse[first, second], curvature
