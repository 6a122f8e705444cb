"""Exact sums and draws over all pairings of a few rows, by recursion on sets of columns."""

import math

import numpy as np

from pm_shuffle.backend.jit import inline, jit
from pm_shuffle.permutation.core.kernels import choose, exponentiate, scale

MOST_ROWS = 16


@inline
def _last_row_terms(
    weights: np.ndarray, sums: np.ndarray, size: int, subset: int, terms: np.ndarray
) -> int:
    """The log weight of each column that the last row may take in `subset`. Returns that row."""
    row = -1
    for column in range(size):
        row += (subset >> column) & 1
    for column in range(size):
        member = (subset >> column) & 1
        terms[column] = sums[subset ^ (1 << column)] + weights[row, column] if member else -np.inf
    return row


@inline
def fill_sums(weights: np.ndarray, size: int, sums: np.ndarray, terms: np.ndarray) -> None:
    """sums[S] is the log total weight of pairing the first |S| rows with the columns S."""
    sums[0] = 0.0
    for subset in range(1, 1 << size):
        _last_row_terms(weights, sums, size, subset, terms)
        largest, total = exponentiate(terms, size)
        sums[subset] = largest + math.log(total) if total > 1 else largest


@inline
def draw_from_sums(
    stream: np.ndarray,
    weights: np.ndarray,
    size: int,
    sums: np.ndarray,
    terms: np.ndarray,
    drawn: np.ndarray,
) -> None:
    subset = (1 << size) - 1
    for row in range(size - 1, -1, -1):
        _last_row_terms(weights, sums, size, subset, terms)
        drawn[row] = choose(stream, terms, size, exponentiate(terms, size)[1])
        subset ^= 1 << drawn[row]


@jit
def _sums(weights: np.ndarray) -> np.ndarray:
    sums = np.empty(1 << len(weights))
    fill_sums(weights, len(weights), sums, np.empty(len(weights)))
    return sums


@jit
def log_minors(weights: np.ndarray) -> tuple[float, np.ndarray]:
    """The log permanent of exp(weights), and that of each minor."""
    size = len(weights)
    full = (1 << size) - 1
    forward, backward = _sums(weights), _sums(weights[::-1].copy())
    minors = np.full((size, size), -np.inf)
    for subset in range(full):
        if forward[subset] == -np.inf:
            continue
        row = 0
        for column in range(size):
            row += (subset >> column) & 1
        for column in range(size):
            if not (subset >> column) & 1:
                term = forward[subset] + backward[full ^ subset ^ (1 << column)]
                minors[row, column] = np.logaddexp(minors[row, column], term)
    return forward[full], minors


@jit
def _unpack(gamma: float, packed: np.ndarray, first: int, size: int) -> np.ndarray:
    weights = np.empty((size, size))
    for row in range(size):
        for column in range(size):
            weights[row, column] = scale(gamma, packed[first + row * size + column])
    return weights


@jit
def log_normaliser(
    gamma: np.ndarray, packed: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """log Z and its derivative, for square score matrices laid end to end in `packed`."""
    value, derivative, first = np.zeros(1), np.zeros(1), 0
    terms = np.empty(MOST_ROWS)
    for size in sizes:
        weights = _unpack(gamma[0], packed, first, size)
        sums = _sums(weights)
        # The derivative is the mean score, found by passing probability down the recursion.
        reach = np.zeros(len(sums))
        reach[-1] = 1.0
        for subset in range(len(sums) - 1, 0, -1):
            if reach[subset] > 0:
                row = _last_row_terms(weights, sums, size, subset, terms)
                total = exponentiate(terms, size)[1]
                for column in range(size):
                    if terms[column] > 0:
                        share = reach[subset] * terms[column] / total
                        reach[subset ^ (1 << column)] += share
                        derivative[0] += share * packed[first + row * size + column]
        value[0] += sums[-1]
        first += size * size
    return value, derivative


@jit
def draw(
    stream: np.ndarray, gamma: float, packed: np.ndarray, sizes: np.ndarray, count: int
) -> np.ndarray:
    """Draw each matrix's pairing, as positions in the matrices' columns laid end to end."""
    drawn = np.empty((count, sizes.sum()), np.int32)
    terms = np.empty(MOST_ROWS)
    first = offset = 0
    for size in sizes:
        weights = _unpack(gamma, packed, first, size)
        sums = _sums(weights)
        for t in range(count):
            draw_from_sums(stream, weights, size, sums, terms, drawn[t, offset:])
            for row in range(size):
                drawn[t, offset + row] += offset
        first += size * size
        offset += size
    return drawn
