"""A collapsed Gibbs sampler for sparse effects under a normal likelihood.

The likelihood is exp(score · e − e' precision e / 2). Each effect is zero, or normal around
+mean or −mean. The effects are integrated out, so the state is a sign for each: −1, 0 or 1.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import njit

# The slab's mean and spread are drawn on this grid.
_MEANS, _SPREADS = (
    axis.ravel() for axis in np.meshgrid(np.linspace(0.1, 0.85, 61), np.geomspace(0.04, 0.4, 25))
)
_SLAB_PRIOR = -(((_MEANS - 0.35) / 0.25) ** 2 + (np.log(_SPREADS / 0.12) / 0.5) ** 2) / 2
_SWEEPS_A_DRAW = 4
_TRADES = 3


class Slab(NamedTuple):
    """The law of an effect. The odds are those of a sign against no effect."""

    mean: float
    spread: float
    positive_odds: float
    negative_odds: float


@dataclass(frozen=True)
class Summary:
    """Averages over a run, and its last state."""

    probability: np.ndarray
    effect: np.ndarray
    signs: np.ndarray
    slab: Slab


def sample_effects(
    rng: np.random.Generator,
    precision: np.ndarray,
    score: np.ndarray,
    signs: np.ndarray,
    slab: Slab,
    *,
    n_sweeps: int,
    prior_zeros: float,
    capacity: int,
) -> Summary:
    """Run the sampler, and learn the slab along the way.

    The share of non-zero effects has a Beta prior with a weight of 1 for them, and
    ``prior_zeros`` against, to which the zeros in ``signs`` are added. At most ``capacity``
    effects are non-zero at once.
    """
    signs, n_draws = signs.copy(), n_sweeps // _SWEEPS_A_DRAW
    totals = np.zeros((2, len(score)))
    for _ in range(n_draws):
        state = _condition(precision, score, signs, slab, capacity)
        uniforms = rng.random((_SWEEPS_A_DRAW, len(score) + 3 * _TRADES))
        size = _sweep(precision, *state, signs, slab, uniforms, totals)
        members, covariance, mean = state[0][:size], state[1][:size, :size], state[2][:size]
        effects = mean + np.linalg.cholesky(covariance) @ rng.standard_normal(size)
        slab = _draw_slab(rng, effects, signs[members], prior_zeros + len(score) - size)
    probability, effect = totals / (n_draws * _SWEEPS_A_DRAW)
    return Summary(probability, effect, signs, slab)


def _draw_slab(
    rng: np.random.Generator, effects: np.ndarray, signs: np.ndarray, n_zeros: float
) -> Slab:
    sizes = effects * signs
    squares = (sizes**2).sum() - 2 * _MEANS * sizes.sum() + len(sizes) * _MEANS**2
    log_mass = _SLAB_PRIOR - len(sizes) * np.log(_SPREADS) - squares / (2 * _SPREADS**2)
    running = np.exp(log_mass - log_mass.max()).cumsum()
    node = np.searchsorted(running, rng.random() * running[-1])
    odds = rng.gamma(1 + len(sizes)) / rng.gamma(n_zeros)
    # A shared cause mostly moves two items the way that their factors do.
    positive = min(rng.beta(1 + (signs > 0).sum(), 0.5 + (signs < 0).sum()), 1 - 1e-9)
    return Slab(_MEANS[node], _SPREADS[node], odds * positive, odds * (1 - positive))


def _condition(
    precision: np.ndarray, score: np.ndarray, signs: np.ndarray, slab: Slab, capacity: int
) -> tuple[np.ndarray, ...]:
    """Return the non-zero effects' places and posterior, and the likelihood left to the rest."""
    active = np.flatnonzero(signs)
    size, rows = len(active), precision[active]
    members, mean = np.zeros(capacity, dtype=np.int64), np.zeros(capacity)
    covariance = np.zeros((capacity, capacity))
    inverse = np.linalg.inv(rows[:, active] + np.eye(size) / slab.spread**2)
    members[:size], covariance[:size, :size] = active, inverse
    mean[:size] = inverse @ (score[active] + signs[active] * slab.mean / slab.spread**2)
    left_precision = precision.diagonal() - ((inverse @ rows) * rows).sum(axis=0)
    return members, covariance, mean, left_precision, score - mean[:size] @ rows


