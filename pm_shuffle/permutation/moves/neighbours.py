"""Swap the holders of two columns with similar features, which any likelihood tolerates."""

from typing import Any, NamedTuple

import numpy as np

from pm_shuffle.backend.elementary import exp
from pm_shuffle.backend.jit import inline, kernel, lanewise, spliced
from pm_shuffle.permutation.core.kernels import below, fill_uniforms, uniform
from pm_shuffle.permutation.core.likelihood import Likelihood, score_pairs
from pm_shuffle.permutation.core.scores import log_weight
from pm_shuffle.permutation.moves.state import State, assign

BATCH = 128  # proposals, which are scored and tested together in the processor's vector lanes
_MOST_FEATURES = 10
_EAGER = 0.95  # if every swap were accepted, a flat target could make the passes periodic


class Law(NamedTuple):
    """The log weights of pairs, up to terms that no swap changes.

    A part that is None is compiled away.
    """

    likelihood: Likelihood
    prior: Any  # the scores and gamma
    at_home: Any  # an array, which replaces the weight of each row with its own column


class Line(NamedTuple):
    """The columns that take part, side by side in memory, with their part of the state."""

    columns: np.ndarray
    holders: np.ndarray
    weights: np.ndarray
    batch: np.ndarray  # rows of floats for the proposals in hand


def similarity_key(features: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A key whose order follows a randomly shifted Z curve through the features' ranks."""
    features = np.nan_to_num(features)
    sample = features[rng.integers(len(features), size=512)]
    varying = np.any(sample != sample[0], axis=0)
    sample, features = sample[:, varying].T, features[:, varying]
    if not len(sample):
        return rng.random(len(features))
    # A mean and its logarithm, say, are one feature.
    ranks = np.argsort(np.argsort(sample, kind="stable"))
    repeats = np.tril(abs(np.atleast_2d(np.corrcoef(ranks))) > 0.98, -1).any(axis=1)
    distinct = rng.permutation(np.flatnonzero(~repeats))[:_MOST_FEATURES]
    if len(distinct) == 1:
        return features[:, distinct[0]]
    bits = min(8, 40 // len(distinct))
    spread = np.zeros(2**bits, np.int64)
    for bit in range(bits):
        spread |= (np.arange(2**bits) >> bit & 1) << bit * len(distinct)
    key = np.zeros(len(features), np.int64)
    for place, feature in enumerate(distinct):
        rank = np.searchsorted(np.sort(sample[feature]), features[:, feature])
        cell = (rank / 513 * 0.75 + rng.uniform(0, 0.25)) * 2**bits
        key |= spread[cell.astype(np.int64)] << place
    return key


def new_line(size: int) -> Line:
    columns, holders = np.empty(size, np.uint32), np.empty(size, np.uint32)
    return Line(columns, holders, np.empty(size), np.empty((3, BATCH)))


@inline
def fold(place: int, size: int) -> np.uint64:
    """A line has the even places of a run first, and then the odd ones."""
    return np.uint64((place >> 1) + (place & 1) * ((size + 1) >> 1))


@inline
def _add_prior(
    prior: Any, rows: np.ndarray, columns: np.ndarray, found: np.ndarray, count: int
) -> None:
    if prior is not None:
        for t in range(count):
            found[t] += log_weight(*prior, rows[t], columns[t])


@inline
def _send_home(
    at_home: Any, rows: np.ndarray, columns: np.ndarray, found: np.ndarray, count: int
) -> None:
    if at_home is not None:
        is_home = False
        for t in range(count):
            is_home |= rows[t] == columns[t]
        for t in range(count if is_home else 0):
            if rows[t] == columns[t]:
                found[t] = at_home[rows[t]]


@inline
def weigh(law: Law, rows: np.ndarray, columns: np.ndarray, found: np.ndarray, count: int) -> None:
    score_pairs(law.likelihood, rows, columns, found, count)
    _add_prior(law.prior, rows, columns, found, count)
    _send_home(law.at_home, rows, columns, found, count)


@lanewise
def chance(log_ratio: float) -> float:
    """The least of 1 and exp(log_ratio). NaN gives 0."""
    return exp(0.0 if log_ratio > 0 else log_ratio)


@inline
def _trade(uniforms: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
    for t in range(len(first)):
        one, other, taken = first[t], second[t], uniforms[t] < 0
        first[t], second[t] = other if taken else one, one if taken else other


@spliced
def _swap_batch(stream: np.ndarray, law: Law, line: Line, a: int, b: int, count: int) -> int:
    """Couple the places from `a` on with those from `b` on, and count the swaps accepted."""
    uniforms, new_a, new_b = line.batch[0], line.batch[1], line.batch[2]
    rows_a, rows_b = line.holders[a : a + count], line.holders[b : b + count]
    old_a, old_b = line.weights[a:], line.weights[b:]
    weigh(law, rows_b, line.columns[a:], new_a, count)
    weigh(law, rows_a, line.columns[b:], new_b, count)
    fill_uniforms(stream, uniforms, count)
    for t in range(count):
        uniforms[t] -= _EAGER * chance(new_a[t] + new_b[t] - old_a[t] - old_b[t])
    accepted = 0
    for t in range(count):
        taken, one, other = uniforms[t] < 0, new_a[t], new_b[t]
        kept, other_kept = old_a[t], old_b[t]
        old_a[t], old_b[t] = one if taken else kept, other if taken else other_kept
        accepted += taken
    _trade(uniforms, rows_a, rows_b)
    return accepted


@spliced
def swap_passes(
    stream: np.ndarray, law: Law, line: Line, size: int, reach: float, passes: int
) -> tuple[int, int]:
    """Each pass couples the even places with odd ones, all at one offset of up to `reach`.

    Return the swaps accepted, and made.
    """
    odd, accepted = size // 2, 0
    even = size - odd
    passes = min(passes, max(size - 1, 0))
    for _ in range(passes):
        # Some passes jump further, so that every even place can meet every odd one.
        span = size ** uniform(stream) + reach if uniform(stream) < 0.1 else reach
        shift = below(stream, min(int(span / 2), odd // 2) + 1)
        shift = odd - shift if uniform(stream) < 0.5 else shift
        for a, b, count in ((0, even + shift, odd - shift), (even - shift, even, shift)):
            for done in range(0, count, BATCH):
                some = min(BATCH, count - done)
                accepted += _swap_batch(stream, law, line, a + done, b + done, some)
    return accepted, passes * odd


@kernel
def neighbour_swaps(
    state: State,
    law: Law,
    line: Line,
    order: np.ndarray,
    starts: np.ndarray,
    reach: float,
    passes: int,
) -> tuple[int, int]:
    """Swaps within each run of columns in `order`. Return how many were accepted, and made."""
    accepted = made = 0
    for run in range(len(starts) - 1):
        size = starts[run + 1] - starts[run]
        turned = False
        for t in range(size):
            if t % 2 == 0:  # so that any two columns can meet, as a prior may allow no other swap
                turned = (uniform(state.stream) < 0.5) & (t + 1 < size)
            column, place = np.uint32(order[starts[run] + t]), fold(t ^ turned, size)
            line.columns[place], line.holders[place] = column, state.holder[column]
        weigh(law, line.holders, line.columns, line.weights, size)
        tally = swap_passes(state.stream, law, line, size, reach, passes)
        accepted, made = accepted + tally[0], made + tally[1]
        score_pairs(law.likelihood, line.holders, line.columns, line.weights, size)
        for t in range(size):
            assign(state, line.holders[t], line.columns[t], line.weights[t])
    return accepted, made
