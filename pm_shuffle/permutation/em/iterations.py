"""The EM loops: ours, and the plain ones that it is compared with."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import stats

from pm_shuffle.permutation.arrays import optimise, pair_table
from pm_shuffle.permutation.em import information
from pm_shuffle.permutation.em.expectation import Chain
from pm_shuffle.permutation.em.information import Information, correlation_time

_MOST_FAILURES = 3
_NEAR = 0.3  # of the information's reach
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


def iterate(chain: Chain, method: str, tolerance: float | None) -> Iterator[Iteration]:
    x = chain.parameters.layout.pack(chain.point)
    if method != "mcem":
        return plain(chain, x, method, draws=20)
    chain.add_twin()
    return accelerated(chain, x, tolerance)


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

    def by_parameter(self, variances: np.ndarray) -> float:
        """The largest of the parameters' variances, given those along the basis."""
        return float((self.axes**2 @ variances / (self.axes**2).sum(axis=1)).max())

    def root(self, deviations: np.ndarray) -> np.ndarray:
        """Of the covariance of x, with its Monte Carlo error. NaN if this is no maximum."""
        covariance = self.known.covariance(deviations) + np.diag(self.variance / self.unit**2)
        if not np.isfinite(covariance).all():
            return covariance * np.nan
        return self.known.basis @ np.linalg.cholesky(covariance)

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


def accelerated(chain: Chain, x: np.ndarray, tolerance: float | None) -> Iterator[Iteration]:
    """Newton's method on the expected complete-data score, whose zero is EM's fixed point.

    Once steps are no larger than their Monte Carlo error, iterations are averaged until that
    error is below `tolerance`.
    """
    least = max(int(np.clip(6e5 / chain.rows, 30, 1000)), 3 * len(x))
    precision = min(0.1, 0.5 / math.sqrt(len(x)))  # errors in many directions add up
    budget = 0.0 if tolerance else min(2e6 / chain.rows, 8000)  # draws left for the fine goal
    estimate, stale, arrived = None, True, False
    draws, burn, failures = least, 4, 0
    batches: list[tuple[np.ndarray, np.ndarray]] = []  # x, and the scores' deviations there
    while failures < _MOST_FAILURES:
        scores = _expect(chain, x, burn, draws)
        if estimate:
            batches = [each for each in batches if estimate.known.distance(each[0], x) < _NEAR]
        batches.append((x, information.deviations_of(scores)))
        pooled = np.concatenate([each[1] for each in batches])
        if estimate is None or stale or estimate.known.distance(estimate.known.x, x) > 2:
            last = estimate.last if estimate else np.zeros(len(x))
            known = information.measure(chain, x, pooled, precision, estimate and estimate.known)
            estimate = _Estimate(known, last)
        known, draws = estimate.known, len(scores)
        budget -= draws
        goal = tolerance or (_FINE if budget > 0 else _COARSE)
        steps = known.newton(scores) * estimate.unit
        step, times = steps.mean(axis=0), correlation_time(steps)
        per_draw = steps.var(axis=0) * times + 1e-12
        noise = per_draw / draws + (precision * step) ** 2
        linear = information.linear_share(
            chain.objective(), x, estimate.axes @ step / 2, known.basis
        )
        settled = estimate.agrees(step, noise, goal) and (linear == 1 or abs(step).max() < goal)
        step *= estimate.average(noise) if settled else estimate.restart(step, noise, linear)
        estimate.last = estimate.axes @ step
        x = x + estimate.last

        error, root = estimate.by_parameter(estimate.variance) ** 0.5, estimate.root(pooled)
        is_maximum = bool(np.isfinite(root).all())
        # Standard errors should come from near the estimate. Once is enough to get there.
        far = settled and not arrived and known.distance(known.x, x) > _NEAR
        arrived = arrived or settled
        converged = settled and not far and error <= goal and is_maximum
        yield Iteration(x, draws, float(abs(step).max()), error, converged, root)

        if settled:
            more = estimate.by_parameter(per_draw) * (1.1 / goal**2 - 1 / error**2)
            more = min(more, budget) if budget > 0 else more
            draws, burn = int(np.clip(more, least if far else least / 2, 10 * least)), 0
        else:
            draws, burn = min(max(draws * 5 // 4, least), 10 * least), math.ceil(1.5 * times.max())
        # With little missing, measuring again is cheap.
        stale = far or (linear < 1 and known.observed.min() > 0.7)
        # By chance the information can come out too small, or else this is no maximum.
        if (settled and not is_maximum) or estimate.damping < 0.2:
            stale, precision, failures, draws = True, precision * 0.7, failures + 1, 2 * least


def _expect(chain: Chain, x: np.ndarray, burn: int, draws: int) -> np.ndarray:
    if burn:  # x has moved
        chain.forget_draws()
    scores = chain.scores(x, burn, draws, keep=True)
    if not np.isfinite(scores).all():
        raise ValueError("The gradient of the model's logp is not finite. Try other `initvals`.")
    return scores


def plain(chain: Chain, x: np.ndarray, method: str, draws: int) -> Iterator[Iteration]:
    """Plain EM steps, which stop when ten of them go nowhere. "joint" maximises the pairing too."""
    [(name, conditional)] = chain.conditionals.items()
    assert conditional.scorer is not None
    prior, path, root = conditional.structure.scores, [x], None
    while True:
        chain.point |= chain.parameters.layout.unpack(x)
        chain.forget_draws()
        likelihood, gamma = conditional.scorer(chain.point)
        gamma *= method == "talk"
        pairing, sweeper = chain.point[name], chain.sweepers[name]
        if method != "uniform":
            table = pair_table.pair_table(prior, gamma, f'`method="{method}"`')
            weights = pair_table.posterior_weights(table, likelihood)
            pairing = pair_table.best_pairing(table, weights, prior.unmatched)
        count = 1 if method == "joint" else draws
        for t in range(-count // 2 * (method != "joint"), count):
            if method != "joint":
                pairing = sweeper.sweep(pairing, gamma, likelihood, chain.rng, t < 0).pairing
            if t >= 0:
                chain.stores[name].append(pairing)
        chain.point[name] = pairing

        objective = chain.stored_objective(count)
        root = optimise.whiten(chain.objective(), x, root)[0]
        x = optimise.maximise(objective, x, root, 20, 1e-6)
        path.append(x)
        steps = optimise.coordinates(root, np.diff(path[-11:], axis=0).T)
        error = 0.0 if method == "joint" else float(steps.std(axis=1).max())
        drift = abs(steps[:, -1] if method == "joint" else steps.mean(axis=1)).max()
        converged = bool(drift <= 1e-3 + error / 2) and (method == "joint" or len(path) > 10)
        yield Iteration(x, count, float(abs(steps[:, -1]).max()), error, converged, root * np.nan)
