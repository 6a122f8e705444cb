"""Leave or enter a cycle: the move that changes which rows are displaced, for Hamming priors.

A displaced row proposes to take its own column back from the row that holds it. A fixed row
proposes the reverse: to trade with one of its block's k displaced rows or, with probability
1/(k + 1), with another fixed row.
"""

import numpy as np

from pm_shuffle.permutation.arrays.kernels import below, inline, kernel, keyed_uniform, reserve
from pm_shuffle.permutation.arrays.likelihood import Likelihood
from pm_shuffle.permutation.arrays.moves.exchange import exchange
from pm_shuffle.permutation.arrays.moves.prefetch import AHEAD, LEAST_ROWS, prefetch_pair
from pm_shuffle.permutation.arrays.moves.state import State
from pm_shuffle.permutation.arrays.scores import Scores


@inline
def _place(pool: np.ndarray, position: np.ndarray, row: int, place: int) -> None:
    other = pool[place]
    pool[position[row]], position[other] = other, position[row]
    pool[place], position[row] = row, place


@inline
def _choices(displaced: int, grain: int) -> int:
    """k + 1, rounded up so that a pick is known some moves ahead. The spare choices do nothing."""
    return (displaced | (grain - 1)) + 1


@kernel
def cycle_moves(
    state: State,
    scores: Scores,
    gamma: np.ndarray,
    likelihood: Likelihood,
    blocks: np.ndarray,
    scratch: np.ndarray,
    grain: int,
) -> None:
    """Visit each row of `blocks` once. `scratch` is 2 × n integers, and `grain` a power of 2."""
    pool, position = scratch[0], scratch[1]
    for block in blocks:
        rows = scores.members[scores.starts[block] : scores.starts[block + 1]]
        size = len(rows)
        displaced = 0  # they come first in the pool
        for t in range(size):
            row = rows[t]
            moved = state.pairing[row] != row
            place = displaced if moved else size - 1 - (t - displaced)
            pool[place], position[row] = row, place
            displaced += moved
        key = reserve(state.stream, size)
        for visit, row in enumerate(rows):
            if size >= LEAST_ROWS and visit % AHEAD == 0:
                for t in range(visit, min(visit + AHEAD, size)):
                    pick = min(int(keyed_uniform(key, t) * _choices(displaced, grain)), size - 1)
                    drawn, holder = pool[pick], state.holder[rows[t]]
                    other = drawn if holder == rows[t] else holder
                    column = state.pairing[drawn if holder == rows[t] else rows[t]]
                    prefetch_pair(state, likelihood, other, column)
            cost = gamma[scores.level[row]]
            entering = state.pairing[row] == row
            if entering:
                factor = float(_choices(displaced, grain))
                pick = int(keyed_uniform(key, visit) * factor)
                if pick > displaced:
                    continue
                paired = pick == displaced
                if paired:
                    if displaced == size - 1:
                        continue
                    pick += below(state.stream, size - displaced - 1)
                    pick += pick >= position[row]
                    factor *= size - displaced - 1
                other = pool[pick]
            else:
                other = state.holder[row]
                paired = state.pairing[row] == other
                factor = 1 / _choices(displaced - 1 - paired, grain)
                factor /= size - displaced + 1 if paired else 1
            if paired:
                cost += gamma[scores.level[other]]
            if exchange(state, likelihood, row, other, -cost if entering else cost, factor):
                for t in range(1 + paired):
                    place = displaced if entering else displaced - 1
                    _place(pool, position, other if t else row, place)
                    displaced += 1 if entering else -1
