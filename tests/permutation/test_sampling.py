import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pymc as pm
import pytest
from distributed import Client, LocalCluster

import pm_shuffle as pms
from pm_shuffle.permutation import sampling
from pm_shuffle.permutation.traces import from_groups, groups_of
from tests.permutation.models import QUIET

SAME = QUIET | {"tune": 300, "chains": 2, "random_seed": 1}


@pytest.fixture
def on_disk(monkeypatch):
    monkeypatch.setattr(sampling, "IN_MEMORY", 10_000)


def assert_same_draws(found, line):
    for name in ("perm", "slope"):
        expected = line["trace"]["posterior"][name]
        chains, draws = found["posterior"][name].shape[:2]
        assert found["posterior"][name].equals(expected[:chains, :draws])


def test_stored_pairings_are_those_of_pm_sample(line, on_disk, tmp_path):
    found = pms.sample(60, model=line["model"], **SAME)
    thinned = from_groups(
        {
            k: x.isel(draw=slice(0, None, 7), missing_dims="ignore")
            for k, x in groups_of(found).items()
        }
    )
    again = pm.sample_posterior_predictive(
        thinned, line["model"], var_names=["y"], progressbar=False
    )
    drawn = line["trace"]["posterior"]["perm"].values[:, :60:7]
    assert (again["posterior_predictive"]["y"] - 3 * line["x"][drawn]).std() < 1.3
    assert pms.match_probabilities(found).sum() == pytest.approx(200)
    found.to_netcdf(tmp_path / "trace.nc")
    assert_same_draws(found, line)


def test_the_pairing_is_kept_whatever_var_names_says(line):
    assert "perm" in pms.sample(5, model=line["model"], var_names=["slope"], **SAME)["posterior"]


def test_a_model_of_pairings_alone_and_a_large_deterministic(on_disk, caplog):
    with pm.Model():
        pm.Deterministic("double", 2 * pms.HammingPermutation("perm", 200, mismatch_rate=0.2))
        found = pms.sample(20, **SAME)
    assert found["posterior"]["perm"].shape == (2, 20, 200)
    assert "double" not in found["posterior"]
    assert "['double']" in caplog.text


def test_an_interrupt_keeps_the_draws_so_far(line, on_disk):
    def interrupt(trace, draw):
        if draw.draw_idx == 340:
            raise KeyboardInterrupt

    found = pms.sample(1000, model=line["model"], callback=interrupt, **SAME)
    assert found["posterior"].sizes["draw"] == 41
    assert_same_draws(found, line)


def test_an_executor_gives_the_same_draws(line, on_disk):
    with ThreadPoolExecutor(2) as executor:
        found = pms.sample(30, model=line["model"], executor=executor, **SAME)
    assert found["posterior"].sizes["chain"] == 2
    assert_same_draws(found, line)


def die_once(marker, trace, draw):
    if draw.draw_idx == 310:
        try:
            marker.touch(exist_ok=False)
        except FileExistsError:
            return
        os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(5)


@pytest.mark.slow
def test_a_dask_cluster_survives_a_killed_worker(cached_line, tmp_path):
    line = cached_line
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster) as client:
        callback = partial(die_once, tmp_path / "killed")
        found = pms.sample(30, model=line["model"], executor=client, callback=callback, **SAME)
    assert (tmp_path / "killed").exists()
    assert found["posterior"].sizes["chain"] == 2
    assert_same_draws(found, line)
