"""Enter and leave cycles: the move that changes which rows are displaced, for Hamming priors.

A row is either locked at home, or in a pool that may be paired in any way. Among `size` rows, a
locked one has `size` times the weight of a pooled one at home. It proposes to join the pool after
one of its k rows, or alone, and a pooled row proposes the reverse. That suits batches. Where they
would be too narrow to pay, rows are visited one by one, and the pool is drawn afterwards.
"""

import math
from typing import NamedTuple

import numpy as np

from pm_shuffle.backend.jit import inline, spliced
from pm_shuffle.permutation.core.kernels import accept, below, fill_uniforms, uniform
from pm_shuffle.permutation.core.likelihood import score_pairs
from pm_shuffle.permutation.moves.neighbours import BATCH, Law, chance, weigh

_ALONE = np.uint32(2**32 - 1)
_CLAIMS = 4096  # cells of a hash table, a power of 2


class Table(NamedTuple):
    """The state of some rows of one block, which are numbered by their places in it."""

    places: np.ndarray  # 0, 1, ...
    holder: np.ndarray
    held: np.ndarray
    weights: np.ndarray  # of each column with its holder, as if pooled
    is_pooled: np.ndarray
    queue: np.ndarray  # between rounds it opens with the pool, in order
    claims: np.ndarray  # the last batch to claim a column, and then the count of batches
    notes: np.ndarray  # rows of places, and of floats, for the proposals in hand
    floats: np.ndarray


def new_table(size: int) -> Table:
    holder, held = np.empty((2, size), np.uint32)
    return Table(
        np.arange(size, dtype=np.uint32), holder, held, np.empty(size), np.empty(size, bool),
        np.empty(2 * size + 1, np.uint32), np.zeros(_CLAIMS + 1, np.uint32),
        np.empty((3, BATCH), np.uint32), np.empty((4, BATCH)),
    )  # fmt: skip


@inline
def weigh_from(
    law: Law, table: Table, rows: np.ndarray, first: int, found: np.ndarray, count: int
) -> None:
    """Like `weigh`, for the columns from `first` on, and fast where many rows are at home."""
    columns, at_home = table.places[first:], law.at_home[first:]
    score_pairs(law.likelihood, rows, columns, found, count)
    for t in range(count):
        home, away = at_home[t], found[t]
        found[t] = home if rows[t] == columns[t] else away


@inline
def _exchange(table: Table, column: int, other: int, weight: float, other_weight: float) -> None:
    row, other_row = table.holder[column], table.holder[other]
    table.holder[column], table.held[other_row], table.weights[column] = other_row, column, weight
    table.holder[other], table.held[row], table.weights[other] = row, other, other_weight


@spliced
def _propose(table: Table, first: int, count: int, pool: np.ndarray) -> None:
    """Note the column that each row of a batch would trade for, its holder and their weight.

    Proposals that could affect one another get an infinite weight, which fails: those with another
    row of the batch, and all but the first to claim a column. No accepted move changes which.
    """
    uniforms, before, claims = table.floats[0], table.floats[1], table.claims
    others, rows, claimed = table.notes[0], table.notes[1], table.notes[2]
    places, held, holder = table.places[first:], table.held[first:], table.holder[first:]
    is_pooled, stamp = table.is_pooled[first:], np.uint32(claims[_CLAIMS] + 1)
    pool[len(pool) - 1], claims[_CLAIMS] = _ALONE, stamp
    for t in range(count):
        others[t] = pool[np.uint32(np.int32(uniforms[t] * len(pool)))]
    for t in range(count):
        place, picked, own = places[t], others[t], held[t]
        others[t] = own if is_pooled[t] else place if picked == _ALONE else picked
    for t in range(count):
        other, cell = others[t], others[t] & np.uint32(_CLAIMS - 1)
        rows[t], before[t], claimed[t] = table.holder[other], table.weights[other], claims[cell]
        claims[cell] = stamp
    for t in range(count):
        third = rows[t] ^ holder[t] ^ places[t]  # one of the two holders is the row itself
        outside = min(np.uint32(others[t] - first), np.uint32(third - first)) >= count
        valid, weight = (outside | (others[t] == places[t])) & (claimed[t] != stamp), before[t]
        before[t] = weight if valid else np.inf


