"""A graph's parameters as one vector: the correlations they imply, and their weak prior.

The vector holds the standardised loadings, the free factor correlations above the diagonal, and
each edge's dependence. With h an item's communality, a loading is its slope times √(1 − h).
Thresholds stay at their marginal estimates.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from pm_shuffle.cca.families.penalties import Expansion, determinant_penalty
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.laws.pair_grids import corners, edge_links, pair_cdfs
from pm_shuffle.cca.laws.parameters import Parameters
from pm_shuffle.cca.pairs.implied import LoadingPattern, shared_correlation, to_products
from pm_shuffle.cca.pairs.statistics import PairStatistics
from pm_shuffle.cca.pairs.tables import PairTables, pair_position

# The weak prior's standard deviations: of an item's total slope, and of a cross-loading.
_SLOPE_SD, _CROSS_SD = 3.0, 1.0
# A loading of this size counts as three quarters of a vote on its factor's direction.
_CLEAR = 0.12


@dataclass(frozen=True)
class PairModel:
    """The pairwise model of one graph, for given statistics."""

    statistics: PairStatistics
    graph: ItemGraph

    @property
    def tables(self) -> PairTables:
        """The pair tables."""
        return self.statistics.tables

    @cached_property
    def edge_pairs(self) -> np.ndarray:
        """The position among the pairs of each edge."""
        return self.tables.edge_pairs(self.graph)

    @cached_property
    def pattern(self) -> LoadingPattern:
        """The graph's loadings and factor correlations."""
        return LoadingPattern(self.graph)

    @property
    def n_shared(self) -> int:
        """The number of loadings and factor correlations, which lead the vector."""
        return self.pattern.size

    def split(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the loadings, the factors' correlation matrix and the dependence."""
        corr = self.pattern.matrices(vector)[1]
        return vector[: len(self.pattern.item)], corr, vector[self.n_shared :]

    def parameters(self, vector: np.ndarray) -> Parameters:
        """Return the vector on the scale of the answers' law."""
        loading, corr, dependence = self.split(vector)
        stretch = (1 - self.pattern.communalities(vector)) ** -0.5
        cutpoints = self.statistics.thresholds * stretch[:, None]
        return Parameters(corr, loading * stretch[self.pattern.item], cutpoints, dependence)

    def residual_scale(self, vector: np.ndarray) -> np.ndarray:
        """Return what a residual correlation of 1 adds to each pair's correlation."""
        (first, second), room = self.tables.pairs, 1 - self.pattern.communalities(vector)
        return np.sqrt(room[first] * room[second])

    def totals(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each item's loading on its own predictor, and the predictors' correlations."""
        loadings, corr = self.pattern.matrices(vector)
        products = loadings @ corr @ loadings.T
        total = np.copysign(np.sqrt(products.diagonal().clip(1e-18)), vector[: len(products)])
        return total, shared_correlation(products, total[:, None], total)

    def edge_grids(
        self, vector: np.ndarray, links: np.ndarray, dependence: np.ndarray
    ) -> np.ndarray:
        """Return the grids of some pairs as edges, with their slopes.

        The five layers are the value, and its slopes in the first item's communality, in the
        second's, in the pair's product, and in the dependence.
        """
        (total, shared), (first, second) = self.totals(vector), links[:, :2].T
        slope, cutpoints = total / np.sqrt(1 - total**2), self.parameters(vector).cutpoints
        grids = pair_cdfs(links, shared[first, second], dependence, slope, cutpoints)
        # At fixed thresholds, a loading moves the cutpoints as well as the slope.
        by_slope = (1 + slope**2) ** 1.5
        by_cut = np.pad(np.where(np.isfinite(cutpoints), cutpoints, 0), [(0, 0), (1, 1)])
        by_cut *= (slope * np.sqrt(1 + slope**2))[:, None]
        value, by_slope1, by_slope2, by_cut1, by_cut2, by_rho, by_own = grids.swapaxes(0, 1)
        by_first = by_slope1 * by_slope[first, None, None] + by_cut1 * by_cut[first, :, None]
        by_second = by_slope2 * by_slope[second, None, None] + by_cut2 * by_cut[second, None, :]
        at = (each[:, None, None] for each in (total[first], total[second], shared[first, second]))
        return np.stack([value, *to_products((by_first, by_second, by_rho), *at), by_own], axis=1)

    def edge_products(self, links: np.ndarray) -> np.ndarray:
        """Return the places among the products of the three that `edge_grids` has slopes in."""
        own = pair_position(len(self.graph.degree), links[:, 0], links[:, 1])
        return np.column_stack([self.pattern.n_pairs + links[:, :2], own])

    def misfit(self, vector: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
        """Return the implied less the observed correlations, and the Jacobian of that."""
        misfit = self.pattern.correlations(vector) - self.statistics.correlation
        pairs, dependence = self.edge_pairs, vector[self.n_shared :]
        jacobian, links = self.pattern.jacobian(vector), edge_links(self.graph)
        if not len(pairs):
            return misfit, jacobian[: len(misfit)]
        if self.graph.edge_family.is_copula:
            weights = corners(self.statistics.expected_influence[pairs])
            layers = np.einsum("elkm,ekm->el", self.edge_grids(vector, links, dependence), weights)
            misfit[pairs], slopes = layers[:, 0], layers[:, 1:] - [0, 0, 1, 0]
        else:
            room = 1 - self.pattern.communalities(vector)[links[:, :2]]
            unit = np.sqrt(room.prod(axis=1)) * links[:, 4] * links[:, 5]
            misfit[pairs] += unit * dependence
            slopes = np.column_stack([-(unit * dependence)[:, None] / (2 * room), 0 * unit, unit])
        # What an edge adds to its pair's product, which the plain rows hold already.
        rows = pairs.repeat(3), self.edge_products(links).ravel()
        added = sparse.csr_array((slopes[:, :3].ravel(), rows), (len(misfit), jacobian.shape[0]))
        entries = slopes[:, 3], (pairs, np.arange(len(pairs)))
        own = sparse.csr_array(entries, shape=(len(misfit), len(pairs)))
        return misfit, sparse.hstack([jacobian[: len(misfit)] + added @ jacobian, own], "csr")

    def slope_sizes(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the size of each item's total slope, and the Jacobian of those."""
        share = self.pattern.communalities(vector).clip(1e-18)
        size = np.sqrt(share / (1 - share))
        by_share = 1 / (2 * size * (1 - share) ** 2)
        return size, self.pattern.communality_jacobian(vector) * by_share[:, None]

    def slope_prior(self, slope: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Expand minus the log prior of the sizes of the items' total slopes, item by item."""
        return slope @ slope / (2 * _SLOPE_SD**2), slope / _SLOPE_SD**2, 0 * slope + _SLOPE_SD**-2

    def penalty(self, vector: np.ndarray) -> Expansion | None:
        """Return minus the log prior, or None if invalid. A vector may lack the dependence."""
        n_items, n_loadings, n_shared = (
            len(self.graph.degree),
            len(self.pattern.item),
            self.n_shared,
        )
        parts = {
            n_loadings: determinant_penalty(self.pattern.factor_pairs, vector[n_loadings:n_shared])
        }
        if len(vector) > n_shared:
            parts[n_shared] = self.graph.edge_family.penalty(
                self.graph.edge_items, vector[n_shared:]
            )
        if None in parts.values() or not (self.pattern.communalities(vector) < 1).all():
            return None
        cross = vector[n_items:n_loadings] / _CROSS_SD**2
        if len(cross):
            of_cross = np.eye(len(cross)) / _CROSS_SD**2
            parts[n_items] = cross @ cross * _CROSS_SD**2 / 2, cross, of_cross

        size, slopes = self.slope_sizes(vector)
        value, by_size, bend = self.slope_prior(size)
        gradient, curvature = np.zeros(len(vector)), np.zeros((len(vector),) * 2)
        gradient[:n_shared] = by_size @ slopes
        # The size itself bends, by which a step near the boundary stays short.
        bend = bend + 3 * (size / _SLOPE_SD) ** 2 / (1 + size**2)
        curvature[:n_shared, :n_shared] = slopes.T * bend @ slopes
        # A size of zero has no slope, as at an item that no pair speaks of.
        curvature[np.diag_indices(n_items)] += (size < 1e-8) / _SLOPE_SD**2
        for start, part in parts.items():
            assert part is not None
            own = slice(start, start + len(part[1]))
            value += part[0]
            gradient[own] += part[1]
            curvature[own, own] += part[2]
        return value, gradient, curvature

    def within_bounds(self, vector: np.ndarray) -> np.ndarray:
        """Return a vector with the loadings of any item at or past the boundary shrunk."""
        share, (loadings, corr) = self.pattern.communalities(vector), self.pattern.matrices(vector)
        loadings /= np.sqrt(np.where(share < 1, 1, share / 0.9))[:, None]
        return np.append(self.pattern.vector(loadings, corr), vector[self.n_shared :])

    def start(self) -> np.ndarray:
        """Return a valid vector: each factor's principal axis in turn, and no dependence."""
        observed, graph = self.tables.square(self.statistics.correlation), self.graph
        (item, factor), n_items = graph.loadings, len(graph.degree)
        loadings, left = np.zeros(self.pattern.shape), observed.copy()
        # A factor that spans others, as a general or a wording factor does, starts weak.
        is_own = np.arange(len(item)) < n_items
        for index in np.argsort(~np.isin(range(loadings.shape[1]), graph.item_factor), stable=True):
            items = item[(factor == index) & (is_own | (index not in graph.item_factor))]
            block = left[np.ix_(items, items)]
            values, vectors = np.linalg.eigh(block + np.diag(np.abs(block).max(axis=0)))
            loadings[items, index] = (vectors[:, -1] * np.sqrt(max(values[-1], 0.1))).clip(
                -0.9, 0.9
            )
            if index == graph.item_factor.max():
                corr = self._start_correlations(loadings, observed)
                left -= loadings @ corr @ loadings.T * self.tables.square(self.tables.testable)
        loadings /= np.sqrt((loadings @ corr * loadings).sum(axis=1) / 0.81).clip(1)[:, None]
        return np.append(self.pattern.vector(loadings, corr), np.zeros(len(self.edge_pairs)))

    def _start_correlations(self, loadings: np.ndarray, observed: np.ndarray) -> np.ndarray:
        known = self.tables.square(self.tables.testable)
        corr = loadings.T @ observed @ loadings / ((loadings**2).T @ known @ loadings**2 + 1e-3)
        corr *= np.outer(*[self.graph.is_correlated] * 2) & ~np.eye(len(corr), dtype=bool)
        return corr * 0.9 / max(-np.linalg.eigvalsh(corr)[0], 0.9) + np.eye(len(corr))

    def orient(self, vector: np.ndarray) -> np.ndarray:
        """Turn each factor toward its anchor, or else toward most of its items.

        The items' votes hardly depend on the sizes of their loadings, and the first item has half
        a vote more. So a balanced scale points the same way in every sample.
        """
        graph, (loadings, corr) = self.graph, self.pattern.matrices(vector)
        sign = np.ones(len(corr))
        for index, (factor, items) in enumerate(graph.factors.items()):
            own = np.flatnonzero(graph.item_factor == index)
            if factor in graph.anchors or not len(own):
                named = [graph.anchors[factor]] if factor in graph.anchors else items
                own = np.array(list(map(graph.items.index, named)))
            votes = np.tanh(loadings[own, index] / _CLEAR)
            sign[index] = np.copysign(1, votes.sum() + votes[0] / 2)
        turned = self.pattern.vector(loadings * sign, corr * np.outer(sign, sign))
        return np.append(turned, vector[self.n_shared :])
