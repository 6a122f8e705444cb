"""A collapsed Gibbs sampler for sparse effects under a normal likelihood.

The likelihood is exp(score · e − e' precision e / 2). Each effect is zero, or normal around one
of a few fixed means, whose odds are learned for each group of effects. The effects are integrated
out, so the state is a kind for each: 0 for none, or the place of its mean in MEANS.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from pm_shuffle.backend.jit import jit

MEANS = np.array([0.0, 0.22, 0.42, 0.63, 0.85, -0.22, -0.42, -0.63, -0.85])
SPREAD = 0.1

_TIGHTNESS = SPREAD**-2
_SWEEPS_A_DRAW = 8
_TRADES = 1


class Groups(NamedTuple):
    """Each effect's group. The share of a group's effects that are not zero is Beta(1, rarity).

    The priors are the Dirichlet weights of the two signs and of the four sizes. ``unseen`` counts
    each group's further effects, which are held at zero.
    """

    group: np.ndarray
    rarity: np.ndarray
    sign_prior: np.ndarray
    size_prior: np.ndarray
    unseen: np.ndarray

    def counts(self, kinds: np.ndarray) -> np.ndarray:
        """Count each kind in each group."""
        shape = len(self.rarity), len(MEANS)
        counts = np.bincount(self.group * shape[1] + kinds, minlength=np.prod(shape)).reshape(shape)
        counts[:, 0] += self.unseen
        return counts

    def draw_odds(self, rng: np.random.Generator, kinds: np.ndarray) -> np.ndarray:
        """Draw, for each group, the odds of each kind against none."""
        share, sign, size = (
            rng.standard_gamma(prior + counts) for prior, counts in self._laws(kinds)
        )
        odds = share[:, 0] / share[:, 1] / sign.sum(axis=1) / size.sum(axis=1)
        kinds = (sign[:, :, None] * size[:, None]).reshape(len(odds), -1)
        return np.column_stack([np.ones(len(odds)), odds[:, None] * kinds]).clip(1e-300)

    def log_prior(self, kinds: np.ndarray) -> float:
        """Return the log probability of the kinds, with the odds integrated out."""

        def log_beta(shapes: np.ndarray) -> np.ndarray:
            return gammaln(shapes).sum(axis=-1) - gammaln(shapes.sum(axis=-1))

        return sum((log_beta(prior + n) - log_beta(prior)).sum() for prior, n in self._laws(kinds))

    def _laws(self, kinds: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """The Dirichlet weights and the counts of presence, of sign and of size."""
        counts = self.counts(kinds)
        present = counts[:, 1:].reshape(len(counts), 2, -1)
        presence = np.column_stack([present.sum(axis=(1, 2)), counts[:, 0]])
        return [
            (np.column_stack([np.ones(len(counts)), self.rarity]), presence),
            (self.sign_prior, present.sum(axis=2)),
            (self.size_prior, present.sum(axis=1)),
        ]


@dataclass(frozen=True)
class Summary:
    """Averages over a run, and its last state.

    Attributes
    ----------
    odds : ndarray, shape (groups, kinds)
    draws : ndarray, shape (draws, effects)
        The effects' means given the kinds, along the run.
    log_mass : float
        The last state's log joint probability, less each kind's log probability given the rest.
        That estimates the log of the mass around it, as Chib's identity would with independence.
    """

    probability: np.ndarray
    effect: np.ndarray
    odds: np.ndarray
    kinds: np.ndarray
    draws: np.ndarray
    log_mass: float


def sample_effects(
    rng: np.random.Generator,
    precision: np.ndarray,
    score: np.ndarray,
    kinds: np.ndarray,
    groups: Groups,
    *,
    n_sweeps: int,
    capacity: int,
) -> Summary:
    """Run the sampler from ``kinds``. At most ``capacity`` effects are non-zero at once."""
    kinds, draws = kinds.copy(), np.zeros((n_sweeps // _SWEEPS_A_DRAW, len(score)))
    totals, mean_odds = np.zeros((2, len(score))), np.zeros((len(groups.rarity), len(MEANS)))
    members, covariance, mean, *_ = state = _condition(precision, score, kinds, capacity)
    for draw in draws:
        odds = groups.draw_odds(rng, kinds)
        uniforms = rng.random((_SWEEPS_A_DRAW, len(score) + 3 * _TRADES))
        _sweep(precision, *state, kinds, np.log(odds)[groups.group], uniforms, totals)
        size = np.count_nonzero(kinds)
        draw[members[:size]] = mean[:size]
        mean_odds += odds / len(draws)
    probability, effect = totals / (len(draws) * _SWEEPS_A_DRAW)

    centre = _TIGHTNESS * MEANS[kinds]
    fit = draws[-1] @ (score + centre) - centre @ MEANS[kinds]
    log_mass = (fit + np.linalg.slogdet(_TIGHTNESS * covariance[:size, :size])[1]) / 2
    log_mass += _surprise((precision, *state, kinds), np.log(mean_odds)[groups.group])
    return Summary(probability, effect, mean_odds, kinds, draws, log_mass + groups.log_prior(kinds))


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


@jit(inline="always")
def _given_the_rest(state: tuple[np.ndarray, ...], index: int) -> tuple[float, float, int]:
    """Return an effect's precision and score, and its place among the members if it has one."""
    _, members, covariance, mean, left_precision, left_score, kinds = state
    if not kinds[index]:
        return left_precision[index], left_score[index], 0
    slot = 0
    while members[slot] != index:
        slot += 1
    precision = 1 / covariance[slot, slot]
    return precision - _TIGHTNESS, mean[slot] * precision - _TIGHTNESS * MEANS[kinds[index]], slot


