"""Exact sums and draws over a hard band, by its transfer matrix.

Before row i chooses, exactly `width` of the columns i − width, ..., i + width − 1 are taken,
counting those left of the file as taken. That set is the state. The first and the last state
are the same one, number 0.
"""

import math
from itertools import combinations

import numpy as np

from pm_shuffle.backend.jit import inline, jit
from pm_shuffle.permutation.core.kernels import choose, exponentiate, scale

MOST_WIDTH = 5


def taken_sets(width: int) -> list[int]:
    """The states, with a bit for each column."""
    return [sum(1 << bit for bit in bits) for bits in combinations(range(2 * width), width)]


def successors(width: int) -> np.ndarray:
    """The state after each state and each choice of column, or −1."""
    masks = taken_sets(width)
    number = {mask: state for state, mask in enumerate(masks)}
    table = np.full((len(masks), 2 * width + 1), -1)
    for state, mask in enumerate(masks):
        for choice in range(2 * width + 1):
            after = mask | 1 << choice
            if after != mask and after & 1:
                table[state, choice] = number[after >> 1]
    return table


@inline
def _choice_terms(
    gamma: float, band: np.ndarray, following: np.ndarray, sums: np.ndarray, terms: np.ndarray
) -> tuple[float, float]:
    for choice in range(len(band)):
        state = following[choice]
        terms[choice] = scale(gamma, band[choice]) + sums[state] if state >= 0 else -np.inf
    return exponentiate(terms, len(band))


@jit
def _step(
    gamma: float, band: np.ndarray, table: np.ndarray, sums: np.ndarray, means: np.ndarray
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Each state's log weight and mean score with one more row to go, and whether they settled.

    Once every state gains the same, all further rows add that too.
    """
    terms = np.empty(len(band))
    new_sums, new_means = np.empty(len(table)), np.zeros(len(table))
    settled = True
    for state in range(len(table)):
        largest, total = _choice_terms(gamma, band, table[state], sums, terms)
        new_sums[state] = largest + math.log(total)
        for choice in range(len(band)):
            if terms[choice] > 0:
                rest = means[table[state, choice]]
                new_means[state] += terms[choice] / total * (band[choice] + rest)
        if state == 0 or max(new_sums[state], sums[state]) > -np.inf:
            for new, old in ((new_sums, sums), (new_means, means)):
                gap = (new[state] - old[state]) - (new[0] - old[0])
                settled &= abs(gap) <= 1e-14 * (1 + abs(old[0]) + abs(new[0] - new[state]))
                settled &= math.isfinite(gap)
    return new_sums, new_means, settled


@jit
def log_normaliser(
    gamma: np.ndarray, band: np.ndarray, table: np.ndarray, length: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """log Z and its derivative, for `length[0]` rows."""
    sums, means = np.full(len(table), -np.inf), np.zeros(len(table))
    sums[0] = 0.0
    for left in range(length[0] - 1, -1, -1):
        before, mean_before = sums[0], means[0]
        sums, means, settled = _step(gamma[0], band, table, sums, means)
        if settled:
            sums[0] += left * (sums[0] - before)
            means[0] += left * (means[0] - mean_before)
            break
    return sums[:1].copy(), means[:1].copy()


@jit
def draw(
    stream: np.ndarray, gamma: float, band: np.ndarray, table: np.ndarray, n: int, count: int
) -> np.ndarray:
    sums, means = np.full(len(table), -np.inf), np.zeros(len(table))
    sums[0] = 0.0
    by_rows_left, settled = [sums], False
    while len(by_rows_left) < n and not settled:
        sums, means, settled = _step(gamma, band, table, sums, means)
        by_rows_left.append(sums)
    drawn, terms = np.empty((count, n), np.int32), np.empty(len(band))
    for t in range(count):
        state = 0
        for row in range(n):
            sums = by_rows_left[min(n - 1 - row, len(by_rows_left) - 1)]
            total = _choice_terms(gamma, band, table[state], sums, terms)[1]
            choice = choose(stream, terms, len(band), total)
            drawn[t, row] = row + choice - len(band) // 2
            state = table[state, choice]
    return drawn
