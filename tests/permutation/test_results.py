import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import linear_sum_assignment

import pm_shuffle as pms
from pm_shuffle.permutation import results
from pm_shuffle.permutation.arrays import assignment
from pm_shuffle.permutation.arrays.store import PairingStore
from pm_shuffle.permutation.traces import PairingDraws
from tests.permutation.models import as_trace
from tests.permutation.reference import all_pairings, link_probabilities, log_weights

seeds = st.integers(0, 2**32)


@given(seeds, st.sampled_from([None, 2, 5]), st.integers(1, 30))
def test_results_match_counting_and_search(seed, m, count):
    pairings = all_pairings(4, m)
    drawn = np.random.default_rng(seed).integers(len(pairings), size=count)
    truth = link_probabilities(pairings, np.bincount(drawn, minlength=len(pairings)) / count)
    trace = as_trace(pairings[drawn], unmatched_value=m or -1, blockwise=m is None)
    np.testing.assert_allclose(pms.match_probabilities(trace).toarray(), truth[:, : m or 4])
    astray = truth[:, m] if m else 1 - truth.diagonal()
    np.testing.assert_allclose(pms.mismatch_probabilities(trace), astray, atol=1e-12)
    best = pms.best_match(trace)
    assert best.tolist() in pairings.tolist()
    assert log_weights(best[None], truth) == pytest.approx(log_weights(pairings, truth).max())


@given(seeds, st.integers(1, 60), st.floats(0.02, 1))
def test_assignment_matches_scipy(seed, n, density):
    rng = np.random.default_rng(seed)
    stored = (rng.random((n, n)) < density) | np.eye(n, dtype=bool)[rng.permutation(n)]
    gains = rng.normal(size=(n, n)).round(rng.integers(3))
    table = sparse.csr_array((gains[stored], np.nonzero(stored)), (n, n))
    dense = np.where(stored, gains, -np.inf)
    for solve, matrix in (
        (assignment.best_complete, dense),
        (assignment.best_partial, dense.clip(0)),
    ):
        found = solve(table)
        rows = np.flatnonzero(found >= 0)
        assert len(set(found[rows])) == len(rows)
        best = matrix[linear_sum_assignment(matrix, maximize=True)].sum()
        assert dense[rows, found[rows]].sum() == pytest.approx(best)


def test_a_capped_table_rests_on_whole_draws(monkeypatch):
    pairings = all_pairings(5)
    monkeypatch.setattr(results, "MOST_LINKS", 12)
    monkeypatch.setattr(PairingDraws, "batches", lambda self: iter(pairings[::7, None]))
    table = pms.match_probabilities(as_trace(pairings))
    assert 12 < table.nnz <= 17
    np.testing.assert_allclose([table.sum(axis=0), table.sum(axis=1)], 1)


@given(seeds, st.integers(1, 100))
def test_the_store_returns_what_it_was_given(seed, n):
    rng = np.random.default_rng(seed)
    store, given_ = PairingStore(np.arange(n, dtype=np.int32)), rng.integers(n, size=(5, n))
    for each in given_:
        store.append(each)
    for each in (store, pickle.loads(pickle.dumps(store)), copy.deepcopy(store)):
        np.testing.assert_array_equal([each[k] for k in range(5)], given_)


def test_a_wrong_result_or_name_is_named(line):
    with pytest.raises(ValueError, match=r"among \['perm'\]"):
        pms.best_match(line["trace"], "slope")
    with pytest.raises(ValueError, match="Expected a trace"):
        pms.best_match([0, 1])
    with pytest.raises(ValueError, match="no permutation"):
        pms.best_match(as_trace([[0, 0, 1]]))
