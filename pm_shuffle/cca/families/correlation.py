"""Correlation matrices: building one, telling whether it is valid, and drawing from it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pm_shuffle.backend.jit import jit
from pm_shuffle.backend.kernel_op import ScalarKernelOp


@jit
def correlation_matrix(size: int, pairs: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the identity with a value at each pair of places, on both sides of the diagonal."""
    matrix = np.eye(size)
    for index, (first, second) in enumerate(pairs):
        matrix[first, second] = matrix[second, first] = values[index]
    return matrix


def is_correlation(matrix: np.ndarray) -> bool:
    """Tell whether a matrix is symmetric and positive definite, with ones on its diagonal."""
    return bool(log_determinant(matrix.copy())[0] > -np.inf)


@jit
def log_determinant(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a correlation matrix's log determinant and inverse, and −inf for any other matrix."""
    valid = np.abs(matrix - matrix.T).max() < 1e-6 and np.abs(np.diag(matrix) - 1).max() < 1e-6
    value, inverse = 0.0, matrix.copy()
    # Gauss–Jordan elimination. A matrix is positive definite if every pivot is positive.
    for k in range(len(matrix)):
        pivot = inverse[k, k]
        if not (valid and pivot > 0):
            return np.asarray(-np.inf), np.zeros(matrix.shape)
        value += np.log(pivot)
        inverse[k, k] = 1.0
        for column in range(len(matrix)):
            inverse[k, column] /= pivot
        for row in range(len(matrix)):
            multiple = inverse[row, k]
            if row != k and multiple != 0:
                inverse[row, k] = 0.0
                for column in range(len(matrix)):
                    inverse[row, column] -= multiple * inverse[k, column]
    return np.asarray(value), inverse


class CorrelationLogDet(ScalarKernelOp):
    """`log_determinant`, whose gradient is the inverse."""

    __props__ = ()
    n_parameters = 1

    def kernel(self) -> Callable[..., Any]:
        def of_copy(matrix: Any) -> Any:
            return log_determinant(matrix.copy())

        return of_copy


@jit
def draw_correlated(rng: np.random.Generator, n_rows: int, corr: np.ndarray) -> np.ndarray:
    """Draw rows of standard normal variables with the given correlation matrix."""
    root = np.linalg.cholesky(corr)
    result = np.zeros((n_rows, len(corr)))
    for row, source in np.ndindex(result.shape):
        noise = rng.standard_normal()
        for column in range(source, len(corr)):
            result[row, column] += root[column, source] * noise
    return result
