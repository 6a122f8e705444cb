"""The prior's score of a pair, in the one form that every kernel reads."""

from typing import NamedTuple

import numpy as np

from pm_shuffle.backend.jit import inline, jit
from pm_shuffle.permutation.core.kernels import scale

LISTED, INSIDE, OUTSIDE = range(3)


class Scores(NamedTuple):
    """Listed pairs, then the other pairs inside a block, then all the rest.

    The list is a sparse table or a band. A pair weighs exp(gamma[level[row]] × score), and
    a score of −inf forbids it whatever the sign of gamma.
    """

    indptr: np.ndarray  # the table, in CSR form; empty if there is none
    indices: np.ndarray
    values: np.ndarray  # the table's scores, or the band's from −width to width
    width: int  # −1 if there is no band
    block: np.ndarray  # of each row
    members: np.ndarray  # rows, sorted by block
    starts: np.ndarray  # where each block begins in `members`
    inside: float
    outside: float
    level: np.ndarray
    unmatched: int  # the column that any number of rows may take; −1 in a permutation


@inline
def listed_range(scores: Scores, row: int) -> tuple[int, int]:
    """The positions in `values` of a row's listed pairs."""
    if len(scores.indptr):
        return scores.indptr[row], scores.indptr[row + 1]
    return (
        max(0, scores.width - row),
        min(len(scores.values), len(scores.block) + scores.width - row),
    )


@inline
def listed_column(scores: Scores, row: int, position: int) -> int:
    if len(scores.indptr):
        return scores.indices[position]
    return row + position - scores.width


@inline
def look_up(scores: Scores, row: int, column: int) -> tuple[float, int]:
    """A pair's score, and which of the three tiers gave it."""
    row, column = int(np.int64(row)), int(np.int64(column))  # a batch's are unsigned
    if len(scores.indptr):
        low, size = scores.indptr[row], scores.indptr[row + 1] - scores.indptr[row]
        while size > 1:  # a binary search with no branch on the data
            half = size >> 1
            low += half & ((scores.indices[np.uint64(low + half)] - column - 1) >> 63)
            size -= half
        if size and scores.indices[np.uint64(low)] == column:
            return scores.values[np.uint64(low)], LISTED
        return scores.outside, OUTSIDE
    if abs(column - row) <= scores.width:
        return scores.values[column - row + scores.width], LISTED
    if scores.inside != scores.outside and scores.block[row] == scores.block[column]:
        return scores.inside, INSIDE
    return scores.outside, OUTSIDE


@inline
def log_weight(scores: Scores, gamma: np.ndarray, row: int, column: int) -> float:
    return scale(gamma[scores.level[row]], look_up(scores, row, column)[0])


@inline
def candidates(
    scores: Scores, gamma: np.ndarray, row: int, columns: np.ndarray, weights: np.ndarray
) -> int:
    """Fill in a row's nearest tier of columns and their log weights, and count them."""
    own_gamma = gamma[scores.level[row]]
    if scores.inside == scores.outside:
        first, end = listed_range(scores, row)
        for t in range(end - first):
            columns[t] = listed_column(scores, row, first + t)
            weights[t] = scale(own_gamma, scores.values[first + t])
    else:
        first, end = scores.starts[scores.block[row]], scores.starts[scores.block[row] + 1]
        for t in range(end - first):
            columns[t] = scores.members[first + t]
            weights[t] = scale(own_gamma, look_up(scores, row, columns[t])[0])
    return end - first


def candidate_counts(scores: Scores) -> np.ndarray:
    """At most how many columns `candidates` gives each row."""
    if len(scores.indptr):
        return np.diff(scores.indptr)
    if scores.inside == scores.outside:
        return np.full(len(scores.block), len(scores.values))
    return np.diff(scores.starts)[scores.block]


@jit
def pair_scores(scores: Scores, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    found = np.empty(len(rows))
    for t in range(len(rows)):
        found[t] = look_up(scores, rows[t], columns[t])[0]
    return found


@inline
def is_one_to_one(pairing: np.ndarray, unmatched: int, taken: np.ndarray) -> bool:
    """`taken` has a zero for each column, and one more for the values out of range."""
    spare = np.uint32(len(taken) - 1)
    for row in range(len(pairing)):
        taken[min(np.uint32(pairing[row]), spare)] = 1
    distinct = 0
    for column in range(len(taken)):
        distinct += taken[column]
    if unmatched >= 0:
        distinct -= taken[unmatched]
        for row in range(len(pairing)):
            distinct += pairing[row] == unmatched
    return taken[spare] == 0 and distinct == len(pairing)


@jit
def score_totals(
    pairings: np.ndarray, scores: Scores, levels: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each pairing's total score by level, and whether the pairing is allowed.

    NUTS pays for this at every gradient, so it neither sorts nor takes logarithms.
    """
    n = len(scores.block)
    totals = np.zeros((len(pairings), levels))
    allowed = np.zeros(len(pairings), np.bool_)
    if pairings.shape[1] != n:
        return totals, allowed
    for draw in range(len(pairings)):
        pairing = pairings[draw]
        taken = np.zeros((n if scores.unmatched < 0 else scores.unmatched + 1) + 1, np.uint8)
        if not is_one_to_one(pairing, scores.unmatched, taken):
            continue
        total = 0.0
        if levels == 1 and scores.width == 0 and len(scores.starts) == 2:
            fixed = 0
            for row in range(n):
                fixed += pairing[row] == row
            total += fixed * scores.values[0] if fixed else 0.0
            total += (n - fixed) * scores.inside if fixed < n else 0.0
        else:
            for row in range(n):
                score = look_up(scores, row, pairing[row])[0]
                total += score
                if levels > 1:
                    totals[draw, scores.level[row]] += score
        allowed[draw] = total > -np.inf
        if not allowed[draw]:
            totals[draw] = 0.0
        elif levels == 1:
            totals[draw, 0] = total
    return totals, allowed
