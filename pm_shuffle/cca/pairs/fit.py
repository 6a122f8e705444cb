"""The point fit of a graph to the pair statistics, by weighted least squares."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pm_shuffle.cca.families.family import GAUSSIAN
from pm_shuffle.cca.families.penalties import Expansion
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.laws.parameters import Parameters
from pm_shuffle.cca.pairs.model import PairModel
from pm_shuffle.cca.pairs.precision import DiagonalPrecision
from pm_shuffle.cca.pairs.statistics import PairStatistics

# Returns a loss and a function that gives its gradient and curvature, which cost more.
Loss = Callable[[np.ndarray], tuple[float, Callable[[], tuple[np.ndarray, np.ndarray]]]]


_MAX_STEPS = 200
# A step must gain this share of what it promised.
_SUFFICIENT = 0.1
_NEAR = 0.1
_BOUNDARY = 0.985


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
    precision: DiagonalPrecision
    converged: bool = True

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
        return self.model.statistics.sandwich(weighted.T, self.bread)

    @cached_property
    def covariance(self) -> np.ndarray:
        """The vector's covariance. Where the data say little, it tends to the prior's."""
        bread, own = self.bread, slice(-len(self.vector), None)
        return self._sandwich[own, own] + bread @ self._prior_curvature() @ bread

    def standard_errors(self) -> Parameters:
        """Return the sandwich standard errors of `parameters`."""
        thresholds, slope = self.model.statistics.thresholds, self.parameters.slope
        item, level = np.nonzero(np.isfinite(thresholds))
        of_loading, of_corr, of_dependence = self.model.split(np.sqrt(self.covariance.diagonal()))

        # A cutpoint is a threshold times √(1 + slope²).
        stretch, own = np.sqrt(1 + slope**2), np.arange(len(item))
        by_loading = thresholds[item, level] * (slope * stretch**2)[item]
        variance = (
            stretch[item] ** 2 * self._sandwich[own, own] + (by_loading * of_loading[item]) ** 2
        )
        variance += 2 * stretch[item] * by_loading * self._sandwich[own, len(item) + item]
        of_cutpoints = np.full_like(thresholds, np.nan)
        of_cutpoints[item, level] = np.sqrt(variance)
        of_corr -= np.eye(len(of_corr))
        return Parameters(of_corr, of_loading * stretch**3, of_cutpoints, of_dependence)

    def at_boundary(self) -> np.ndarray:
        """Flag the loadings and factor correlations that one step without the prior takes to ±1."""
        misfit, jacobian = self.model.misfit(self.vector)
        curvature = self.precision.gram(jacobian) + np.eye(len(self.vector))
        step = np.linalg.solve(curvature, jacobian.T @ self.precision.times(misfit))
        return np.abs((self.vector - step)[: self.model.n_shared]) > _BOUNDARY


def least_squares(
    model: PairModel, precision: DiagonalPrecision, start: np.ndarray, tolerance: float = 1e-9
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
    """Fit a graph by diagonally weighted least squares.

    Each factor is turned so that its standardised loadings have a positive sum.
    """
    precision = DiagonalPrecision(statistics.variance)
    normal = PairModel(statistics, graph.with_family(GAUSSIAN))
    fit = least_squares(normal, precision, normal.start())
    if graph == normal.graph:
        return fit
    shared, residual = np.split(fit.vector, [normal.n_shared])
    start = np.append(shared, graph.edge_family.start * residual)
    return least_squares(PairModel(statistics, graph), precision, start)
