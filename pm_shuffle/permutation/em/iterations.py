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


class Iteration(NamedTuple):
    x: np.ndarray
    draws: int
    step: float  # the largest, in standard errors
    error: float  # the largest Monte Carlo error of x, in standard errors
    converged: bool
    root: np.ndarray  # of the covariance of x; NaN where there is none


def _root(known: Information, variance: np.ndarray | float) -> np.ndarray:
    """Monte Carlo variance adds to that of the exact maximum."""
    if (known.observed <= 0).any():
        return np.full_like(known.basis, np.nan)
    return known.basis * np.sqrt(1 / known.observed + variance)


def accelerated(chain: Chain, x: np.ndarray, tolerance: float) -> Iterator[Iteration]:
    """Newton's method on the expected complete-data score, whose zero is EM's fixed point.

    Once steps are no larger than their Monte Carlo error, iterations are averaged until that
    error is below `tolerance`.
    """
    least = max(int(np.clip(6e5 / chain.rows, 40, 1000)), 3 * len(x))
    # A parameter's standard error averages over the directions, so many need less of each.
    precision = float(np.clip(0.05 * math.sqrt(len(x)), 0.1, 0.25))
    known: Information | None = None
    failures = 0
    draws, burn, pooled, variance = least, 5, 0, np.zeros(len(x))
    while failures < _MOST_FAILURES:
        scores = chain.scores(x, burn, draws, keep=True)
        if not np.isfinite(scores).all():
            raise ValueError(
                "The gradient of the model's logp is not finite. Try other `initvals`."
            )
        if known is None or known.distance(x) > 1:
            known, pooled = information.measure(chain, x, scores, precision), 0
        steps = known.newton(scores)
        step, times = steps.mean(axis=0), correlation_time(steps)
        noise, unit = steps.var(axis=0) * times / draws, np.sqrt(abs(known.observed) + 1e-9)
        # The last estimate's own error is part of what a step can show by chance.
        chance = noise + (variance if pooled else noise) + (tolerance / unit) ** 2 / 4
        settled = (step**2 / chance).sum() < stats.chi2.isf(0.005, len(x))
        share = draws / (pooled + draws) if settled else 1.0
        variance = share**2 * noise + (1 - share) ** 2 * variance
        pooled = pooled + draws if settled else draws
        if not settled:
            step /= max(1.0, abs(step / known.reach).max())
            step *= information.linear_share(
                chain.objective(), x, known.basis @ step / 2, known.basis
            )
        x = x + known.basis @ (share * step)
        squares = known.basis**2
        error = float(np.sqrt((squares @ variance / (squares @ unit**-2)).max()))
        root = _root(known, variance)
        converged = settled and error <= tolerance and bool(np.isfinite(root).all())
        yield Iteration(x, draws, float(abs(share * step * unit).max()), error, converged, root)

        needed = pooled * (1.1 * (error / tolerance) ** 2 - 1)
        draws = int(np.clip(needed, least / 2, min(3 * pooled, 10 * least))) if settled else least
        burn = 0 if settled else math.ceil(2 * times.max())
        if not settled:
            chain.forget_draws()
        if settled and (known.observed <= 0).any():  # by chance, or else at no maximum
            known, precision, failures = None, precision * 0.7, failures + 1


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
        root = optimise.inverse_root(optimise.curvature(chain.objective(), x, root))
        x = optimise.maximise(objective, x, root, 20, 1e-6)
        path.append(x)
        steps = np.linalg.solve(root, np.diff(path[-11:], axis=0).T)
        error = 0.0 if method == "joint" else float(steps.std(axis=1).max())
        drift = abs(steps[:, -1] if method == "joint" else steps.mean(axis=1)).max()
        converged = drift <= 1e-3 + error / 2 and (method == "joint" or len(path) > 10)
        yield Iteration(x, count, float(abs(steps[:, -1]).max()), error, converged, root * np.nan)
