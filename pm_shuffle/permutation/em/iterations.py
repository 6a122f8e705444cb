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
_FINE, _COARSE = 0.03, 0.3  # default tolerances: while draws are cheap, and at any cost


class Iteration(NamedTuple):
    x: np.ndarray
    draws: int
    step: float  # the largest, in standard errors
    error: float  # the largest Monte Carlo error of x, in standard errors
    converged: bool
    root: np.ndarray  # of the covariance of x; NaN where there is none


def accelerated(chain: Chain, x: np.ndarray, tolerance: float | None) -> Iterator[Iteration]:
    """Newton's method on the expected complete-data score, whose zero is EM's fixed point.

    Once steps are no larger than their Monte Carlo error, iterations are averaged until that
    error is below `tolerance`.
    """
    least = max(int(np.clip(6e5 / chain.rows, 30, 1000)), 3 * len(x))
    precision = min(0.1, 0.5 / math.sqrt(len(x)))  # errors in many directions add up
    known: Information | None = None
    budget, spent, arrived = min(2e6 / chain.rows, 8000), 0, False
    draws, burn, failures, last = least, 4, 0, np.zeros(len(x))
    while failures < _MOST_FAILURES:
        if burn:  # x has moved
            chain.forget_draws()
        scores = chain.scores(x, burn, draws, keep=True)
        if not np.isfinite(scores).all():
            raise ValueError(
                "The gradient of the model's logp is not finite. Try other `initvals`."
            )
        if known is None or known.distance(x) > 2:
            known = information.measure(chain, x, scores, precision)
            variance, damping = np.full(len(x), 1e12), 1.0
        # From here on, lengths along the basis are in standard errors.
        unit = np.sqrt(np.maximum(known.observed, 1e-3))
        steps = known.newton(scores) * unit
        step, times = steps.mean(axis=0), correlation_time(steps)
        noise, spent = steps.var(axis=0) * times + 1e-12, spent + draws
        fresh = noise / draws + (precision * step) ** 2
        goal = tolerance or (_FINE if spent < budget else _COARSE)
        surprise = (step**2 / (fresh + variance + goal**2 / 4)).sum()
        settled = surprise < stats.chi2.isf(0.005, len(x)) and abs(step).max() < 1.5
        half = known.basis @ (step / unit / 2)
        linear = information.linear_share(chain.objective(), x, half, known.basis)
        settled = settled and (linear == 1 or abs(step).max() < goal)
        if settled:
            share = variance.sum() / (variance + fresh).sum()
            variance = share**2 * fresh + (1 - share) ** 2 * variance
        else:
            damping *= 0.6 if step @ (np.linalg.solve(known.basis, last) * unit) < 0 else 1
            share = damping * min(linear, 1 / max(1.0, abs(step / unit / known.reach).max()))
            variance = fresh + ((1 - share) * step) ** 2
        last = known.basis @ (share * step / unit)
        x, weights = x + last, (known.basis / unit) ** 2
        weights /= weights.sum(axis=1, keepdims=True)  # from directions to parameters
        error = float(np.sqrt((weights @ variance).max()))
        root = known.basis / unit * np.sqrt(1 + variance if known.observed.min() > 0 else np.nan)
        # Standard errors should come from near the estimate. Once is enough to get there.
        far = settled and not arrived and known.distance(x) > 0.3
        arrived = arrived or settled
        converged = settled and not far and error <= goal and known.observed.min() > 0
        yield Iteration(x, draws, float(abs(share * step).max()), error, converged, root)

        if settled:
            more = (weights @ noise).max() * (1.1 / goal**2 - 1 / error**2)
            more = min(more, budget - spent) if tolerance is None and spent < budget else more
            draws, burn = int(np.clip(more, least if far else least / 2, 10 * least)), 0
        else:
            draws, burn = min(max(draws * 5 // 4, least), 10 * least), math.ceil(1.5 * times.max())
        # By chance the information can come out too small, or else this is no maximum.
        if (settled and known.observed.min() <= 0) or damping < 0.2:
            known, precision, failures, draws = None, precision * 0.7, failures + 1, 2 * least
        elif far or (linear < 1 and known.observed.min() > 0.7):  # with little missing, it is cheap
            known = None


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
        converged = bool(drift <= 1e-3 + error / 2) and (method == "joint" or len(path) > 10)
        yield Iteration(x, count, float(abs(steps[:, -1]).max()), error, converged, root * np.nan)
