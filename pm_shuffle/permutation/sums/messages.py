"""Belief propagation on a table of pairs: each pair's weight as the other rows see it.

messages[t] stands for the weight of all the other rows' choices if this pair is taken, up to a
factor for each row. It is exact where the pairs form no cycles, and close where they are many.
"""

import math

import numpy as np

from pm_shuffle.backend.jit import jit

_TINY = 1e-200
_REST, _TOP = range(2)


@jit
def row_weights(
    indptr: np.ndarray, logs: np.ndarray, spare: float
) -> tuple[np.ndarray, np.ndarray]:
    """Exponentiate, scaled row by row, beside a choice of no column with log weight `spare`."""
    weights, none = np.empty(len(logs)), np.empty(len(indptr) - 1)
    for row in range(len(none)):
        largest = spare
        for t in range(indptr[row], indptr[row + 1]):
            largest = max(largest, logs[t])
        none[row] = math.exp(spare - largest)
        for t in range(indptr[row], indptr[row + 1]):
            weights[t] = math.exp(max(logs[t] - largest, -200.0))
    return weights, none


@jit
def propagate(
    indptr: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    none: np.ndarray,
    width: int,
    free: float,
    bids: np.ndarray,
    rounds: int,
    tolerance: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Update each row's `bids` in place. Return the messages, and each row's chance of a link.

    `none` weighs a row without a column, and `free` a column without a row.
    """
    messages, linked = np.empty(len(weights)), np.zeros(len(none))
    top_share, wanted = np.zeros(len(none)), np.empty((width, 2))
    for _ in range(rounds):
        # A column's largest bid is kept apart, since subtracting it would leave rounding error.
        wanted[:, _REST], wanted[:, _TOP] = free, 0.0
        for t in range(len(bids)):
            column = np.uint32(columns[t])
            wanted[column, _REST] += min(bids[t], wanted[column, _TOP])
            wanted[column, _TOP] = max(bids[t], wanted[column, _TOP])
        for t in range(len(bids)):
            column = np.uint32(columns[t])
            messages[t] = 1 / max(wanted[column, _REST] + (wanted[column, _TOP] - bids[t]), _TINY)
        change = 0.0
        for row in range(len(none)):
            others, best, place = none[row], 0.0, -1
            for t in range(indptr[row], indptr[row + 1]):
                term = weights[t] * messages[t]
                others += min(term, best)
                if term > best:
                    best, place = term, t
            for t in range(indptr[row], indptr[row + 1]):
                rivals = others if t == place else others + (best - weights[t] * messages[t])
                bids[t] = min(weights[t] / max(rivals, _TINY), 1e100)
            linked[row] = 1 - none[row] / (others + best)
            change = max(change, abs(best / (others + best) - top_share[row]))
            top_share[row] = best / (others + best)
        if change < tolerance:
            break
    return messages, linked


def matching_size(
    indptr: np.ndarray, columns: np.ndarray, scores: np.ndarray, width: int, bids: np.ndarray
) -> float:
    """The expected number of links under a matching's prior."""
    weights, none = row_weights(indptr, scores, 0.0)
    size = -np.inf
    # In a large file some row is always unsettled, long after the total has stopped changing.
    for _ in range(40):
        linked = propagate(indptr, columns, weights, none, width, 1.0, bids, 5, 0.0)[1]
        size, before = float(linked.sum()), size
        if abs(size - before) <= 1e-4 * size:
            break
    return size
