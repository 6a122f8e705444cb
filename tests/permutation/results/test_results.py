import copy
import json
import multiprocessing as mp
import pickle
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pymc.backends.zarr import ZarrTrace
from scipy import sparse
from scipy.optimize import linear_sum_assignment

import pm_shuffle as pms
from pm_shuffle.permutation.core import assignment
from pm_shuffle.permutation.results import links as results
from pm_shuffle.permutation.results import store
from pm_shuffle.permutation.results.traces import PairingDraws
from tests.permutation.models import QUIET, as_trace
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


@given(seeds, st.integers(1, 100), st.integers(0, 1000))
def test_the_store_returns_what_it_was_given(seed, n, in_memory):
    pairings = np.random.default_rng(seed).integers(n, size=(5, n))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "_IN_MEMORY", in_memory)
        stored = store.PairingStore(np.arange(n, dtype=np.int32))
        for each in pairings:
            stored.append(each)
            np.testing.assert_array_equal(stored[-1], each)
        for each in (stored, pickle.loads(pickle.dumps(stored)), copy.deepcopy(stored)):
            np.testing.assert_array_equal([each[k] for k in range(5)], pairings)


@pytest.mark.skipif("fork" not in mp.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork:DeprecationWarning")
def test_forked_workers_read_one_store(monkeypatch):
    monkeypatch.setattr(store, "_IN_MEMORY", 0)
    pairings = np.random.default_rng(0).integers(3000, size=(50, 3000))
    stored = store.PairingStore(np.arange(3000, dtype=np.int32))
    for each in pairings:
        stored.append(each)

    def read(count):
        for k in np.random.default_rng(count).integers(50, size=count):
            assert (stored[k] == pairings[k]).all()

    read(1)
    workers = [mp.get_context("fork").Process(target=read, args=[5000 + k]) for k in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0, 0]


def test_a_trace_from_the_first_release_opens_whole():
    folder = Path(__file__).with_name("released")
    trace = az.from_netcdf(str(folder / "trace.nc"))
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        np.testing.assert_allclose(
            pms.match_probabilities(trace, name).toarray(), expected, atol=1e-6
        )
    assert trace["posterior"]["b"].shape == (2, 30)
    assert trace["observed_data"]["y"].shape == (8,)
    assert {"b", "perm_loglik", "match_mismatches"} <= set(pms.diagnose(trace).table.index)
    pairs = {"unique_id_l": np.arange(20) // 5, "unique_id_r": np.arange(20) % 5}
    links = pms.link_scores(pairs | {"match_weight": -1.0}).links(trace, "match")
    assert links["probability"].sum() == pytest.approx(
        pms.match_probabilities(trace, "match").sum()
    )


@pytest.mark.parametrize("converted", [True, False])
def test_a_zarr_trace_is_read(converted):
    options = {"tune": 20, "chains": 2, "random_seed": 1} | QUIET
    pairs = {"unique_id_l": [0, 0, 1], "unique_id_r": [0, 1, 1], "match_weight": [1, 0, -1]}
    scores = pms.link_scores(pairs)
    try:
        backend = ZarrTrace()
    except (RuntimeError, TypeError):
        pytest.skip("this PyMC needs another version of zarr")
    with pm.Model():
        pms.Matching("match", scores)
        plain, found = pm.sample(30, **options), pm.sample(30, trace=backend, **options)
    found = found if converted else backend
    assert scores.links(found).equals(scores.links(plain))
    assert pms.diagnose(found).table.equals(pms.diagnose(plain).table)
    with pytest.raises(ValueError, match="another order"):
        pms.link_scores(pairs, left_ids=[1, 0]).links(found)


def test_a_wrong_result_or_name_is_named(line):
    with pytest.raises(ValueError, match=r"among \['perm'\]"):
        pms.best_match(line["trace"], "slope")
    with pytest.raises(ValueError, match="Expected a trace"):
        pms.best_match([0, 1])
    with pytest.raises(ValueError, match="no permutation"):
        pms.best_match(as_trace([[0, 0, 1]]))
