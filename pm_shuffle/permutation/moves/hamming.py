"""A Hamming prior's sweep: rounds of entering and leaving cycles, and of swaps among neighbours.

They act on a copy of a block's displaced rows and of a random share of the others, which is
shorter and lies together in memory. That is exact, since the weight of a row at home is multiplied
by its chance of being copied.
"""

import math
from typing import NamedTuple

import numpy as np

from pm_shuffle.backend.jit import inline, kernel, spliced
from pm_shuffle.permutation.core.kernels import fill_uniforms
from pm_shuffle.permutation.core.likelihood import score_pairs
from pm_shuffle.permutation.core.scores import Scores
from pm_shuffle.permutation.moves import cycle, neighbours
from pm_shuffle.permutation.moves.cycle import Table
from pm_shuffle.permutation.moves.neighbours import BATCH, Law, Line, chance, fold, swap_passes
from pm_shuffle.permutation.moves.state import Target, rescore

_LEAST_LOG_SHARE = math.log(0.15)  # of the rows at home, that are copied
_SPARE = 30  # rows copied beyond the displaced ones' number, so that a small block is whole
_LEAST_WIDTH = 5  # of a batch


class _Effort(NamedTuple):
    """Any values are exact."""

    rounds: int
    passes: int
    reach: float
    typical: float  # a row's density, below which its share grows
    counts: np.ndarray  # of the displaced rows to expect in each block
    log_wanted: np.ndarray  # of the rows at home to copy from each block
    least_width: int


class _Choice(NamedTuple):
    is_chosen: np.ndarray
    members: np.ndarray  # the chosen rows of one block
    places: np.ndarray  # of each of those, in `members`


