"""The point fit of a graph to the pair statistics, by weighted least squares."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag

from pm_shuffle.cca.families.family import GAUSSIAN
from pm_shuffle.cca.families.penalties import Expansion
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.laws.parameters import Parameters
from pm_shuffle.cca.pairs.model import PairModel
from pm_shuffle.cca.pairs.precision import (
    DiagonalPrecision,
    Precision,
    StructuredPrecision,
    joint_precision,
)
from pm_shuffle.cca.pairs.statistics import JointStatistics, PairStatistics

# Returns a loss and a function that gives its gradient and curvature, which cost more.
Loss = Callable[[np.ndarray], tuple[float, Callable[[], tuple[np.ndarray, np.ndarray]]]]


_MAX_STEPS = 200
# A step must gain this share of what it promised.
_SUFFICIENT = 0.1
_NEAR = 0.1
_BOUNDARY = 0.985
# Reweighting ends when no estimate moves this far.
_REWEIGHTED = 1e-4
_FEW_ROWS = 50


class Minimum(NamedTuple):
    """Where a search ended, and whether one more step would stay within its standard errors."""

    vector: np.ndarray
    converged: bool


def minimise(
    loss: Loss,
    penalty: Callable[[np.ndarray], Expansion | None],
    vector: np.ndarray,
    tolerance: float = 1e-9,
) -> Minimum:
    """Minimise a loss plus a penalty by scoring, halving any step that fails.

    The search ends when a step promises less than ``tolerance``, or no step gains.
    """
    prior = penalty(vector)
    if prior is None:
        raise ValueError("The starting parameters are not valid.")
    value, expand = loss(vector)
    for _ in range(_MAX_STEPS):
        gradient, curvature = expand()
        gradient = gradient + prior[1]
        step = -np.linalg.solve(curvature + prior[2], gradient)
        distance = promise = check_finite(-gradient @ step)
        while promise > tolerance:
            trial_prior = penalty(vector + step)
            if trial_prior is not None:
                trial, expand = loss(vector + step)
                if trial + trial_prior[0] < value + prior[0] - _SUFFICIENT * promise:
                    vector, value, prior = vector + step, trial, trial_prior
                    break
            step, promise = step / 2, promise / 2
        else:
            break
    # The promise is the squared length of the step in standard errors.
    return Minimum(vector, bool(distance < _NEAR))


def check_finite(step: Any) -> Any:
    """Return a step, unless the arithmetic behind it has broken down."""
    if not np.isfinite(step).all():
        raise FloatingPointError(
            "The fit did not converge: a step is not finite. Look for items that nearly copy each "
            "other, and for extreme weights."
        )
    return step


@dataclass(frozen=True)
class PairFit:
    """A model's estimates, and the weights with which their errors are worked out."""

    model: PairModel
    vector: np.ndarray
    precision: Precision
    converged: bool = True
    probes: Any = None  # more sums of the correlations, for `joint_covariance`

    def warn_unless_converged(self) -> None:
        """Tell the user of a model that is built on this fit."""
        if not self.converged:
            warnings.warn(
                "The point fit behind this model did not converge, so its start and its "
                "calibration are in doubt. The graph may be far from what the data show.",
                stacklevel=4,
            )

    @property
    def parameters(self) -> Parameters:
        """The estimates."""
        return self.model.parameters(self.vector)

    def _prior_curvature(self) -> np.ndarray:
        prior = self.model.penalty(self.vector)
        assert prior is not None
        return prior[2]

    @cached_property
    def bread(self) -> np.ndarray:
        """The inverse curvature: the covariance, if the weights were the true ones."""
        information = self.precision.gram(self.model.misfit(self.vector)[1])
        return np.linalg.inv(information + self._prior_curvature())

    @cached_property
    def _sandwich(self) -> np.ndarray:
        weighted = self.precision.times(self.model.misfit(self.vector)[1])
        if self.probes is None:
            return self.model.statistics.sandwich(weighted.T, self.bread)
        bread = block_diag(np.eye(self.probes.shape[0]), self.bread)
        return self.model.statistics.sandwich(
            sparse.vstack([self.probes, weighted.T], "csr"), bread
        )

    def joint_covariance(self, size: int) -> np.ndarray:
        """Return the sampling covariance of the last entries among the probes and the vector."""
        return self._sandwich[-size:, -size:]

    @cached_property
    def covariance(self) -> np.ndarray:
        """The vector's covariance. Where the data say little, it tends to the prior's."""
        bread = self.bread
        return self.joint_covariance(len(bread)) + bread @ self._prior_curvature() @ bread

    def standard_errors(self) -> Parameters:
        """Return the sandwich standard errors of `parameters`."""
        model, thresholds = self.model, self.model.statistics.thresholds
        (item, level), shared = np.nonzero(np.isfinite(thresholds)), slice(model.n_shared)
        loading, covariance = model.split(self.vector)[0], self.covariance[shared, shared]
        _, of_corr, of_dependence = model.split(np.sqrt(self.covariance.diagonal()))

        # Slopes and cutpoints are loadings and thresholds, each times its item's stretch.
        stretch = (1 - model.pattern.communalities(self.vector)) ** -0.5
        by_stretch = model.pattern.communality_jacobian(self.vector) * stretch[:, None] ** 3 / 2
        by_slope = by_stretch[model.pattern.item] * loading[:, None]
        by_slope += np.eye(*by_slope.shape) * stretch[model.pattern.item, None]
        by_cutpoint, own = by_stretch[item] * thresholds[item, level, None], slice(len(item))
        mixed = stretch[item, None] * self._sandwich[own, -len(self.vector) :][:, shared]
        variance = ((by_cutpoint @ covariance + 2 * mixed) * by_cutpoint).sum(axis=1)
        of_cutpoints = np.full_like(thresholds, np.nan)
        of_cutpoints[item, level] = variance + stretch[item] ** 2 * self._sandwich.diagonal()[own]
        of_slope = np.sqrt((by_slope @ covariance * by_slope).sum(axis=1))
        of_corr -= np.eye(len(of_corr))
        return Parameters(of_corr, of_slope, np.sqrt(of_cutpoints), of_dependence)

    def at_boundary(self) -> tuple[np.ndarray, np.ndarray]:
        """Flag the items and factor correlations that one step without the prior takes to ±1."""
        (misfit, jacobian), pattern = self.model.misfit(self.vector), self.model.pattern
        curvature = self.precision.gram(jacobian) + np.eye(len(self.vector))
        free = self.vector - np.linalg.solve(curvature, jacobian.T @ self.precision.times(misfit))
        corr = free[len(pattern.item) : pattern.size]
        return pattern.communalities(free) > _BOUNDARY**2, np.abs(corr) > _BOUNDARY


