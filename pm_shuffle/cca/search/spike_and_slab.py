"""A collapsed Gibbs sampler for sparse effects under a normal likelihood.

The likelihood is exp(score · e − e' precision e / 2). Each effect is zero, or normal around one
of a few fixed means, whose odds are learned. The effects are integrated out, so the state is a
kind for each: 0 for none, or the place of its mean in MEANS.
"""

import math
from dataclasses import dataclass

import numpy as np

from pm_shuffle.backend.jit import jit

MEANS = np.array([0.0, 0.22, 0.42, 0.63, 0.85, -0.22, -0.42, -0.63, -0.85])
SPREAD = 0.1

# Dirichlet weights. A shared cause is more often slight than strong, and mostly moves two items
# the way that their factors do.
_SIZE_PRIOR, _SIGN_PRIOR = np.array([1.5, 1.5, 1.0, 0.5]), np.array([1.0, 0.5])
_TIGHTNESS = SPREAD**-2
_SWEEPS_A_DRAW = 4
_TRADES = 3


@dataclass(frozen=True)
class Summary:
    """Averages over a run, and its last state. ``odds`` are those of each kind against none."""

    probability: np.ndarray
    effect: np.ndarray
    odds: np.ndarray
    kinds: np.ndarray


def sample_effects(
    rng: np.random.Generator,
    precision: np.ndarray,
    score: np.ndarray,
    kinds: np.ndarray,
    *,
    n_sweeps: int,
    prior_zeros: float,
    capacity: int,
) -> Summary:
    """Run the sampler from ``kinds``.

    The share of non-zero effects has a Beta prior with a weight of 1 for them, and
    ``prior_zeros`` against. At most ``capacity`` effects are non-zero at once.
    """
    kinds, n_draws = kinds.copy(), n_sweeps // _SWEEPS_A_DRAW
    totals, total_odds = np.zeros((2, len(score))), np.zeros(len(MEANS))
    state = _condition(precision, score, kinds, capacity)
    for _ in range(n_draws):
        odds = _draw_odds(rng, np.bincount(kinds, minlength=len(MEANS)), prior_zeros)
        uniforms = rng.random((_SWEEPS_A_DRAW, len(score) + 3 * _TRADES))
        _sweep(precision, *state, kinds, np.log(odds), uniforms, totals)
        total_odds += odds
    probability, effect = totals / (n_draws * _SWEEPS_A_DRAW)
    return Summary(probability, effect, total_odds / n_draws, kinds)


def _draw_odds(rng: np.random.Generator, counts: np.ndarray, prior_zeros: float) -> np.ndarray:
    present = counts[1:].reshape(2, -1)
    sign = rng.dirichlet(_SIGN_PRIOR + present.sum(axis=1))
    size = rng.dirichlet(_SIZE_PRIOR + present.sum(axis=0))
    odds = rng.gamma(1 + present.sum()) / rng.gamma(prior_zeros + counts[0])
    return np.append(1, odds * np.outer(sign, size))


def _condition(
    precision: np.ndarray, score: np.ndarray, kinds: np.ndarray, capacity: int
) -> tuple[np.ndarray, ...]:
    """Return the non-zero effects' places and posterior, and the likelihood left to the rest."""
    active = np.flatnonzero(kinds)
    size, rows = len(active), precision[active]
    members, mean = np.zeros(capacity, dtype=np.int64), np.zeros(capacity)
    covariance = np.zeros((capacity, capacity))
    inverse = np.linalg.inv(rows[:, active] + _TIGHTNESS * np.eye(size))
    members[:size], covariance[:size, :size] = active, inverse
    mean[:size] = inverse @ (score[active] + _TIGHTNESS * MEANS[kinds[active]])
    left_precision = precision.diagonal() - ((inverse @ rows) * rows).sum(axis=0)
    return members, covariance, mean, left_precision, score - mean[:size] @ rows


@jit
def _weigh(
    precision: float, score: float, log_odds: np.ndarray, shares: np.ndarray
) -> tuple[float, float]:
    """Return the log odds of an effect and its mean if present. Fill in each kind's share then."""
    shrink = 1 / (1 + max(precision, 0.0) / _TIGHTNESS)
    best = -np.inf
    for kind in range(1, len(MEANS)):
        shares[kind] = log_odds[kind] + shrink * MEANS[kind] * (score - precision * MEANS[kind] / 2)
        best = max(best, shares[kind])
    total = centre = 0.0
    for kind in range(1, len(MEANS)):
        shares[kind] = math.exp(shares[kind] - best) if shares[kind] > best - 20 else 0.0
        total += shares[kind]
    for kind in range(1, len(MEANS)):
        shares[kind] /= total
        centre += shares[kind] * MEANS[kind]
    common = math.log(total * math.sqrt(shrink)) + shrink * score**2 / (2 * _TIGHTNESS)
    return best + common, shrink * (score / _TIGHTNESS + centre)


