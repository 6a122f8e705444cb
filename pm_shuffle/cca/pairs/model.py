"""A graph's parameters as one vector: the correlations they imply, and their weak prior.

The vector holds the standardised loadings λ = slope / √(1 + slope²), the factor correlations
above the diagonal, and each edge's dependence. Thresholds stay at their marginal estimates.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag

from pm_shuffle.cca.families.correlation import correlation_matrix
from pm_shuffle.cca.families.penalties import Expansion, bounded_penalty, determinant_penalty
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.laws.pair_grids import corners, edge_links, pair_cdfs
from pm_shuffle.cca.laws.parameters import Parameters
from pm_shuffle.cca.pairs.implied import LoadingPattern
from pm_shuffle.cca.pairs.statistics import PairStatistics
from pm_shuffle.cca.pairs.tables import PairTables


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
        """Each item's one loading, so that the terms are the pairs."""
        return LoadingPattern(np.arange(len(self.graph.item_factor)), self.graph.item_factor)

    @property
    def n_shared(self) -> int:
        """The number of loadings and factor correlations, which lead the vector."""
        return self.pattern.size

    def split(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the loadings, the factors' correlation matrix and the dependence."""
        loading, upper, dependence = np.split(vector, [len(self.graph.degree), self.n_shared])
        n_factors = self.graph.item_factor[-1] + 1
        return loading, correlation_matrix(n_factors, self.pattern.factor_pairs, upper), dependence

    def parameters(self, vector: np.ndarray) -> Parameters:
        """Return the vector on the scale of the answers' law."""
        loading, corr, dependence = self.split(vector)
        stretch = (1 - loading**2) ** -0.5
        cutpoints = self.statistics.thresholds * stretch[:, None]
        return Parameters(corr, loading * stretch, cutpoints, dependence)

    def residual_scale(self, vector: np.ndarray) -> np.ndarray:
        """Return what a residual correlation of 1 adds to each pair's correlation."""
        first, second = self.tables.pairs
        return np.sqrt((1 - vector[first] ** 2) * (1 - vector[second] ** 2))

    def edge_grids(
        self, vector: np.ndarray, links: np.ndarray, dependence: np.ndarray
    ) -> np.ndarray:
        """Return the grids of some pairs as edges, with their slopes in the vector's terms.

        The five layers are the value, the three slopes of a term, and that in the dependence.
        """
        corr, slope, cutpoints, _ = self.parameters(vector)
        first, second = self.graph.item_factor[links[:, :2].T]
        grids = pair_cdfs(links, corr[first, second], dependence, slope, cutpoints)
        # At fixed thresholds, a loading moves the cutpoints as well as the slope.
        by_slope = (1 + slope**2) ** 1.5
        by_cut = np.pad(np.where(np.isfinite(cutpoints), cutpoints, 0), [(0, 0), (1, 1)])
        by_cut *= (slope * np.sqrt(1 + slope**2))[:, None]
        value, by_slope1, by_slope2, by_cut1, by_cut2, *rest = grids.swapaxes(0, 1)
        first, second = links[:, :2].T
        by_first = by_slope1 * by_slope[first, None, None] + by_cut1 * by_cut[first, :, None]
        by_second = by_slope2 * by_slope[second, None, None] + by_cut2 * by_cut[second, None, :]
        return np.stack([value, by_first, by_second, *rest], axis=1)

    def misfit(self, vector: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
        """Return the implied less the observed correlations, and the Jacobian of that."""
        implied, slopes = self.pattern.correlations(vector)
        misfit = implied - self.statistics.correlation
        pairs, dependence = self.edge_pairs, vector[self.n_shared :]
        links = edge_links(self.graph)
        if self.graph.edge_family.is_copula:
            weights = corners(self.statistics.expected_influence[pairs])
            layers = np.einsum("elkm,ekm->el", self.edge_grids(vector, links, dependence), weights)
            misfit[pairs], slopes[pairs], by_dependence = layers[:, 0], layers[:, 1:4], layers[:, 4]
        else:
            by_dependence = self.residual_scale(vector)[pairs] * links[:, 4] * links[:, 5]
            added, loading = by_dependence * dependence, vector[links[:, :2]]
            misfit[pairs] += added
            slopes[pairs, :2] -= added[:, None] * loading / (1 - loading**2)
        entries = by_dependence, (pairs, np.arange(len(pairs)))
        own = sparse.csr_array(entries, shape=(len(misfit), len(pairs)))
        return misfit, sparse.hstack([self.pattern.jacobian(slopes), own], format="csr")

    def penalty(self, vector: np.ndarray) -> Expansion | None:
        """Return minus the log prior, or None if invalid. A vector may lack the dependence."""
        loading, upper, dependence = np.split(vector, [len(self.graph.degree), self.n_shared])
        parts = [bounded_penalty(loading), determinant_penalty(self.pattern.factor_pairs, upper)]
        if len(dependence):
            parts.append(self.graph.edge_family.penalty(self.graph.edge_items, dependence))
        if None in parts:
            return None
        values, gradients, curvatures = zip(*filter(None, parts), strict=True)
        return sum(values), np.concatenate(gradients), block_diag(*curvatures)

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
        upper = corr[*self.pattern.factor_pairs.T]
        return np.concatenate([loading, upper, np.zeros(len(self.edge_pairs))])

    def orient(self, vector: np.ndarray) -> np.ndarray:
        """Turn each factor so that its standardised loadings have a positive sum."""
        loading, corr, dependence = self.split(vector)
        sign = np.where(np.bincount(self.graph.item_factor, loading) < 0, -1, 1)
        corr = (corr * np.outer(sign, sign))[*self.pattern.factor_pairs.T]
        return np.concatenate([loading * sign[self.graph.item_factor], corr, dependence])
