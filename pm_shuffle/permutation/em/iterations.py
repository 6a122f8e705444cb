"""The EM loop."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import stats

from pm_shuffle.permutation.em import information
from pm_shuffle.permutation.em.expectation import Chain
from pm_shuffle.permutation.em.information import Information, correlation_time
from pm_shuffle.permutation.model import optimise

_MOST_FAILURES, _LEAST_DAMPING, _MOSTLY_OBSERVED = 3, 0.2, 0.7
_ROWS_A_STEP, _FINE_ROWS, _FINE_DRAWS = 6e5, 2e6, 8000  # to draw: at least, and for the fine goal
_NEAR, _LOST = 0.3, 2.0  # of the information's reach
_FINE, _COARSE = 0.03, 0.3  # default tolerances: while draws are cheap, and at any cost


class Iteration(NamedTuple):
    x: np.ndarray
    draws: int
    step: float  # the largest, in standard errors
    error: float  # the largest Monte Carlo error of x, in standard errors
    converged: bool
    root: np.ndarray  # of the covariance of x; NaN where there is none

    def __str__(self) -> str:
        return f"step {self.step:.2f}, Monte Carlo error {self.error:.2f} standard errors"


class _Step(NamedTuple):
    size: float  # the largest, in standard errors
    settled: bool  # no larger than chance explains
    linear: bool
    variance: float  # that one draw would give a parameter
    correlation_time: float


class _Estimate:
    """Newton's steps under one measurement of the information, averaged once they settle.

    Lengths along its basis are in standard errors.
    """

    def __init__(self, known: Information, last: np.ndarray) -> None:
        self.known, self.last = known, last  # the last move of x
        self.unit = np.sqrt(np.maximum(known.observed, 1e-3))
        self.axes = known.basis / self.unit
        self.variance = np.full(len(last), 1e12)  # of x, by Monte Carlo
        self.damping = 1.0
        self.later = np.empty((0, len(last)))  # the gradients' deviations since, near there

    def by_parameter(self, variances: np.ndarray) -> float:
        """The largest of the parameters' variances, given those along the basis."""
        return float((self.axes**2 @ variances / (self.axes**2).sum(axis=1)).max())

    def root(self) -> np.ndarray:
        """Of the covariance of x, with its Monte Carlo error. NaN if this is no maximum."""
        covariance = self.known.covariance(self.later) + np.diag(self.variance / self.unit**2)
        if not np.isfinite(covariance).all():
            return covariance * np.nan
        return self.known.basis @ np.linalg.cholesky(covariance)

    def step(
        self,
        objective: optimise.Smooth,
        x: np.ndarray,
        gradients: np.ndarray,
        precision: float,
        goal: float,
    ) -> _Step:
        """Choose the next move of x, and leave it in `last`."""
        steps = self.known.newton(gradients) * self.unit
        step, times = steps.mean(axis=0), correlation_time(steps)
        per_draw = steps.var(axis=0) * times + 1e-12
        noise = per_draw / len(steps) + (precision * step) ** 2
        linear = information.linear_share(objective, x, self.axes @ step / 2, self.known.basis)
        settled = self.agrees(step, noise, goal) and (linear == 1 or abs(step).max() < goal)
        step *= self.average(noise) if settled else self.restart(step, noise, linear)
        self.last, size = self.axes @ step, float(abs(step).max())
        return _Step(size, bool(settled), linear == 1, self.by_parameter(per_draw), times.max())

    def agrees(self, step: np.ndarray, noise: np.ndarray, goal: float) -> bool:
        surprise = (step**2 / (noise + self.variance + goal**2 / 4)).sum()
        return bool(surprise < stats.chi2.isf(0.005, len(step)) and abs(step).max() < 1.5)

    def average(self, noise: np.ndarray) -> float:
        """Return the share of the step to take."""
        share = self.variance.sum() / (self.variance + noise).sum()
        self.variance = share**2 * noise + (1 - share) ** 2 * self.variance
        return share

    def restart(self, step: np.ndarray, noise: np.ndarray, linear: float) -> float:
        """Return the share of the step to take, which is less after a zigzag."""
        self.damping *= 0.6 if step @ optimise.coordinates(self.axes, self.last) < 0 else 1
        reach = 1 / max(1.0, abs(step / self.unit / self.known.reach).max())
        share = self.damping * min(linear, reach)
        self.variance = noise + ((1 - share) * step) ** 2
        return share


