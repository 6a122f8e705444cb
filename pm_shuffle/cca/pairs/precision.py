"""Weights for the pairs' correlations: the inverse of their covariance, in structured form."""

from abc import ABC, abstractmethod

import numpy as np
from scipy import sparse

from pm_shuffle.cca.pairs.statistics import JointStatistics, PairStatistics
from pm_shuffle.cca.pairs.tables import PairTables


class Precision(ABC):
    """Weights by which a graph can be fitted."""

    diagonal: np.ndarray

    @abstractmethod
    def times(self, values: np.ndarray) -> np.ndarray:
        """Multiply by a vector, or a dense or sparse matrix, with a row for each pair."""

    @abstractmethod
    def block(self, pairs: np.ndarray) -> np.ndarray:
        """Return the entries among some pairs."""

    @abstractmethod
    def without(self, pairs: np.ndarray) -> "Precision":
        """Return the weights when some pairs have no say."""

    def gram(self, jacobian: sparse.csr_array) -> np.ndarray:
        """Return the information that the pairs give through a Jacobian."""
        return as_dense(jacobian.T @ self.times(jacobian))


class DiagonalPrecision(Precision):
    """Weights that treat the pairs as independent, as a composite likelihood does."""

    def __init__(self, variance: np.ndarray) -> None:
        self._variance, self.diagonal = variance, 1 / variance

    def times(self, values: np.ndarray) -> np.ndarray:
        """Multiply by a vector, or a dense or sparse matrix, with a row for each pair."""
        return sparse.diags_array(self.diagonal) @ values

    def block(self, pairs: np.ndarray) -> np.ndarray:
        """Return the entries among some pairs."""
        return np.diag(self.diagonal[pairs])

    def without(self, pairs: np.ndarray) -> "DiagonalPrecision":
        """Return the weights when some pairs have no say."""
        return DiagonalPrecision(_unknown_at(self._variance, pairs))


