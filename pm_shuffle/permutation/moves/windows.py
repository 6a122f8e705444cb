"""Redraw a narrow band, a window of rows at a time, by its transfer matrix.

Weights are floored so that no sum underflows. The draw is thus a proposal, which a Metropolis
test accepts unless it, or the pairing that it replaces, uses a floored pair.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from pm_shuffle.backend.jit import inline, jit
from pm_shuffle.permutation.core.kernels import accept, below, scale, uniform
from pm_shuffle.permutation.core.likelihood import Likelihood, score_pairs
from pm_shuffle.permutation.core.scores import Scores
from pm_shuffle.permutation.moves.state import State, assign
from pm_shuffle.permutation.sums import transfer

MOST_WIDTH = 4  # beyond this, swaps are cheaper
_ROWS = 64
_FLOOR = -70.0  # any state leads to any other in 2 × width steps, and exp(-560) is still normal


class Steps(NamedTuple):
    """The transfer matrix's entries, sorted by the state that they leave."""

    choice: np.ndarray
    after: np.ndarray
    starts: np.ndarray  # of each state's entries
    number: np.ndarray  # the state of each set of taken columns


class _Window(NamedTuple):
    """Each array has a row for each of the window's rows, and the first five a place a choice."""

    rows: np.ndarray
    columns: np.ndarray
    density: np.ndarray
    logs: np.ndarray  # less the row's largest
    weights: np.ndarray
    sums: np.ndarray  # of the rest of the window, from each state
    picks: np.ndarray
    totals: np.ndarray  # by which `sums` was divided


@cache
def steps_of(width: int) -> Steps:
    table, number = transfer.successors(width), np.zeros(4**width, int)
    number[transfer.taken_sets(width)] = np.arange(len(table))
    before, choice = np.nonzero(table >= 0)
    starts = np.searchsorted(before, np.arange(len(table) + 1))
    parts = choice, table[before, choice], starts, number
    return Steps(*(part.astype(np.uint32) for part in parts))


@inline
def _state_before(state: State, steps: Steps, width: int, row: int) -> int:
    taken = 0
    for bit in range(2 * width):
        column = row - width + bit
        taken |= (column < 0 or (column < len(state.holder) and state.holder[column] < row)) << bit
    return steps.number[taken]


@inline
def _weigh(
    scores: Scores, gamma: np.ndarray, likelihood: Likelihood, first: int, size: int, own: _Window
) -> None:
    choices, last = len(scores.values), len(scores.block) - 1
    for t in range(size):
        for k in range(choices):  # the end states rule out columns beyond the file
            own.rows[t, k] = first + t
            own.columns[t, k] = min(max(first + t + k - scores.width, 0), last)
    score_pairs(likelihood, own.rows, own.columns, own.density.reshape(-1), size * choices)
    for t in range(size):
        own_gamma, largest = gamma[scores.level[first + t]], -1e300
        for k in range(choices):
            own.logs[t, k] = own.density[t, k] + scale(own_gamma, scores.values[k])
            largest = max(largest, own.logs[t, k])
        for k in range(choices):
            own.logs[t, k] -= largest
    for t in range(size):
        for k in range(choices):
            own.weights[t, k] = math.exp(max(own.logs[t, k], _FLOOR) + 1)  # exp(0) is a branch


@inline
def _draw(stream: np.ndarray, steps: Steps, begin: int, end: int, size: int, own: _Window) -> None:
    sums, weights, states = own.sums, own.weights, own.sums.shape[1]
    for k in range(states):
        sums[size, k] = k == end
    for t in range(size - 1, -1, -1):
        total = 0.0
        for k in range(states):
            part = 0.0
            for step in range(steps.starts[k], steps.starts[k + 1]):
                part += weights[t, steps.choice[step]] * sums[t + 1, steps.after[step]]
            sums[t, k] = part
            total += part
        for k in range(states):
            sums[t, k] *= 1 / total
        own.totals[t] = total
    for t in range(size):
        left, pick = uniform(stream) * sums[t, begin] * own.totals[t], steps.starts[begin]
        for step in range(steps.starts[begin], steps.starts[begin + 1]):
            part = weights[t, steps.choice[step]] * sums[t + 1, steps.after[step]]
            pick = step if (left > 0) & (part > 0) else pick
            left -= part
        own.picks[t], begin = steps.choice[pick], steps.after[pick]


@inline
def _redraw(
    state: State,
    scores: Scores,
    gamma: np.ndarray,
    likelihood: Likelihood,
    steps: Steps,
    own: _Window,
) -> None:
    n, width = len(state.pairing), scores.width
    for edge in range(-below(state.stream, _ROWS), n, _ROWS):
        first, end = max(edge, 0), min(edge + _ROWS, n)
        _weigh(scores, gamma, likelihood, first, end - first, own)
        ends = _state_before(state, steps, width, first), _state_before(state, steps, width, end)
        _draw(state.stream, steps, ends[0], ends[1], end - first, own)
        log_ratio = 0.0
        for t in range(end - first):
            held = state.pairing[first + t] - (first + t) + width
            log_ratio += min(own.logs[t, own.picks[t]], _FLOOR) - min(own.logs[t, held], _FLOOR)
        state.tally[1] += 1
        if accept(uniform(state.stream), log_ratio, 1.0):
            state.tally[0] += 1
            for t in range(end - first):
                assign(state, first + t, own.columns[t, own.picks[t]], own.density[t, own.picks[t]])


@jit
def redraw_windows(
    state: State, scores: Scores, gamma: np.ndarray, likelihood: Likelihood, steps: Steps
) -> None:
    shape = _ROWS, len(scores.values)
    own = _Window(
        np.empty(shape, np.int32),
        np.empty(shape, np.int32),
        np.empty(shape),
        np.empty(shape),
        np.empty(shape),
        np.empty((_ROWS + 1, len(steps.starts) - 1)),
        np.empty(_ROWS, np.int32),
        np.empty(_ROWS),
    )
    _redraw(state, scores, gamma, likelihood, steps, own)
