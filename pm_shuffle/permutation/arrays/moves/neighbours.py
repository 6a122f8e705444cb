"""Swap the holders of two columns with similar features, which any likelihood tolerates."""

import numpy as np

from pm_shuffle.permutation.arrays.kernels import inline, kernel, keyed_uniform, reserve, uniform
from pm_shuffle.permutation.arrays.likelihood import Likelihood
from pm_shuffle.permutation.arrays.moves.exchange import exchange, symmetric_exchange
from pm_shuffle.permutation.arrays.moves.prefetch import AHEAD, LEAST_ROWS, prefetch_pair
from pm_shuffle.permutation.arrays.moves.state import State
from pm_shuffle.permutation.arrays.scores import Scores

ANY, UNIFORM, DISPLACED = range(3)
_MOST_FEATURES = 10


def similarity_key(features: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A key whose order follows a randomly shifted Z curve through the features' ranks."""
    features = np.nan_to_num(features)
    sample = features[rng.integers(len(features), size=512)]
    varying = np.any(sample != sample[0], axis=0)
    sample, features = sample[:, varying].T, features[:, varying]
    if not len(sample):
        return rng.random(len(features))
    # A mean and its logarithm, say, are one feature.
    ranks = np.argsort(np.argsort(sample, kind="stable"))
    repeats = np.tril(abs(np.atleast_2d(np.corrcoef(ranks))) > 0.98, -1).any(axis=1)
    distinct = rng.permutation(np.flatnonzero(~repeats))[:_MOST_FEATURES]
    if len(distinct) == 1:
        return features[:, distinct[0]]
    bits = min(8, 40 // len(distinct))
    spread = np.zeros(2**bits, np.int64)
    for bit in range(bits):
        spread |= (np.arange(2**bits) >> bit & 1) << bit * len(distinct)
    key = np.zeros(len(features), np.int64)
    for place, feature in enumerate(distinct):
        rank = np.searchsorted(np.sort(sample[feature]), features[:, feature])
        cell = (rank / 513 * 0.75 + rng.uniform(0, 0.25)) * 2**bits
        key |= spread[cell.astype(np.int64)] << place
    return key


@inline
def _partner(key: int, place: int, span: int, size: int) -> int:
    """Another place or, so that a flat target cannot make the scan periodic, sometimes the same."""
    step = int(keyed_uniform(key, place) * 1.1 * span) + 1
    partner = place + (step if step <= span else 0)
    return partner - (size if partner >= size else 0)


@kernel
def neighbour_swaps(
    state: State,
    scores: Scores,
    gamma: np.ndarray,
    likelihood: Likelihood,
    order: np.ndarray,
    starts: np.ndarray,
    among: int,
    reach: float,
    passes: int,
    scratch: np.ndarray,
) -> None:
    """Pair each column with one up to `reach` places on in its run of `order`.

    Among UNIFORM columns the prior cancels. It also does among the DISPLACED columns of a
    Hamming prior, if no row returns to its place.
    """
    columns = scratch[0]
    for run in range(len(starts) - 1):
        size = 0
        for column in order[starts[run] : starts[run + 1]]:
            columns[size] = column
            size += among != DISPLACED or state.holder[column] != column
        if size < 2:
            continue
        for _ in range(passes):
            # Some passes jump further, so that every pair of columns can meet.
            far = uniform(state.stream) < 0.1
            span = min(size - 1, int(size ** uniform(state.stream) + reach if far else reach))
            key = reserve(state.stream, size)
            for t in range(size):
                if len(state.pairing) >= LEAST_ROWS and t % AHEAD == 0:
                    for later in range(t, min(t + AHEAD, size)):
                        for column in (columns[later], columns[_partner(key, later, span, size)]):
                            prefetch_pair(state, likelihood, state.holder[column], column)
                first, second = columns[t], columns[_partner(key, t, span, size)]
                if first == second:
                    continue
                row, other = state.holder[first], state.holder[second]
                if among == ANY:
                    symmetric_exchange(state, scores, gamma, likelihood, row, other)
                elif among == UNIFORM or (row != second and other != first):
                    exchange(state, likelihood, row, other, 0.0, 1.0)