@njit(cache=True, error_model="numpy")
def weigh_effect(precision: float, score: float, slab: Slab) -> tuple[float, float, float]:
    """Return the log odds of an effect, the chance that its sign is +, and its mean if present."""
    variance = slab.spread**2
    shrink = 1 / (1 + max(precision, 0.0) * variance)
    even = 0.5 * (math.log(shrink) + shrink * (score**2 * variance - precision * slab.mean**2))
    odd = shrink * score * slab.mean
    fade = math.exp(-2 * abs(odd))
    up = slab.positive_odds * (1.0 if odd > 0 else fade)
    down = slab.negative_odds * (fade if odd > 0 else 1.0)
    positive = up / (up + down)
    mean = shrink * (score * variance + (2 * positive - 1) * slab.mean)
    return even + abs(odd) + math.log(up + down), positive, mean


@njit(cache=True, error_model="numpy")
def _sweep(
    precision: np.ndarray,
    members: np.ndarray,
    covariance: np.ndarray,
    mean: np.ndarray,
    left_precision: np.ndarray,
    left_score: np.ndarray,
    signs: np.ndarray,
    slab: Slab,
    uniforms: np.ndarray,
    totals: np.ndarray,
) -> int:
    """Update every sign in turn, then move a few effects elsewhere. Return how many there are."""
    state = precision, members, covariance, mean, left_precision, left_score, signs
    n, size, tightness = len(signs), np.count_nonzero(signs), slab.spread**-2
    running = np.empty(n)
    for sweep in range(len(uniforms)):
        for index in range(n):
            own_precision, own_score, slot = left_precision[index], left_score[index], 0
            if signs[index] != 0:
                while members[slot] != index:
                    slot += 1
                own_precision = 1 / covariance[slot, slot] - tightness
                own_score = mean[slot] / covariance[slot, slot]
                own_score -= signs[index] * slab.mean * tightness
            log_odds, positive, effect = weigh_effect(own_precision, own_score, slab)
            chance = 1 / (1 + math.exp(-log_odds))
            totals[0, index] += chance
            totals[1, index] += chance * effect
            level = uniforms[sweep, index]
            sign = 0 if level >= chance else 1 if level < chance * positive else -1
            if sign != signs[index]:
                if signs[index] != 0:
                    size = _remove(state, size, slot)
                if sign != 0 and size < len(members):
                    size = _add(state, size, index, sign, slab)

        # Two pairs can explain the same misfit. Single updates would rarely trade them.
        for move in range(_TRADES if size else 0):
            pick, level, side = uniforms[sweep, n + 3 * move : n + 3 * move + 3]
            size = _remove(state, size, int(pick * size))
            best = -np.inf
            for index in range(n):
                running[index] = -np.inf
                if signs[index] == 0:
                    running[index] = weigh_effect(left_precision[index], left_score[index], slab)[0]
                    best = max(best, running[index])
            total = 0.0
            for index in range(n):
                total += math.exp(running[index] - best)
                running[index] = total
            index = 0
            while running[index] <= level * total:
                index += 1
            positive = weigh_effect(left_precision[index], left_score[index], slab)[1]
            size = _add(state, size, index, 1 if side < positive else -1, slab)
    return size


@njit(cache=True, error_model="numpy")
def _add(state: tuple[np.ndarray, ...], size: int, index: int, sign: int, slab: Slab) -> int:
    precision, members, covariance, mean, left_precision, left_score, signs = state
    variance = 1 / (left_precision[index] + slab.spread**-2)
    effect = variance * (left_score[index] + sign * slab.mean * slab.spread**-2)
    pull = np.zeros(size + 1)
    for row in range(size):
        for column in range(size):
            pull[row] -= covariance[row, column] * precision[index, members[column]]
        covariance[row, size] = covariance[size, row] = 0.0
    pull[size], members[size], mean[size], covariance[size, size] = 1.0, index, 0.0, 0.0
    signs[index] = sign
    _shift(state, pull, variance, effect)
    return size + 1


@njit(cache=True, error_model="numpy")
def _remove(state: tuple[np.ndarray, ...], size: int, slot: int) -> int:
    _, members, covariance, mean, _, _, signs = state
    variance, last = covariance[slot, slot], size - 1
    pull = np.empty(size)
    for row in range(size):
        pull[row] = covariance[slot, row] / variance
    _shift(state, pull, -variance, -mean[slot])
    signs[members[slot]] = 0
    members[slot], mean[slot] = members[last], mean[last]
    for row in range(last):
        covariance[row, slot] = covariance[slot, row] = covariance[last, row]
    covariance[slot, slot] = covariance[last, last]
    return last


@njit(cache=True, error_model="numpy")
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