@spliced
def _flip_batch(
    stream: np.ndarray, law: Law, table: Table, size: int, first: int, count: int, pool: np.ndarray
) -> int:
    """`pool` has the pooled rows outside the batch, and room for the choice to be alone."""
    uniforms, before = table.floats[0], table.floats[1]
    here, there = table.floats[2], table.floats[3]
    others, rows, taken = table.notes[0], table.notes[1], table.notes[2]
    fill_uniforms(stream, uniforms, count)
    _propose(table, first, count, pool)
    weigh_from(law, table, rows, first, here, count)
    weigh(law, table.holder[first:], others, there, count)
    fill_uniforms(stream, uniforms, count)
    weights, is_pooled = table.weights[first:], table.is_pooled[first:]
    joining, accepted = math.log(len(pool) / size), 0
    for t in range(count):
        log_ratio = here[t] + there[t] - before[t] - weights[t]
        uniforms[t] -= chance(log_ratio + (-joining if is_pooled[t] else joining))
    for t in range(count):
        taken[np.uint64(accepted)] = t
        accepted += uniforms[t] < 0
    for t in taken[:accepted]:
        _exchange(table, np.uint32(first + t), others[t], here[t], there[t])
        table.is_pooled[np.uint32(first + t)] ^= True
    return accepted


@inline
def _enqueue(table: Table, first: int, end: int, tail: int) -> int:
    for place in table.places[first:end]:
        table.queue[np.uint64(tail)] = place
        tail += table.is_pooled[place]
    return tail


@inline
def draw_pool(stream: np.ndarray, table: Table, size: int) -> int:
    """Pool the displaced rows, and each other one by its chance. Queue them, and count them."""
    for first in range(0, size, BATCH):
        count, uniforms = min(BATCH, size - first), table.floats[0]
        is_pooled, held, places = table.is_pooled[first:], table.held[first:], table.places[first:]
        fill_uniforms(stream, uniforms, count)
        for t in range(count):
            is_pooled[t] = (held[t] != places[t]) | (uniforms[t] * (size + 1) < 1)
    return _enqueue(table, 0, size, 0)


@spliced
def flip_singly(stream: np.ndarray, law: Law, table: Table, size: int) -> int:
    """A row at home proposes to trade with any other, and a displaced one to go home."""
    rows, columns, found, accepted = table.notes[0], table.notes[1], table.floats[0], 0
    log_home, log_choices = math.log(size + 1), math.log(size - 1)
    for place in table.places[:size]:
        pick, is_home = below(stream, size - 1), table.held[place] == place
        other = np.uint32(pick + (pick >= place)) if is_home else table.held[place]
        rows[0], columns[0] = table.holder[other], place
        rows[1], columns[1] = table.holder[place], other
        score_pairs(law.likelihood, rows, columns, found, 2)
        here = found[0] if is_home else law.at_home[place]
        there = law.at_home[other] if rows[1] == other else found[1]
        homes = 1 + ((rows[0] == other) | (rows[1] == other))  # that the move makes or ends
        log_ratio = here + there - table.weights[place] - table.weights[other]
        log_ratio += (2 * is_home - 1) * (log_choices - homes * log_home)
        if accept(uniform(stream), log_ratio, 1.0):
            _exchange(table, place, other, here, there)
            accepted += 1
    return accepted


@spliced
def flip_all(
    stream: np.ndarray, law: Law, table: Table, size: int, width: int, pooled: int
) -> tuple[int, int, int]:
    """Visit the rows in batches. Return the new pool's ends in the queue, and the moves accepted.

    A batch takes its rows from the head of the queue, and puts those now pooled at its tail.
    """
    head, tail, accepted = 0, pooled, 0
    for first in range(0, size, width):
        count = min(width, size - first)
        for is_pooled in table.is_pooled[first : first + count]:
            head += is_pooled
        pool = table.queue[head : tail + 1]
        accepted += _flip_batch(stream, law, table, size, first, count, pool)
        tail = _enqueue(table, first, first + count, tail)
    return head, tail, accepted