class Cycler:
    """One chain's room for the copies, and what it has learned of the file."""

    def __init__(self, scores: Scores) -> None:
        n, sizes = len(scores.block), np.diff(scores.starts)
        self.counts, self.typical = sizes / 4, -np.inf
        self.log_wanted = np.log(self.counts + _SPARE)
        members, places = np.empty((2, n), np.uint32)
        self.choice = _Choice(np.empty(n, bool), members, places)
        self.most = int(sizes.max())
        self.table, self.line = cycle.new_table(self.most), neighbours.new_line(self.most)
        self.at_home = np.empty(self.most)
        self.copies: tuple[np.ndarray, ...] = ()  # of the likelihood's two tables

    def sweep(
        self,
        target: Target,
        order: np.ndarray,
        starts: np.ndarray,
        rounds: int,
        passes: int,
        reach: float,
        tune: bool,
    ) -> tuple[int, int]:
        """Move the blocks that are the runs of `order`. Return the swaps accepted, and made."""
        state, scores, _, likelihood = target
        shapes = [(self.most, each.shape[1]) for each in (likelihood.rows, likelihood.columns)]
        if [each.shape for each in self.copies] != shapes:
            self.copies = tuple(map(np.empty, shapes))
        law = Law(
            likelihood._replace(rows=self.copies[0], columns=self.copies[1]), None, self.at_home
        )
        if tune:
            self.typical = float(np.median(state.density[:: 1 + len(state.density) // 200]))
        effort = _Effort(
            rounds, passes, reach, self.typical, self.counts, self.log_wanted, _LEAST_WIDTH
        )
        swaps = _sweep(target, order, starts, effort, self.choice, law, self.table, self.line)
        rescore(state, likelihood)
        if tune:
            displaced = state.pairing != np.arange(len(state.pairing), dtype=np.int32)
            counts = np.bincount(scores.block[displaced], minlength=len(self.counts))
            self.counts = np.maximum(counts, 0.7 * self.counts + 0.3 * counts)
            self.log_wanted = np.log(self.counts + _SPARE)
        return swaps


@inline
def _log_share(effort: _Effort, block: int, gamma: float, density: float) -> float:
    """A guess at the odds that a row is displaced, up to 1."""
    log_odds = effort.log_wanted[np.uint32(block)] - gamma + max(effort.typical - density, 0.0)
    return min(max(log_odds, _LEAST_LOG_SHARE), 0.0)


@spliced
def _choose(target: Target, effort: _Effort, is_chosen: np.ndarray, floats: np.ndarray) -> None:
    state, scores, gamma, _ = target
    uniforms, logs = floats[0], floats[1]
    for first in range(0, len(is_chosen), BATCH):
        some, pairing = is_chosen[first : first + BATCH], state.pairing[first:]
        block, level, density = scores.block[first:], scores.level[first:], state.density[first:]
        fill_uniforms(state.stream, uniforms, len(some))
        for t in range(len(some)):
            own_gamma = gamma[np.uint32(level[t])]
            logs[t] = _log_share(effort, block[t], own_gamma, density[t])
        for t in range(len(some)):
            some[t] = (uniforms[t] < chance(logs[t])) | (pairing[t] != first + t)


@inline
def _take(source: np.ndarray, rows: np.ndarray, copy: np.ndarray) -> None:
    for k in range(source.shape[1]):
        for t in range(len(rows)):
            copy[t, k] = source[rows[t], k]


@spliced
def _copy_in(
    target: Target,
    rows: np.ndarray,
    block: int,
    effort: _Effort,
    places: np.ndarray,
    law: Law,
    table: Table,
) -> None:
    """Each loop reads one large array, which then stays in the processor's cache."""
    state, scores, gamma, likelihood = target
    size, at_home, held = len(rows), law.at_home, table.held
    _take(likelihood.rows, rows, law.likelihood.rows)
    _take(likelihood.columns, rows, law.likelihood.columns)
    score_pairs(law.likelihood, table.places, table.places, at_home, size)
    for t in range(size):
        own_gamma = gamma[np.uint32(scores.level[rows[t]]) if len(gamma) > 1 else 0]
        log_share = _log_share(effort, block, own_gamma, at_home[t])
        at_home[t] += own_gamma + log_share - math.log(size + 1)
    for t in range(size):
        places[rows[t]] = t
    for t in range(size):
        held[t] = state.pairing[rows[t]]
    for t in range(size):
        held[t] = places[held[t]]
    for t in range(size):
        table.holder[held[t]] = t
    cycle.weigh_from(law, table, table.holder, 0, table.weights, size)


@spliced
def _swap_all(
    stream: np.ndarray, law: Law, table: Table, line: Line, pool: np.ndarray, effort: _Effort
) -> tuple[int, int]:
    for t in range(len(pool)):
        column, place = pool[t], fold(t, len(pool))
        table.queue[t] = line.columns[place] = column
        line.holders[place], line.weights[place] = table.holder[column], table.weights[column]
    swaps = swap_passes(stream, law, line, len(pool), effort.reach, effort.passes)
    for t in range(len(pool)):
        row, column = line.holders[t], line.columns[t]
        table.holder[column], table.held[row] = row, column
        table.weights[column] = line.weights[t]
    return swaps


@kernel
def _sweep(
    target: Target,
    order: np.ndarray,
    starts: np.ndarray,
    effort: _Effort,
    choice: _Choice,
    law: Law,
    table: Table,
    line: Line,
) -> tuple[int, int]:
    state, accepted, made = target.state, 0, 0
    _choose(target, effort, choice.is_chosen, table.floats)
    for run in range(len(starts) - 1):
        size = 0
        for row in order[starts[run] : starts[run + 1]]:
            choice.members[np.uint64(size)] = row
            size += choice.is_chosen[np.uint32(row)]
        if size < 2:
            continue
        rows, block = choice.members[:size], target.scores.block[choice.members[0]]
        _copy_in(target, rows, block, effort, choice.places, law, table)
        # A batch bars moves among its own rows, which are neighbours, so it must be narrow.
        width = min(1 + int(min(effort.counts[block] / 4, effort.reach / 2)), BATCH)
        pooled = cycle.draw_pool(state.stream, table, size) if width >= effort.least_width else 0
        for _ in range(effort.rounds):
            if width >= effort.least_width:
                head, tail, flipped = cycle.flip_all(state.stream, law, table, size, width, pooled)
            else:
                flipped = cycle.flip_singly(state.stream, law, table, size)
                head, tail = 0, cycle.draw_pool(state.stream, table, size)
            swaps = _swap_all(state.stream, law, table, line, table.queue[head:tail], effort)
            pooled, accepted, made = tail - head, accepted + swaps[0], made + swaps[1]
            state.tally[0] += flipped
            state.tally[1] += size
        for t in range(size):
            state.pairing[rows[t]] = rows[table.held[t]]
        for t in range(size):
            state.holder[rows[t]] = rows[table.holder[t]]
    return accepted, made