class _Effort:
    """How many pairings the next E-step draws, and how precise the result must be."""

    def __init__(self, rows: int, size: int, tolerance: float | None) -> None:
        self.least = max(int(np.clip(_ROWS_A_STEP / rows, 30, 1000)), 3 * size)
        self.draws, self.burn, self.tolerance = self.least, 4, tolerance
        self.precision = min(0.1, 0.5 / math.sqrt(size))  # errors in many directions add up
        self.budget = 0.0 if tolerance else min(_FINE_ROWS / rows, _FINE_DRAWS)
        self.failures = 0

    def spend(self, draws: int) -> float:
        """Return the Monte Carlo error that can still be afforded."""
        self.draws, self.budget = draws, self.budget - draws
        return self.tolerance or (_FINE if self.budget > 0 else _COARSE)

    def after_settling(self, needed: float, far: bool) -> None:
        needed = min(needed, self.budget) if self.budget > 0 else needed
        least = self.least if far else self.least / 2
        self.draws, self.burn = int(np.clip(needed, least, 10 * self.least)), 0

    def after_moving(self, correlation_time: float) -> None:
        self.draws = min(max(self.draws * 5 // 4, self.least), 10 * self.least)
        self.burn = math.ceil(1.5 * correlation_time)

    def after_failure(self) -> None:
        self.draws, self.precision = 2 * self.least, 0.7 * self.precision
        self.failures += 1


def accelerated(chain: Chain, x: np.ndarray, tolerance: float | None) -> Iterator[Iteration]:
    """Newton's method on the expected complete-data gradient, whose zero is EM's fixed point.

    Once steps are no larger than their Monte Carlo error, iterations are averaged until that
    error is below `tolerance`.
    """
    effort, estimate, known = _Effort(chain.rows, len(x), tolerance), None, None
    stale, arrived = True, False
    batches: list[tuple[np.ndarray, np.ndarray]] = []  # x, and the gradients' deviations there
    while effort.failures < _MOST_FAILURES:
        gradients = _expect(chain, x, effort.burn, effort.draws)
        if estimate:
            batches = [each for each in batches if estimate.known.distance(each[0], x) < _NEAR]
        batches.append((x, information.deviations_of(gradients)))
        if estimate is None or stale or estimate.known.distance(estimate.known.x, x) > _LOST:
            pooled = np.concatenate([each[1] for each in batches])
            known = information.measure(chain, x, pooled, effort.precision, known)
            estimate = _Estimate(known, estimate.last if estimate else np.zeros(len(x)))
        elif estimate.known.distance(estimate.known.x, x) < _NEAR:
            estimate.later = np.vstack([estimate.later, batches[-1][1]])
        goal, known = effort.spend(len(gradients)), estimate.known
        step = estimate.step(chain.objective(), x, gradients, effort.precision, goal)
        x = x + estimate.last

        error, root = estimate.by_parameter(estimate.variance) ** 0.5, estimate.root()
        is_maximum = bool(np.isfinite(root).all())
        # Standard errors should come from near the estimate. Once is enough to get there.
        far = step.settled and not arrived and known.distance(known.x, x) > _NEAR
        arrived = arrived or step.settled
        converged = step.settled and not far and error <= goal and is_maximum
        yield Iteration(x, len(gradients), step.size, error, converged, root)

        if step.settled:
            effort.after_settling(step.variance * (1.1 / goal**2 - 1 / error**2), far)
        else:
            effort.after_moving(step.correlation_time)
        # With little missing, measuring again is cheap.
        stale = far or (not step.linear and known.observed.min() > _MOSTLY_OBSERVED)
        # By chance the information can come out too small, or else this is no maximum.
        if (step.settled and not is_maximum) or estimate.damping < _LEAST_DAMPING:
            stale = True
            effort.after_failure()


def _expect(chain: Chain, x: np.ndarray, burn: int, draws: int) -> np.ndarray:
    if burn:  # x has moved
        chain.forget_draws()
    gradients = chain.gradients(x, burn, draws, keep=True)
    if not np.isfinite(gradients).all():
        raise ValueError("The gradient of the model's logp is not finite. Try other `initvals`.")
    return gradients
