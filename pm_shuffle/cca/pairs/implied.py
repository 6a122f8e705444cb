"""The correlations that factors imply among items, ΛΣΛ', for any pattern of loadings.

A vector holds the graph's loadings, and then its free factor correlations above the diagonal. The
*products* are the entries of ΛΣΛ': one for each pair, and then each item's communality.
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable
from scipy import sparse

from pm_shuffle.backend.jit import jit
from pm_shuffle.cca.families.correlation import correlation_matrix
from pm_shuffle.cca.item_graph import ItemGraph


class LoadingPattern:
    """The item and the factor of each free loading, and the factors that correlate.

    Attributes
    ----------
    factor_pairs : ndarray of int, shape (correlations, 2)
    """

    def __init__(self, graph: ItemGraph) -> None:
        self.item, self.factor = graph.loadings
        self.shape = len(graph.degree), len(graph.is_correlated)
        self.factor_pairs = np.argwhere(np.triu(np.outer(*[graph.is_correlated] * 2), 1))
        self.size, self.pairs = len(self.item) + len(self.factor_pairs), _pairs(self.shape[0])
        self.n_pairs = len(self.pairs[0])
        self._product = np.diag(self.n_pairs + np.arange(self.shape[0]))
        self._product[self.pairs] = self._product.T[self.pairs] = np.arange(self.n_pairs)
        self._place = np.full((self.shape[1],) * 2, -1)
        self._place[*self.factor_pairs.T] = np.arange(len(self.item), self.size)

    def matrices(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return Λ and Σ."""
        loadings, upper = np.zeros(self.shape), vector[len(self.item) : self.size]
        loadings[self.item, self.factor] = vector[: len(self.item)]
        return loadings, correlation_matrix(self.shape[1], self.factor_pairs, upper)

    def vector(self, loadings: np.ndarray, corr: np.ndarray) -> np.ndarray:
        """Return the free entries of Λ and Σ."""
        return np.append(loadings[self.item, self.factor], corr[*self.factor_pairs.T])

    def correlations(self, vector: np.ndarray) -> np.ndarray:
        """Return each pair's correlation."""
        loadings, corr = self.matrices(vector)
        return (loadings @ corr @ loadings.T)[self.pairs]

    def communalities(self, vector: np.ndarray) -> np.ndarray:
        """Return the share of each item's response that its factors explain."""
        loadings, corr = self.matrices(vector)
        return (loadings @ corr * loadings).sum(axis=1)

    def item_products(self, values: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """Return `communalities` for many vectors, in their two parts, of any type of number."""
        alike = self.item[:, None] == self.item
        one, other = np.nonzero(alike & (self._place[np.ix_(self.factor, self.factor)] >= 0))
        shared = upper[..., self._place[self.factor[one], self.factor[other]] - len(self.item)]
        crossed, items = 2 * values[..., one] * values[..., other] * shared, np.eye(self.shape[0])
        return values**2 @ items[self.item] + crossed @ items[self.item[one]]

    def communality_jacobian(self, vector: np.ndarray) -> np.ndarray:
        """Return the last rows of `jacobian` alone, as an array."""
        (loadings, corr), (first, second) = self.matrices(vector), self.factor_pairs.T
        own = (loadings @ corr)[:, self.factor] * (np.arange(len(loadings))[:, None] == self.item)
        return 2 * np.hstack([own, loadings[:, first] * loadings[:, second]])

    def jacobian(self, vector: np.ndarray) -> sparse.csr_array:
        """Return the products' slopes, (pairs + items) × parameters."""
        (loadings, corr), every = self.matrices(vector), np.arange(len(self.item))
        reach = (loadings @ corr).T[self.factor]
        reach[every, self.item] *= 2
        used = np.flatnonzero(vector[every])
        one, other = used[np.argwhere(self._place[np.ix_(*[self.factor[used]] * 2)] >= 0).T]
        values = vector[one] * vector[other] * (1 + (self.item[one] == self.item[other]))
        rows = np.append(self._product[self.item], self._product[self.item[one], self.item[other]])
        places = self._place[self.factor[one], self.factor[other]]
        entries = np.append(reach, values), (rows, np.append(every.repeat(self.shape[0]), places))
        return sparse.csr_array(entries, shape=(self.n_pairs + self.shape[0], self.size))


def _pairs(n_items: int) -> tuple[np.ndarray, ...]:
    return np.nonzero(np.arange(n_items)[:, None] < np.arange(n_items))


@jit
def product_matrix(
    loadings: np.ndarray, values: np.ndarray, corr: np.ndarray, n_items: int
) -> np.ndarray:
    """ΛΣΛ' for compiled code, where ``loadings`` holds the items and the factors of ``values``."""
    (item, factor), result = loadings, np.zeros((n_items, n_items))
    for one in range(len(values)):
        for other in range(len(values)):
            f, g = factor[one], factor[other]
            shared = 1.0 if f == g else (corr[f, g] + corr[g, f]) / 2
            result[item[one], item[other]] += values[one] * values[other] * shared
    return result


@jit
def pull_back_products(
    loadings: np.ndarray, values: np.ndarray, corr: np.ndarray, by_matrix: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradient of Σ by_matrix × `product_matrix`, in the values and in ``corr``."""
    (item, factor), by_values, by_corr = loadings, np.zeros(len(values)), np.zeros(corr.shape)
    for one in range(len(values)):
        for other in range(len(values)):
            f, g = factor[one], factor[other]
            weight = by_matrix[item[one], item[other]] + by_matrix[item[other], item[one]]
            if f != g:
                by_corr[f, g] += weight * values[one] * values[other] / 2
                weight *= (corr[f, g] + corr[g, f]) / 2
            by_values[one] += weight * values[other]
    return by_values, by_corr


@register_jitable
def shared_correlation(product: Any, first: Any, second: Any) -> Any:
    """Return the correlation of two items' predictors, from their product and their totals.

    An item's *total* is the root of its product with itself, with the sign of its own loading.
    Inside one factor the correlation must be exactly 1, where a pair's integral has one axis.
    """
    rho = product / (first * second)
    return rho + (1 - rho) * (rho > 1 - 1e-12)


@register_jitable
def to_products(by: tuple[Any, Any, Any], first: Any, second: Any, rho: Any) -> tuple:
    """Turn slopes in two totals and `shared_correlation` into slopes in the products.

    Those are each item's with itself, and the pair's.
    """
    return (
        (by[0] - by[2] * rho / first) / (2 * first),
        (by[1] - by[2] * rho / second) / (2 * second),
        by[2] / (first * second),
    )
