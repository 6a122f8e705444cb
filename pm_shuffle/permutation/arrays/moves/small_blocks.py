"""Draw the pairing inside each small block exactly."""

import numpy as np

from pm_shuffle.permutation.arrays.kernels import compiled, inline
from pm_shuffle.permutation.arrays.likelihood import Likelihood, log_density
from pm_shuffle.permutation.arrays.moves.state import State, assign
from pm_shuffle.permutation.arrays.scores import Scores, log_weight
from pm_shuffle.permutation.arrays.subsets import draw_from_sums, fill_sums

MOST_ROWS = 5  # beyond this, swaps are cheaper


@inline
def _redraw(
    state: State,
    scores: Scores,
    gamma: np.ndarray,
    likelihood: Likelihood,
    blocks: np.ndarray,
    scratch: tuple[np.ndarray, ...],
) -> None:
    weights, densities, sums, terms, columns, drawn = scratch
    for block in blocks:
        rows = scores.members[scores.starts[block] : scores.starts[block + 1]]
        size = len(rows)
        for k in range(size):
            columns[k] = state.pairing[rows[k]]
        for r in range(size):
            for k in range(size):
                densities[r, k] = log_density(likelihood, rows[r], columns[k])
                weights[r, k] = densities[r, k] + log_weight(scores, gamma, rows[r], columns[k])
        fill_sums(weights, size, sums, terms)
        if not np.isfinite(sums[(1 << size) - 1]):
            continue
        draw_from_sums(state.stream, weights, size, sums, terms, drawn)
        for r in range(size):
            assign(state, rows[r], columns[drawn[r]], densities[r, drawn[r]])
        state.tally[0] += 1
        state.tally[1] += 1


@compiled
def redraw_blocks(
    state: State, scores: Scores, gamma: np.ndarray, likelihood: Likelihood, blocks: np.ndarray
) -> None:
    scratch = (
        np.empty((MOST_ROWS, MOST_ROWS)),
        np.empty((MOST_ROWS, MOST_ROWS)),
        np.empty(1 << MOST_ROWS),
        np.empty(MOST_ROWS),
        np.empty(MOST_ROWS, np.int32),
        np.empty(MOST_ROWS, np.int32),
    )
    _redraw(state, scores, gamma, likelihood, blocks, scratch)
