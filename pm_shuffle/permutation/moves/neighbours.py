"""Swap the holders of two columns with similar features, which any likelihood tolerates."""

import math
from typing import NamedTuple

import numpy as np

from pm_shuffle.backend.jit import inline, kernel
from pm_shuffle.permutation.core.kernels import below, fill_uniforms, uniform
from pm_shuffle.permutation.core.likelihood import Likelihood
from pm_shuffle.permutation.core.scores import Scores, log_weight
from pm_shuffle.permutation.moves.batch import BATCH, Batch, add_swap, score_swaps
from pm_shuffle.permutation.moves.state import State, assign

ANY, UNIFORM, DISPLACED = range(3)
_MOST_FEATURES = 10
_EAGER = 0.95  # if every swap were accepted, a flat target could make the passes periodic


class Line(NamedTuple):
    """The columns that take part, side by side in memory, with their part of the state."""

    columns: np.ndarray
    holders: np.ndarray
    density: np.ndarray
    starts: np.ndarray  # of the runs
    couples: np.ndarray  # places in the line, two by two


def new_line(n: int) -> Line:
    kinds = np.uint32, np.uint32, np.float64, np.int32, np.uint32
    return Line(*(np.empty(n + 1, kind) for kind in kinds))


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


@inline
def _line_up(state: State, order: np.ndarray, starts: np.ndarray, among: int, line: Line) -> int:
    size = 0
    for run in range(len(starts) - 1):
        line.starts[run] = size
        for column in order[starts[run] : starts[run + 1]]:
            holder = state.holder[np.uint32(column)]
            line.columns[size], line.holders[size] = column, holder
            size += (among != DISPLACED) | (holder != column)
    line.starts[len(starts) - 1] = size
    for t in range(size):
        line.density[t] = state.density[line.holders[t]]
    return size


@inline
def _couple(stream: np.ndarray, line: Line, runs: int, reach: float) -> int:
    """Give each place one partner in its run, and count the couples."""
    count = 0
    for run in range(runs):
        start, size = line.starts[run], line.starts[run + 1] - line.starts[run]
        if size < 2:
            continue
        # Some passes jump further, so that every pair of columns can meet.
        span = size ** uniform(stream) + reach if uniform(stream) < 0.1 else reach
        step, done = 1 + below(stream, min(int(span), size // 2)), 0
        turn = below(stream, size)
        while size - done > 1:
            step = min(step, (size - done) // 2)
            for t in range(done + turn, done + turn + step):
                line.couples[2 * count] = start + t - size * (t >= size)
                line.couples[2 * count + 1] = start + t + step - size * (t + step >= size)
                count += 1
            done += 2 * step
    return count


@inline
def _settle(
    state: State,
    scores: Scores,
    gamma: np.ndarray,
    among: int,
    line: Line,
    couples: np.ndarray,
    batch: Batch,
) -> None:
    """Accept or reject a batch. No place is in two couples, so their order does not matter."""
    accepted = 0
    for t in range(len(couples) // 2):
        first, second = couples[2 * t], couples[2 * t + 1]
        row, other = batch.rows[2 * t], batch.rows[2 * t + 1]
        log_ratio = batch.density[2 * t] + batch.density[2 * t + 1]
        log_ratio -= line.density[first] + line.density[second]
        for k in range(2 * (among == ANY)):
            mover = batch.rows[2 * t + k]
            log_ratio += log_weight(scores, gamma, mover, batch.columns[2 * t + k])
            log_ratio -= log_weight(scores, gamma, mover, batch.columns[2 * t + 1 - k])
        returns = (row == batch.columns[2 * t]) | (other == batch.columns[2 * t + 1])
        u = batch.uniforms[t] * (1 / _EAGER)
        batch.notes[accepted] = t
        allowed = (u < 1) & (not (returns & (among == DISPLACED)))
        accepted += allowed & (u < math.exp(log_ratio if log_ratio > -40 else -40.0))
    for t in batch.notes[:accepted]:
        for k in range(2):
            place = couples[2 * t + 1 - k]
            line.holders[place] = batch.rows[2 * t + k]
            line.density[place] = batch.density[2 * t + k]
    state.tally[0] += accepted
    state.tally[1] += len(couples) // 2


@kernel
def neighbour_swaps(
    state: State,
    scores: Scores,
    gamma: np.ndarray,
    likelihood: Likelihood,
    order: np.ndarray,
    starts: np.ndarray,
    among: int,
    reach: float,
    passes: int,
    line: Line,
    batch: Batch,
) -> None:
    """In each pass, couple each column with one up to `reach` places away in its run of `order`.

    Among UNIFORM columns the prior cancels. It also does among the DISPLACED columns of a
    Hamming prior, if no row returns to its place.
    """
    size = _line_up(state, order, starts, among, line)
    for _ in range(passes):
        total = _couple(state.stream, line, len(starts) - 1, reach)
        for start in range(0, total, BATCH):
            count = min(BATCH, total - start)
            couples = line.couples[2 * start : 2 * (start + count)]
            for t in range(count):
                first, second = couples[2 * t], couples[2 * t + 1]
                row, other = line.holders[first], line.holders[second]
                add_swap(batch, t, row, line.columns[first], other, line.columns[second])
            score_swaps(batch, likelihood, count)
            fill_uniforms(state.stream, batch.uniforms, count)
            _settle(state, scores, gamma, among, line, couples, batch)
    for t in range(size):
        assign(state, line.holders[t], line.columns[t], line.density[t])
