"""Every allowed pair with its posterior weight: for the few jobs that cannot work row by row."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csgraph

from pm_shuffle.backend.jit import jit
from pm_shuffle.permutation.core import assignment
from pm_shuffle.permutation.core.likelihood import Likelihood, log_densities
from pm_shuffle.permutation.core.scores import Scores, candidate_counts, candidates, log_weight

MOST_PAIRS = 25_000_000


class PairTable(NamedTuple):
    """In CSR form. A matching's table includes the unmatched column."""

    indptr: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    prior: np.ndarray  # log weights


def count_pairs(scores: Scores) -> int:
    n = len(scores.block)
    return n * n if scores.outside > -np.inf else int(candidate_counts(scores).sum())


def pair_table(scores: Scores, gamma: np.ndarray, job: str) -> PairTable:
    if (count := count_pairs(scores)) > MOST_PAIRS:
        raise ValueError(
            f"{job} weighs every allowed pair, and is limited to {MOST_PAIRS:,} of them; this "
            f"prior allows {count:,}. Give it blocks, or use a sample of the rows."
        )
    return PairTable(*_list_pairs(scores, gamma, count))


@jit
def _list_pairs(scores: Scores, gamma: np.ndarray, most: int) -> tuple[np.ndarray, ...]:
    n = len(scores.block)
    indptr, rows = np.zeros(n + 1, np.int64), np.empty(most, np.int32)
    columns, prior = np.empty(most, np.int32), np.empty(most)
    end = 0
    for row in range(n):
        first, count = end, n
        if scores.outside == -np.inf:
            count = candidates(scores, gamma, row, columns[first:], prior[first:])
        else:
            for column in range(n):
                columns[first + column] = column
                prior[first + column] = log_weight(scores, gamma, row, column)
        for t in range(first, first + count):
            if prior[t] > -np.inf:
                rows[end], columns[end], prior[end] = row, columns[t], prior[t]
                end += 1
        indptr[row + 1] = end
    return indptr, rows[:end], columns[:end], prior[:end]


def posterior_weights(table: PairTable, likelihood: Likelihood) -> np.ndarray:
    return table.prior + log_densities(likelihood, table.rows, table.columns)


def best_pairing(table: PairTable, weights: np.ndarray, unmatched: int) -> np.ndarray:
    """The pairing with the largest total weight, by linear assignment."""
    n = len(table.indptr) - 1
    # The solvers take neither infinities nor so wide a range that small differences vanish.
    weights = weights - np.maximum.reduceat(weights, table.indptr[:-1])[table.rows]
    weights = np.maximum(weights, -1e6)
    if unmatched >= 0:
        weights -= weights[table.columns == unmatched][table.rows]
    gains = sparse.csr_array((weights, table.columns, table.indptr), (n, max(n, unmatched + 1)))
    if unmatched >= 0:
        pairing = assignment.best_partial(gains)
        return np.where(pairing < 0, np.int32(unmatched), pairing)
    if gains.nnz == n * n:
        return linear_sum_assignment(-gains.toarray())[1].astype(np.int32)
    return assignment.best_complete(gains)


def best_rival(table: PairTable, weights: np.ndarray, pairing: np.ndarray, unmatched: int) -> float:
    """The log odds against `pairing` of the best other one found, or −inf."""
    n, held = len(pairing), table.columns == pairing[table.rows]
    best = -np.inf
    # A handicap on the pairs held brings out close rivals: short cycles, then long ones.
    for handicap in (1.0, 0.1, 0.01):
        rival = best_pairing(table, weights - handicap * held, unmatched)
        moved = np.flatnonzero(rival != pairing)
        if len(moved):
            gain = (weights[table.columns == rival[table.rows]] - weights[held])[moved]
            ends = np.where(pairing == unmatched, rival, pairing)[moved]
            others = np.where(rival == unmatched, pairing, rival)[moved]
            graph = sparse.coo_array(
                (np.ones(len(moved)), (ends, others)), (n + unmatched + 1,) * 2
            )
            cycle = np.unique(csgraph.connected_components(graph)[1][ends], return_inverse=True)[1]
            best = max(best, np.bincount(cycle, gain).max())
    return best
