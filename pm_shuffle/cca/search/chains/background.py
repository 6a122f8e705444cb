"""The slight residual correlations that real questionnaires have almost everywhere.

They are no edges. They add to the sampling errors of the pairs' correlations, each on its own.
"""

from typing import NamedTuple

import numpy as np

from pm_shuffle.cca.pairs.precision import MatrixPrecision, Precision, joint_precision
from pm_shuffle.cca.search.problem import Problem

_LARGEST_SD = 0.04
# Adding them takes a matrix of pairs × pairs. Beyond this size, the errors are scaled up instead.
_MOST_PAIRS = 2500


class Errors(NamedTuple):
    """The pairs' weights, and the largest factor on their inverse that the background explains."""

    precision: Precision
    allowance: float
    is_rough: bool = False


def sampling_errors(problem: Problem) -> Errors:
    """Return the errors with no background yet."""
    model, vector = problem.plain.model, problem.plain.vector
    precision = joint_precision(model.statistics, model.pattern.correlations(vector))
    largest = min(problem.min_effect / 2, _LARGEST_SD) * model.residual_scale(vector)
    return Errors(precision, 1 + np.mean(precision.diagonal * largest**2))


def with_background(problem: Problem, errors: Errors, dispersion: float) -> Errors:
    """Return the errors with as much background as explains a dispersion."""
    pairs = np.flatnonzero(problem.tables.testable)
    if len(pairs) > _MOST_PAIRS:
        return errors._replace(is_rough=True)
    spread = problem.plain.model.residual_scale(problem.plain.vector) ** 2
    variance = spread * (dispersion - 1) / np.mean(errors.precision.diagonal * spread)
    matrix = errors.precision.block(pairs)
    matrix = np.linalg.solve(np.eye(len(pairs)) + matrix * variance[pairs], matrix)
    return Errors(MatrixPrecision(matrix, problem.tables.testable), 1.0, is_rough=True)