def least_squares(
    model: PairModel, precision: Precision, start: np.ndarray, tolerance: float = 1e-9
) -> PairFit:
    """Fit a model to the pairs' correlations with the given weights."""

    def loss(vector: np.ndarray) -> tuple[float, Callable[[], tuple[np.ndarray, np.ndarray]]]:
        misfit, jacobian = model.misfit(vector)
        weighted = precision.times(misfit)
        gradient = jacobian.T @ weighted
        return misfit @ weighted / 2, lambda: (gradient, precision.gram(jacobian))

    vector, converged = minimise(loss, model.penalty, start, tolerance)
    return PairFit(model, model.orient(vector), precision, converged)


def fit_graph(statistics: PairStatistics, graph: ItemGraph) -> PairFit:
    """Fit a graph by diagonally weighted least squares."""
    precision = DiagonalPrecision(statistics.variance)
    normal = PairModel(statistics, graph.with_family(GAUSSIAN))
    fit = least_squares(normal, precision, normal.start())
    if graph == normal.graph:
        return fit
    shared, residual = np.split(fit.vector, [normal.n_shared])
    start = np.append(shared, graph.edge_family.start * residual)
    return least_squares(PairModel(statistics, graph), precision, start)


def toward_likelihood(fit: PairFit) -> PairFit:
    """Turn a fit with Gaussian edges into maximum likelihood's, where that is the better one.

    If every item is continuous, the weights are those of normal variables with the fit's own
    correlations. If blanks leave few rows to a pair, they are those of whole rows: diagonal ones
    would then inflate the factors' correlations.
    """
    model, statistics, tables = fit.model, fit.model.statistics, fit.model.tables
    if isinstance(statistics, JointStatistics):
        together = (tables.observed or tables).together
        if np.median(together[together > 0]) >= _FEW_ROWS:
            return fit
        precision = joint_precision(statistics, model.pattern.correlations(fit.vector))
        return least_squares(model, precision, fit.vector, 1e-7)
    if not tables.rows.encoding.is_continuous.all():
        return fit
    vector = fit.vector
    for index in range(_MAX_STEPS):
        implied = model.misfit(vector)[0] + statistics.correlation
        variance = np.where(
            tables.testable, (1 - implied**2) ** 2 / tables.together.clip(1), np.inf
        )
        weights = StructuredPrecision(tables, tables.square(implied, diagonal=1.0), variance)
        fit = least_squares(model, weights, vector, 1e-7)
        if np.abs(fit.vector - vector).max() < _REWEIGHTED:
            return fit
        # A poor model can swing between two fits.
        halfway = (fit.vector + vector) / 2
        vector = halfway if index > 5 and model.penalty(halfway) else fit.vector
    return replace(fit, converged=False)
