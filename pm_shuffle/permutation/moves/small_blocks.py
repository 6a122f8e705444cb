"""Draw the pairing inside each small block exactly."""

import math

import numpy as np

from pm_shuffle.backend.jit import inline, jit
from pm_shuffle.permutation.core.kernels import uniform
from pm_shuffle.permutation.core.likelihood import Likelihood, score_pairs
from pm_shuffle.permutation.core.scores import Scores, log_weight
from pm_shuffle.permutation.moves.state import State, assign
from pm_shuffle.permutation.sums.subsets import draw_from_sums, fill_sums

MOST_ROWS = 5  # beyond this, swaps are cheaper
_LAST_ROW = np.array([subset.bit_count() - 1 for subset in range(1 << MOST_ROWS)])


@inline
def _draw_quickly(
    stream: np.ndarray,
    logs: np.ndarray,
    size: int,
    weights: np.ndarray,
    sums: np.ndarray,
    drawn: np.ndarray,
) -> bool:
    """`draw_from_sums` without logarithms. False if the weights are too extreme for that."""
    for row in range(size):
        largest = -np.inf
        for k in range(size):
            largest = max(largest, logs[row, k])
        for k in range(size):
            weights[row, k] = math.exp(logs[row, k] - largest + 1)  # exp(0) is a branch
    full = (1 << size) - 1
    for subset in range(full + 1):
        sums[subset] = subset == 0
    for subset in range(1, full + 1):
        row, total = _LAST_ROW[subset], 0.0
        for k in range(size):
            total += (subset >> k & 1) * weights[row, k] * sums[subset & ~(1 << k)]
        sums[subset] = total
    if not sums[full] > 1e-250:
        return False
    for row in range(size - 1, -1, -1):
        left, pick = uniform(stream) * sums[full], 0
        for k in range(size):
            part = (full >> k & 1) * weights[row, k] * sums[full & ~(1 << k)]
            pick += ((left > 0) & (part > 0)) * (k - pick)
            left -= part
        drawn[row], full = pick, full ^ 1 << pick
    return True


@inline
def _redraw(
    state: State,
    scores: Scores,
    gamma: np.ndarray,
    likelihood: Likelihood,
    blocks: np.ndarray,
    scratch: tuple[np.ndarray, ...],
) -> None:
    weights, plain, densities, sums, terms, columns, same, drawn = scratch
    for block in blocks:
        rows = scores.members[scores.starts[block] : scores.starts[block + 1]]
        size = len(rows)
        for k in range(size):
            columns[k] = state.pairing[rows[k]]
        for r in range(size):
            for k in range(size):
                same[k] = rows[r]
            score_pairs(likelihood, same, columns, densities[r], size)
            for k in range(size):
                weights[r, k] = densities[r, k] + log_weight(scores, gamma, rows[r], columns[k])
        if not _draw_quickly(state.stream, weights, size, plain, sums, drawn):
            fill_sums(weights, size, sums, terms)
            if not np.isfinite(sums[(1 << size) - 1]):
                continue
            draw_from_sums(state.stream, weights, size, sums, terms, drawn)
        for r in range(size):
            assign(state, rows[r], columns[drawn[r]], densities[r, drawn[r]])
        state.tally[0] += 1
        state.tally[1] += 1


@jit
def redraw_blocks(
    state: State, scores: Scores, gamma: np.ndarray, likelihood: Likelihood, blocks: np.ndarray
) -> None:
    scratch = (
        np.empty((MOST_ROWS, MOST_ROWS)),
        np.empty((MOST_ROWS, MOST_ROWS)),
        np.empty((MOST_ROWS, MOST_ROWS)),
        np.empty(1 << MOST_ROWS),
        np.empty(MOST_ROWS),
        np.empty(MOST_ROWS, np.int32),
        np.empty(MOST_ROWS, np.int32),
        np.empty(MOST_ROWS, np.int32),
    )
    _redraw(state, scores, gamma, likelihood, blocks, scratch)