class StructuredPrecision(Precision):
    """Weights that allow for the correlation between pairs, in memory of order items².

    Each pair keeps its own variance. Two pairs are correlated as Pearson correlations of normal
    variables would be, if those had the correlation matrix C. That law has
    an explicit inverse (Jennrich's): with K = C⁻¹ and M = (I + C ∘ K)⁻¹, its entry for the pairs
    ij and kl is

        K_ik K_jl + K_il K_jk − K_ij K_kl (M_ik + M_il + M_jk + M_jl).

    Pairs of infinite variance are integrated out.
    """

    def __init__(self, tables: PairTables, corr: np.ndarray, variance: np.ndarray) -> None:
        self._tables, self._corr, self._variance = tables, corr, variance
        self._inverse = np.linalg.inv(corr)
        self._scaling = np.linalg.inv(np.eye(len(corr)) + corr * self._inverse)
        self._weight = (1 - corr[tables.pairs] ** 2) / np.sqrt(variance)

        every, absent = np.arange(len(variance)), np.flatnonzero(np.isinf(variance))
        root = np.linalg.cholesky(self._entries(absent[:, None], absent))
        self._absent = np.linalg.solve(root, self._entries(absent[:, None], every))
        unscaled = self._entries(every, every) - (self._absent**2).sum(axis=0)
        self.diagonal = unscaled * self._weight**2

    def _entries(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        first, second = self._tables.pairs
        i, j, k, m = first[rows], second[rows], first[columns], second[columns]
        inverse, scaling = self._inverse, self._scaling
        rescaled = scaling[i, k] + scaling[i, m] + scaling[j, k] + scaling[j, m]
        direct = inverse[i, k] * inverse[j, m] + inverse[i, m] * inverse[j, k]
        return direct - inverse[i, j] * inverse[k, m] * rescaled

    def times(self, values: np.ndarray) -> np.ndarray:
        """Multiply by a vector, or a dense or sparse matrix, with a row for each pair."""
        if values.ndim == 1:
            return self.times(values[:, None])[:, 0]
        first, second = self._tables.pairs
        result = np.empty(values.shape[::-1])
        for start in range(0, len(result), 64):
            chunk = values[:, start : start + 64]
            scaled = as_dense(chunk).T * self._weight
            half = self._tables.square(scaled) @ self._inverse
            shift = np.einsum("nii->ni", half) @ self._scaling
            product = (self._inverse @ half)[:, first, second]
            product -= self._inverse[first, second] * (shift[:, first] + shift[:, second])
            product -= scaled @ self._absent.T @ self._absent
            result[start : start + 64] = product * self._weight
        return result.T

    def block(self, pairs: np.ndarray) -> np.ndarray:
        """Return the entries among some pairs."""
        absent, weight = self._absent[:, pairs], self._weight[pairs]
        return (self._entries(pairs[:, None], pairs) - absent.T @ absent) * np.outer(weight, weight)

    def without(self, pairs: np.ndarray) -> "StructuredPrecision":
        """Return the weights when some pairs have no say."""
        return StructuredPrecision(self._tables, self._corr, _unknown_at(self._variance, pairs))


class MatrixPrecision(Precision):
    """Weights that are at hand as a matrix among the testable pairs."""

    def __init__(self, matrix: np.ndarray, testable: np.ndarray) -> None:
        # A last row of zeros serves every pair that cannot be tested.
        self._matrix, self._testable = np.pad(matrix, (0, 1)), np.flatnonzero(testable)
        self._place = np.where(testable, np.cumsum(testable) - 1, -1)
        self.diagonal = self._matrix.diagonal()[self._place]

    def times(self, values: np.ndarray) -> np.ndarray:
        """Multiply by a vector, or a dense or sparse matrix, with a row for each pair."""
        return (values[self._testable].T @ self._matrix[:-1]).T[self._place]

    def block(self, pairs: np.ndarray) -> np.ndarray:
        """Return the entries among some pairs."""
        return self._matrix[np.ix_(self._place[pairs], self._place[pairs])]

    def without(self, pairs: np.ndarray) -> "MatrixPrecision":
        """Return the weights when some pairs have no say."""
        matrix, own = self._matrix[:-1, :-1], np.setdiff1d(self._place[pairs], -1)
        matrix = matrix - matrix[:, own] @ np.linalg.solve(matrix[np.ix_(own, own)], matrix[own])
        matrix[own] = matrix[:, own] = 0
        return MatrixPrecision(matrix, self._place >= 0)


# Integrating out untestable pairs takes a number for each of them and each pair.
_MAX_ABSENT_ENTRIES = 10_000_000
# At this many rows, the sample and the factor model have an equal say in the pairs' correlation.
_ROWS_AN_ITEM = 30


def joint_precision(statistics: PairStatistics, implied: np.ndarray) -> Precision:
    """Return the weights for testing the pairs against a factor model's correlations.

    Statistics of whole rows bring their own. Others get the structured ones or, if very many
    pairs are untestable, the diagonal ones.
    """
    if isinstance(statistics, JointStatistics):
        own = slice(np.isfinite(statistics.thresholds).sum(), None)
        inverse = np.linalg.inv(statistics.covariance[own, own])
        return MatrixPrecision(inverse, statistics.tables.testable)
    variance = statistics.variance_against(implied)
    if (~statistics.tables.testable).sum() * len(variance) > _MAX_ABSENT_ENTRIES:
        return DiagonalPrecision(variance)
    return StructuredPrecision(
        statistics.tables, _answer_correlation(statistics, implied), variance
    )


def _unknown_at(variance: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    return np.where(np.isin(np.arange(len(variance)), pairs), np.inf, variance)


def as_dense(matrix: np.ndarray | sparse.sparray) -> np.ndarray:
    """Return a dense or sparse matrix as an array."""
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def _answer_correlation(statistics: PairStatistics, implied: np.ndarray) -> np.ndarray:
    """Correlate the answers' normal means, where no answer counts as 0.

    That shrinks an entry just as missing answers shrink the overlap of two pairs' rows.
    """
    tables = statistics.tables
    density = np.pad(np.exp(-(statistics.thresholds**2) / 2), [(0, 0), (1, 1)])
    means = -np.diff(density) / np.where(tables.margins > 0, tables.margins, np.inf)
    spread = np.sqrt((tables.margins * means**2).sum(axis=1))
    means /= spread[:, None]
    first, second = tables.pairs
    corr = np.einsum("pk,pkl,pl->p", means[first], tables.joint, means[second])
    # The inverse of a sample correlation matrix is noisy when rows are few. So lean on the
    # factor model, weakened by each mean's correlation with its normal response.
    fidelity = spread * tables.margins.sum(axis=1) / np.sqrt(2 * np.pi * tables.n_rows)
    trust = tables.n_rows / (tables.n_rows + _ROWS_AN_ITEM * len(means))
    corr = trust * corr + (1 - trust) * implied * fidelity[first] * fidelity[second]
    return tables.square(corr, diagonal=1.0)
