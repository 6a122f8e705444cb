"""Draws from a prior that has no exact sampler, by a Markov chain."""

import numpy as np

from pm_shuffle.permutation.core.likelihood import FLAT
from pm_shuffle.permutation.core.scores import Scores, pair_scores
from pm_shuffle.permutation.moves.sweep import Sweeper

_BURN_IN, _THINNING = 100, 20
# Only in a large file do means over the rows show clearly whether the chain has settled.
_LEAST_SWEEPS, _LEAST_VISITS = 8, 2e6


def prior_chain(
    scores: Scores, start: np.ndarray, gamma: np.ndarray, rng: np.random.Generator, count: int
) -> np.ndarray:
    """Return `count` pairings. The burn-in ends once its second half has changed nothing."""
    sweeper, rows = Sweeper(scores), np.arange(len(start), dtype=np.int32)

    def advance(pairing: np.ndarray, sweeps: int, tune: bool) -> np.ndarray:
        for _ in range(sweeps):
            pairing = sweeper.sweep(pairing, gamma, FLAT, rng, tune).pairing
        return pairing

    def features(pairing: np.ndarray) -> np.ndarray:
        return np.array([pairing == start, pair_scores(scores, rows, pairing)])

    # Pairs outside a band or a table arise one from another, and so build up slowly.
    slower = 1 if scores.outside == -np.inf else 4
    done = int(np.clip(slower * _LEAST_VISITS / len(rows), _LEAST_SWEEPS, slower * _BURN_IN)) // 2
    pairing, most = advance(start, done, True), slower * _BURN_IN
    while done < most:
        before, pairing = features(pairing), advance(pairing, min(done, most - done), True)
        change, done = features(pairing) - before, 2 * done
        if (np.abs(change.sum(axis=1)) <= 2.5 * np.sqrt((change**2).sum(axis=1))).all():
            break
    drawn = [pairing]
    for _ in range(count - 1):
        drawn.append(advance(drawn[-1], slower * _THINNING, False))
    return np.array(drawn[:count]).reshape(count, len(start))