@jit
def _surprise(state: tuple[np.ndarray, ...], log_odds: np.ndarray) -> float:
    """Return minus the sum of each kind's log probability given the rest."""
    kinds, shares, total = state[6], np.zeros(len(MEANS)), 0.0
    for index in range(len(kinds)):
        precision, score, _ = _given_the_rest(state, index)
        evidence = _weigh(precision, score, log_odds[index], shares)[0]
        if kinds[index]:
            total += np.logaddexp(0.0, -evidence) - math.log(max(shares[kinds[index]], 1e-9))
        else:
            total += np.logaddexp(0.0, evidence)
    return total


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
            own_precision, own_score, slot = _given_the_rest(state, index)
            evidence, effect = _weigh(own_precision, own_score, log_odds[index], shares)
            chance = 1 / (1 + math.exp(-evidence))
            totals[0, index] += chance
            totals[1, index] += chance * effect
            level = uniforms[sweep, index]
            kind = 0 if level >= chance else _pick(shares, level / chance)
            if kind == kinds[index]:
                continue
            if not kind:
                size = _remove(state, size, slot)
            elif kinds[index]:  # only its prior mean changes
                moved, kinds[index] = _TIGHTNESS * (MEANS[kind] - MEANS[kinds[index]]), kind
                _shift(state, covariance[slot, :size].copy(), 0.0, moved)
            elif size < len(members):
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
                        left_precision[index], left_score[index], log_odds[index], shares
                    )[0]
                    best = max(best, places[index])
            for index in range(n):
                places[index] = math.exp(places[index] - best)
                total += places[index]
            index = _pick(places, where * total)
            _weigh(left_precision[index], left_score[index], log_odds[index], shares)
            size = _add(state, size, index, _pick(shares, level))


@jit
def _add(state: tuple[np.ndarray, ...], size: int, index: int, kind: int) -> int:
    precision, members, covariance, mean, left_precision, left_score, kinds = state
    variance = 1 / (left_precision[index] + _TIGHTNESS)
    effect = variance * (left_score[index] + _TIGHTNESS * MEANS[kind])
    pull = np.zeros(size + 1)
    for row in range(size):
        weight, source = precision[index, members[row]], covariance[row]
        for column in range(size):
            pull[column] -= weight * source[column]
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
        weight, source, target = pull[row], precision[members[row]], covariance[row]
        for column in range(len(pull) if variance else 0):
            target[column] += weight * pull[column] * variance
        for index in range(len(reach)):
            reach[index] += weight * source[index]
    for index in range(len(reach)):
        left_precision[index] -= reach[index] ** 2 * variance
        left_score[index] -= reach[index] * effect
