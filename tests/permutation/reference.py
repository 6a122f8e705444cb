"""Truth by enumeration, written without the package."""

from collections import Counter
from itertools import permutations, product

import numpy as np
from scipy import special, stats

FALSE_ALARM = 1e-5  # of each comparison of draws with a law; the suite makes under 300


def all_pairings(n, m=None):
    """All permutations of n or, given m, all matchings, in which m is no partner."""
    if m is None:
        return np.array(list(permutations(range(n))), np.int32)
    every = product(range(m + 1), repeat=n)
    one_to_one = [p for p in every if len(set(p) - {m}) == n - p.count(m)]
    return np.array(one_to_one, np.int32)


def log_weights(pairings, matrix):
    return matrix[np.arange(pairings.shape[1]), pairings].sum(axis=1)


def weigh(scores, gamma):
    """gamma × scores, with forbidden pairs left forbidden."""
    allowed = np.isfinite(scores)
    return np.where(allowed, np.reshape(gamma, (-1, 1)) * np.where(allowed, scores, 0), -np.inf)


def link_probabilities(pairings, law):
    table = np.zeros((pairings.shape[1], pairings.max() + 1))
    np.add.at(table, (np.arange(pairings.shape[1]), pairings), law[:, None])
    return table


def p_value(draws, pairings, logs):
    """Pearson's test of independent draws. Rare pairings are pooled, and forbidden ones fail."""
    seen = Counter(map(tuple, np.asarray(draws).tolist()))
    counts = np.array([seen[tuple(each)] for each in pairings.tolist()])
    if counts[logs > -np.inf].sum() < len(draws):
        return 0.0
    order = np.argsort(logs)
    counts, expected = counts[order], len(draws) * special.softmax(logs)[order]
    pooled = max(np.searchsorted(expected, 15), np.searchsorted(expected.cumsum(), 15) + 1)
    cells = np.maximum(np.arange(len(counts)) - pooled + 1, 0)
    assert cells.max() > 0, "the law is too concentrated to test"
    return stats.chisquare(np.bincount(cells, counts), np.bincount(cells, expected)).pvalue


def invariance_p_value(move, pairings, logs, rng, draws=3000):
    """Start from exact draws and move each once, so that the results are independent."""
    starts = pairings[rng.choice(len(pairings), draws, p=special.softmax(logs))]
    ends = np.array([move(each) for each in starts])
    assert (ends != starts).any(axis=1).mean() > 0.05, "a move that stands still proves nothing"
    return p_value(ends, pairings, logs)
