"""The correlations that factors imply among items, ΛΣΛ', for any pattern of loadings.

A vector holds the free standardised loadings, item by item, and then the factor correlations above
the diagonal. A pair's correlation is a sum of *terms*, one for each loading of its first item with
each loading of its second: those two, times their factors' correlation.
"""

import numpy as np
from scipy import sparse

from pm_shuffle.backend.jit import jit
from pm_shuffle.cca.pairs.tables import pair_position


class LoadingPattern:
    """The item and the factor of each free loading.

    Attributes
    ----------
    factor_pairs : ndarray of int, shape (correlations, 2)
    terms : ndarray of int, shape (terms, 4)
        The places in the vector of two loadings and a correlation (−1 inside a factor), and
        the pair. With one loading an item, there is a term for each pair, in their order.
    """

    def __init__(self, item: np.ndarray, factor: np.ndarray) -> None:
        n_items, n_factors = item[-1] + 1, factor.max() + 1
        self.factor_pairs = np.column_stack(np.triu_indices(n_factors, 1))
        self.size, self.n_pairs = len(item) + len(self.factor_pairs), n_items * (n_items - 1) // 2
        place = np.full((n_factors, n_factors), -1)
        place[tuple(self.factor_pairs.T)] = np.arange(len(item), self.size)
        first, second = np.nonzero(item[:, None] < item)
        corr = np.maximum(place, place.T)[factor[first], factor[second]]
        pair = pair_position(n_items, item[first], item[second])
        self.terms = np.column_stack([first, second, corr, pair])

    def correlations(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each pair's correlation, and each term's slopes in its three parameters."""
        return implied_correlations(self.terms, np.append(vector[: self.size], 1), self.n_pairs)

    def jacobian(self, slopes: np.ndarray) -> sparse.csr_array:
        """Add up the terms' slopes into a matrix, pairs × parameters."""
        term, which = np.nonzero(self.terms[:, :3] >= 0)
        entries = slopes[term, which], (self.terms[term, 3], self.terms[term, which])
        return sparse.csr_array(entries, shape=(self.n_pairs, self.size))


@jit
def implied_correlations(
    terms: np.ndarray, vector: np.ndarray, n_pairs: int
) -> tuple[np.ndarray, np.ndarray]:
    """`LoadingPattern.correlations` for compiled code. The vector ends in a 1, at the place −1."""
    implied, slopes = np.zeros(n_pairs), np.empty((len(terms), 3))
    for term in range(len(terms)):
        one, other, corr = vector[terms[term, 0]], vector[terms[term, 1]], vector[terms[term, 2]]
        implied[terms[term, 3]] += one * other * corr
        slopes[term, 0], slopes[term, 1], slopes[term, 2] = other * corr, one * corr, one * other
    return implied, slopes


@jit
def to_parameters(
    terms: np.ndarray, slopes: np.ndarray, by_pair: np.ndarray, size: int
) -> np.ndarray:
    """Multiply by the transpose of `LoadingPattern.jacobian`."""
    result = np.zeros(size + 1)
    for term in range(len(terms)):
        for which in range(3):
            result[terms[term, which]] += slopes[term, which] * by_pair[terms[term, 3]]
    return result[:size]
