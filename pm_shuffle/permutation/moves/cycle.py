"""Leave or enter a cycle: the move that changes which rows are displaced, for Hamming priors.

A displaced row proposes to take its own column back from the row that holds it. A fixed row
proposes the reverse. It has k + 1 choices: to trade with one of its block's k displaced rows, or
with some other fixed row.

Most proposals fail. Where k is large, the choices are padded to a constant number with some that
do nothing. A batch of proposals is then known in advance, and its sure failures can be skipped.
"""

import math

import numpy as np

from pm_shuffle.backend.jit import inline, kernel
from pm_shuffle.permutation.core.kernels import below, exp_floor, fill_uniforms
from pm_shuffle.permutation.core.likelihood import Likelihood
from pm_shuffle.permutation.core.scores import Scores
from pm_shuffle.permutation.moves.batch import BATCH, Batch, add_swap, score_swaps
from pm_shuffle.permutation.moves.exchange import exchange
from pm_shuffle.permutation.moves.state import State

_FEW = 30  # displaced rows: with fewer, each accepted move would spoil much of its batch


def padded_choices(before: np.ndarray, displaced: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """For each block, a number that its displaced rows will seldom reach, or else 0."""
    wanted = 1.02 * displaced + 2 * np.sqrt(displaced)
    padded = np.minimum(np.maximum(wanted, 0.9 * before + 0.1 * wanted), sizes)
    return np.where(displaced > _FEW, padded, 0).astype(np.int64)


@inline
def _fill_pool(state: State, rows: np.ndarray, pool: np.ndarray, position: np.ndarray) -> int:
    """Put the displaced rows first, and count them."""
    displaced = 0
    for t in range(len(rows)):
        row = np.uint32(rows[t])
        moved = state.pairing[row] != row
        place = np.uint32(displaced + (not moved) * (len(rows) - 1 - t))
        pool[place], position[row] = row, place
        displaced += moved
    return displaced


@inline
def _place(pool: np.ndarray, position: np.ndarray, row: int, place: int) -> None:
    other = pool[place]
    pool[position[row]], position[other] = other, position[row]
    pool[place], position[row] = row, place


@inline
def _screen(
    state: State,
    scores: Scores,
    gamma: np.ndarray,
    likelihood: Likelihood,
    rows: np.ndarray,
    pool: np.ndarray,
    choices: int,
    batch: Batch,
) -> None:
    """Note each row's pick and the row there. Leave above 1 the density of a sure failure."""
    for t in range(len(rows)):
        pick = np.uint32(np.int64(batch.uniforms[2 * t] * choices))
        batch.notes[2 * t], batch.notes[2 * t + 1] = pick, pool[pick]
    for t in range(len(rows)):
        row = np.uint32(rows[t])
        holder = state.holder[row]
        other = np.uint32(holder + (-np.int64(holder == row) & (batch.notes[2 * t + 1] - holder)))
        add_swap(batch, t, row, state.pairing[row], other, state.pairing[other])
    score_swaps(batch, likelihood, len(rows))
    log_choices = math.log(choices)
    for t in range(len(rows)):
        row, other = batch.rows[2 * t], batch.rows[2 * t + 1]
        column, other_column = batch.columns[2 * t + 1], batch.columns[2 * t]
        log_ratio = batch.density[2 * t] + batch.density[2 * t + 1]
        log_ratio -= state.density[row] + state.density[other]
        log_ratio += (2 * (column == row) - 1) * (log_choices - gamma[scores.level[row]])
        excess = batch.uniforms[2 * t + 1] * exp_floor(-log_ratio)
        paired = (batch.notes[2 * t] == choices - 1) | (column == other)
        batch.density[2 * t] = 0.0 if paired else 2.0 if other_column == other else excess


@inline
def _still_fails(state: State, pool: np.ndarray, batch: Batch, t: int) -> bool:
    return (
        (batch.density[2 * t] > 1)
        & (pool[batch.notes[2 * t]] == batch.notes[2 * t + 1])
        & (state.pairing[batch.rows[2 * t]] == batch.columns[2 * t + 1])
        & (state.pairing[batch.rows[2 * t + 1]] == batch.columns[2 * t])
    )


@kernel
def cycle_moves(
    state: State,
    scores: Scores,
    gamma: np.ndarray,
    likelihood: Likelihood,
    blocks: np.ndarray,
    padded: np.ndarray,
    counts: np.ndarray,
    scratch: np.ndarray,
    batch: Batch,
) -> None:
    """Visit each row of `blocks` once, and count each block's displaced rows in `counts`."""
    pool, position = scratch[0], scratch[1]
    for block in blocks:
        members = scores.members[scores.starts[block] : scores.starts[block + 1]]
        size, least = len(members), padded[block]
        displaced = _fill_pool(state, members, pool, position)
        for start in range(0, size, BATCH):
            rows, skipped = members[start : start + BATCH], 0
            fill_uniforms(state.stream, batch.uniforms, 2 * len(rows))
            if least:
                _screen(state, scores, gamma, likelihood, rows, pool, least, batch)
            for t in range(len(rows)):
                if displaced < least and _still_fails(state, pool, batch, t):
                    skipped += 1
                    continue
                row = rows[t]
                cost, entering = gamma[scores.level[row]], state.pairing[row] == row
                if entering:
                    factor = float(max(displaced + 1, least))
                    pick = int(batch.uniforms[2 * t] * factor)
                    paired = pick == factor - 1
                    if displaced == size - 1 if paired else pick >= displaced:
                        continue
                    if paired:
                        pick = displaced + below(state.stream, size - displaced - 1)
                        pick += pick >= position[row]
                        factor *= size - displaced - 1
                    other = pool[pick]
                else:
                    other = state.holder[row]
                    paired = state.pairing[row] == other
                    factor = 1 / max(displaced - paired, least)
                    factor /= size - displaced + 1 if paired else 1
                if paired:
                    cost += gamma[scores.level[other]]
                u = batch.uniforms[2 * t + 1]
                if exchange(state, likelihood, row, other, -cost if entering else cost, factor, u):
                    for k in range(1 + paired):
                        place = displaced if entering else displaced - 1
                        _place(pool, position, other if k else row, place)
                        displaced += 1 if entering else -1
            state.tally[1] += skipped
        counts[block] = displaced