@jit
def lone_probabilities(precision: np.ndarray, score: np.ndarray, odds: np.ndarray) -> np.ndarray:
    """Return the probability of each effect, taken alone."""
    result, shares, log_odds = np.empty(len(score)), np.zeros(len(MEANS)), np.log(odds)
    for index in range(len(score)):
        result[index] = 1 / (
            1 + math.exp(-_weigh(precision[index], score[index], log_odds, shares)[0])
        )
    return result


@jit
def _pick(shares: np.ndarray, level: float) -> int:
    """Return the place where the running total of ``shares`` passes ``level``."""
    place = 0
    for index in range(len(shares)):
        if shares[index] > 0 and level >= 0:
            place, level = index, level - shares[index]
    return place


@jit
def _sweep(
    precision: np.ndarray,
    members: np.ndarray,
    covariance: np.ndarray,
    mean: np.ndarray,
    left_precision: np.ndarray,
    left_score: np.ndarray,
    kinds: np.ndarray,
    log_odds: np.ndarray,
    uniforms: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Update every kind in turn, then move a few effects elsewhere."""
    state = precision, members, covariance, mean, left_precision, left_score, kinds
    n, size = len(kinds), np.count_nonzero(kinds)
    shares, places = np.zeros(len(MEANS)), np.empty(n)
    for sweep in range(len(uniforms)):
        for index in range(n):
            own_precision, own_score, slot = left_precision[index], left_score[index], 0
            if kinds[index]:
                while members[slot] != index:
                    slot += 1
                own_precision = 1 / covariance[slot, slot] - _TIGHTNESS
                own_score = mean[slot] / covariance[slot, slot] - _TIGHTNESS * MEANS[kinds[index]]
            evidence, effect = _weigh(own_precision, own_score, log_odds, shares)
            chance = 1 / (1 + math.exp(-evidence))
            totals[0, index] += chance
            totals[1, index] += chance * effect
            level = uniforms[sweep, index]
            kind = 0 if level >= chance else _pick(shares, level / chance)
            if kind != kinds[index]:
                if kinds[index]:
                    size = _remove(state, size, slot)
                if kind and size < len(members):
                    size = _add(state, size, index, kind)

        # Two pairs can explain the same misfit. Single updates would rarely trade them.
        for move in range(_TRADES if size else 0):
            which, where, level = uniforms[sweep, n + 3 * move : n + 3 * move + 3]
            size = _remove(state, size, int(which * size))
            best, total = -np.inf, 0.0
            for index in range(n):
                places[index] = -np.inf
                if not kinds[index]:
                    places[index] = _weigh(
                        left_precision[index], left_score[index], log_odds, shares
                    )[0]
                    best = max(best, places[index])
            for index in range(n):
                places[index] = math.exp(places[index] - best)
                total += places[index]
            index = _pick(places, where * total)
            _weigh(left_precision[index], left_score[index], log_odds, shares)
            size = _add(state, size, index, _pick(shares, level))


@jit
def _add(state: tuple[np.ndarray, ...], size: int, index: int, kind: int) -> int:
    precision, members, covariance, mean, left_precision, left_score, kinds = state
    variance = 1 / (left_precision[index] + _TIGHTNESS)
    effect = variance * (left_score[index] + _TIGHTNESS * MEANS[kind])
    pull = np.zeros(size + 1)
    for row in range(size):
        for column in range(size):
            pull[row] -= covariance[row, column] * precision[index, members[column]]
        covariance[row, size] = covariance[size, row] = 0.0
    pull[size], members[size], mean[size], covariance[size, size] = 1.0, index, 0.0, 0.0
    kinds[index] = kind
    _shift(state, pull, variance, effect)
    return size + 1


@jit
def _remove(state: tuple[np.ndarray, ...], size: int, slot: int) -> int:
    _, members, covariance, mean, _, _, kinds = state
    variance, last = covariance[slot, slot], size - 1
    pull = np.empty(size)
    for row in range(size):
        pull[row] = covariance[slot, row] / variance
    _shift(state, pull, -variance, -mean[slot])
    kinds[members[slot]] = 0
    members[slot], mean[slot] = members[last], mean[last]
    for row in range(last):
        covariance[row, slot] = covariance[slot, row] = covariance[last, row]
    covariance[slot, slot] = covariance[last, last]
    return last


@jit
def _shift(state: tuple[np.ndarray, ...], pull: np.ndarray, variance: float, effect: float) -> None:
    """Free one effect, or fix it at zero; ``pull`` is how all the members move with it."""
    precision, members, covariance, mean, left_precision, left_score, _ = state
    reach = np.zeros(len(left_score))
    for row in range(len(pull)):
        mean[row] += pull[row] * effect
        for column in range(len(pull)):
            covariance[row, column] += pull[row] * pull[column] * variance
        weight, source = pull[row], precision[members[row]]
        for index in range(len(reach)):
            reach[index] += weight * source[index]
    for index in range(len(reach)):
        left_precision[index] -= reach[index] ** 2 * variance
        left_score[index] -= reach[index] * effect
