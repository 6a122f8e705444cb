"""What the draws say about the links."""

from typing import Any

import numpy as np
from scipy import sparse

from pm_shuffle.permutation.core import assignment
from pm_shuffle.permutation.results.traces import PairingDraws, pairing_draws

MOST_LINKS = 30_000_000


def link_counts(draws: PairingDraws) -> tuple[sparse.csr_array, int]:
    """How often each pair was drawn, and out of how many draws."""
    shape = draws.n, draws.m + 1  # with a column for no partner
    counts, used = sparse.csr_array(shape, dtype=np.int32), 0
    for batch in draws.batches():
        columns = np.sort(np.ascontiguousarray(batch.T)).ravel()  # faster than SciPy's sort
        indptr = np.arange(draws.n + 1, dtype=np.int32) * len(batch)
        drawn = sparse.csr_array((np.ones_like(columns), columns, indptr), shape)
        drawn.sum_duplicates()
        counts, used = counts + drawn, used + len(batch)
        if counts.nnz > MOST_LINKS:
            break
    counts.resize(draws.n, draws.m)
    return counts, used


def match_probabilities(result: Any, var_name: str | None = None) -> sparse.csr_array:
    """The probability that outcome row i belongs with covariate row j, as a sparse array.

    For a `Matching` it is n × m, and a row's shortfall from 1 is its chance of no partner.
    A stand-in is no partner, so for `FalseLinks` only the diagonal is filled.
    Once 30 million distinct pairs have been seen, it rests on draws spread over the trace.

    Parameters
    ----------
    result : trace or MCEMResult
    var_name : str, optional
        Needed only if the model has several pairings.

    Examples
    --------
    >>> chances = match_probabilities(idata)  # doctest: +SKIP
    >>> chances[[0]].toarray()  # row 0's chance of each partner  # doctest: +SKIP
    """
    counts, used = link_counts(pairing_draws(result, var_name))
    counts.data = counts.data / used
    return counts


def mismatch_probabilities(result: Any, var_name: str | None = None) -> np.ndarray:
    """Each row's probability of being out of place or, where a row may have no partner, of that.

    It takes the arguments of `match_probabilities`.
    """
    draws = pairing_draws(result, var_name)
    counts = sum(draws.astray(batch).sum(axis=0) for batch in draws.batches())
    return np.asarray(counts) / len(draws)


def best_match(result: Any, var_name: str | None = None) -> np.ndarray:
    """The one-to-one pairing with the most rows expected to be right.

    It uses no pair that the prior forbids. In a `Matching`, "unmatched" (m) is an answer too,
    and under `FalseLinks` a row that is probably false gets n.
    It takes the arguments of `match_probabilities`.
    """
    draws = pairing_draws(result, var_name)
    return best_of(draws, *link_counts(draws))


def best_of(draws: PairingDraws, counts: sparse.csr_array, used: int) -> np.ndarray:
    if draws.unmatched >= 0:
        gains = counts.copy()
        gains.data -= (used - counts.sum(axis=1))[assignment.entry_rows(counts)]
        pairing = assignment.best_partial(gains)
        return np.where(pairing < 0, draws.unmatched, pairing)
    if not draws.blockwise:  # a pair that was never drawn may be forbidden
        return assignment.best_complete(counts)
    pairing = assignment.best_partial(counts)
    if pairing.min() >= 0:
        return pairing
    return assignment.complete(pairing, *assignment.components(counts))
