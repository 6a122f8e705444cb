"""The point fit of a graph to the pair statistics, by weighted least squares."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.pairs.model import Expansion, PairModel
from pm_shuffle.cca.pairs.precision import DiagonalPrecision, Precision, as_dense
from pm_shuffle.cca.pairs.statistics import PairStatistics

# Returns a loss and a function that gives its gradient and curvature, which cost more.
Loss = Callable[[np.ndarray], tuple[float, Callable[[], tuple[np.ndarray, np.ndarray]]]]


_MAX_STEPS = 200
# A step must gain this share of what it promised.
_SUFFICIENT = 0.1
_NEAR = 0.1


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

    def warn_unless_converged(self) -> None:
        """Tell the user of a model that is built on this fit."""
        if not self.converged:
            warnings.warn(
                "The point fit behind this model did not converge, so its start and its "
                "calibration are in doubt. The graph may be far from what the data show.",
                stacklevel=4,
            )

    @property
    def slope(self) -> np.ndarray:
        """Each item's slope on its factor."""
        return self.model.natural(self.vector)[0]

    @property
    def cutpoints(self) -> np.ndarray:
        """Each item's cutpoints, padded with ``inf``."""
        return self.model.natural(self.vector)[1]

    @property
    def corr(self) -> np.ndarray:
        """The factors' correlation matrix."""
        return self.model.split(self.vector)[1]

    @property
    def dependence(self) -> np.ndarray:
        """Each edge's parameter."""
        return self.model.split(self.vector)[2]

    def _prior_curvature(self) -> np.ndarray:
        prior = self.model.penalty(self.vector)
        assert prior is not None
        return prior[2]

    @cached_property
    def bread(self) -> np.ndarray:
        """The inverse curvature: the covariance, if the weights were the true ones."""
        jacobian = self.model.misfit(self.vector)[1]
        information = as_dense(jacobian.T @ self.precision.times(jacobian))
        return np.linalg.inv(information + self._prior_curvature())

    @cached_property
    def _meat(self) -> np.ndarray:
        """The covariance of the thresholds, and then of the loss's gradient."""
        weighted = self.precision.times(self.model.misfit(self.vector)[1])
        return self.model.statistics.covariance(weighted.T)

    @cached_property
    def covariance(self) -> np.ndarray:
        """The sandwich covariance of the vector."""
        bread, own = self.bread, slice(-len(self.vector), None)
        return bread @ (self._meat[own, own] + self._prior_curvature()) @ bread

    def standard_errors(self) -> dict[str, np.ndarray]:
        """Return sandwich standard errors of slope, cutpoints, corr and dependence.

        Where the data say little, as about a large Frank parameter, they tend to the prior's.
        """
        model, statistics, bread, meat = self.model, self.model.statistics, self.bread, self._meat
        item, level = np.nonzero(np.isfinite(statistics.thresholds))
        n = len(item)
        of_loading, of_corr, of_dependence = model.split(np.sqrt(self.covariance.diagonal()))

        # A cutpoint is a threshold times √(1 + slope²).
        stretch = np.sqrt(1 + self.slope**2)
        by_loading = statistics.thresholds[item, level] * (self.slope * stretch**2)[item]
        shared = (meat[:n, n:] * bread[item]).sum(axis=1)
        variance = stretch[item] ** 2 * meat.diagonal()[:n] + (by_loading * of_loading[item]) ** 2
        of_cutpoints = np.full_like(statistics.thresholds, np.nan)
        of_cutpoints[item, level] = np.sqrt(variance + 2 * stretch[item] * by_loading * shared)
        return {
            "slope": of_loading * stretch**3,
            "cutpoints": of_cutpoints,
            "corr": of_corr - np.eye(len(of_corr)),
            "dependence": of_dependence,
        }


def least_squares(
    model: PairModel, precision: Precision, start: np.ndarray, tolerance: float = 1e-9
) -> PairFit:
    """Fit a model to the pairs' correlations with the given weights."""

    def loss(vector: np.ndarray) -> tuple[float, Callable[[], tuple[np.ndarray, np.ndarray]]]:
        misfit, jacobian = model.misfit(vector)
        weighted = precision.times(misfit)

        def expand() -> tuple[np.ndarray, np.ndarray]:
            gradient = jacobian.T @ weighted
            curvature = as_dense(jacobian.T @ precision.times(jacobian))
            if model.family == "frank":
                # A Frank edge levels off as θ grows. Without that bend, θ overshoots.
                edges = np.arange(model.n_shared, len(vector))
                bend = 2.5 * np.abs(gradient[edges]) / (3 + np.abs(vector[edges]))
                curvature[edges, edges] += bend
            return gradient, curvature

        return misfit @ weighted / 2, expand

    vector, converged = minimise(loss, model.penalty, start, tolerance)
    return PairFit(model, model.orient(vector), precision, converged)


def fit_graph(statistics: PairStatistics, graph: ItemGraph, family: str = "frank") -> PairFit:
    """Fit a graph by diagonally weighted least squares.

    Each factor is turned so that its standardised loadings have a positive sum.
    """
    precision = DiagonalPrecision(statistics.variance)
    normal = PairModel(statistics, graph)
    fit = least_squares(normal, precision, normal.start())
    if family == "gaussian":
        return fit
    start = np.concatenate([fit.vector[: normal.n_shared], 8 * fit.dependence])
    return least_squares(PairModel(statistics, graph, family), precision, start)
