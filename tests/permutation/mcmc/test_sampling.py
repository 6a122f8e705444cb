import errno
import io
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pymc as pm
import pytest
from distributed import Client, LocalCluster

import pm_shuffle as pms
from pm_shuffle.backend.compat import from_groups, groups_of
from pm_shuffle.permutation.mcmc import recording
from pm_shuffle.permutation.results import store
from tests.permutation.models import QUIET, line_model, shuffled_line

RELAXED = QUIET | {"tune": 300, "chains": 2, "random_seed": 1}
SAME = RELAXED | {"target_accept": 0.8}  # which keeps NUTS, and so the draws of pm.sample


@pytest.fixture
def on_disk(monkeypatch):
    monkeypatch.setattr(recording, "IN_MEMORY", 10_000)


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
        found = pms.sample(20, **RELAXED)
    assert found["posterior"]["perm"].shape == (2, 20, 200)
    assert list(found["posterior"]) == ["perm"]
    assert "['double']" in caplog.text


def test_an_interrupt_keeps_the_draws_so_far(line, on_disk):
    def interrupt(trace, draw):
        if draw.draw_idx == 340:
            raise KeyboardInterrupt

    found = pms.sample(1000, model=line["model"], callback=interrupt, **SAME)
    assert found["posterior"].sizes["draw"] == 41
    assert_same_draws(found, line)


@pytest.mark.slow
def test_an_executor_and_several_cores_give_the_same_draws(on_disk):
    sample = partial(pms.sample, 30, model=line_model(*shuffled_line(2000)[:2]), **RELAXED)
    local = {"trace": sample()}
    with ThreadPoolExecutor(2) as executor:
        found = sample(executor=executor)
    assert found["posterior"].sizes["chain"] == 2
    assert_same_draws(found, local)
    assert_same_draws(sample(cores=2), local)


def test_an_executor_has_the_chains_of_a_local_run(line, tmp_path):
    def note(trace, draw):
        (tmp_path / f"{trace.chain} {draw.chain}").touch()

    options = {"model": line["model"], "tune": 2, "callback": note} | QUIET
    with ThreadPoolExecutor(1) as executor:
        assert pms.sample(2, executor=executor, **options)["posterior"].sizes["chain"] == 2
    assert sorted(each.name for each in tmp_path.iterdir()) == ["0 0", "1 1"]


def tiny_model(parameters=True):
    with pm.Model() as model:
        start = np.roll(np.arange(8), 1)
        perm = pms.HammingPermutation("perm", 8, mismatch_rate=0.5, initval=start)
        if parameters:
            mean = pm.Deterministic("mean", pm.Normal("slope") * np.arange(8))
            pm.Normal("y", mean[perm], pm.HalfNormal("sigma"), observed=start)
    return model


@pytest.fixture(scope="module")
def tiny():
    return tiny_model()


SHORT = QUIET | {"draws": 6, "tune": 5, "chains": 2, "random_seed": 1}


@pytest.mark.parametrize(
    "options",
    [
        {"idata_kwargs": {"include_transformed": True}, "discard_tuned_samples": False},
        {"idata_kwargs": {"dims": {"perm": ["who"]}, "coords": {"who": list("abcdefgh")}}},
        {"var_names": ["perm"]},
        {"step": pms.PermutationStep},
    ],
)
def test_options_give_the_trace_of_pm_sample(tiny, options, monkeypatch):
    monkeypatch.setattr(recording, "IN_MEMORY", 87)
    options = {"var_names": None} | options
    with tiny_model(parameters=False) if "step" in options else tiny:
        expected, found = (
            groups_of(sample(**SHORT | {k: x() if callable(x) else x for k, x in options.items()}))
            for sample in (pm.sample, pms.sample)
        )
    assert found.keys() == expected.keys()
    for name in found.keys() & {"posterior", "warmup_posterior"}:
        large = [] if options["var_names"] else ["mean", "mean_dim_0"]
        assert found[name].equals(expected[name].drop_vars(large, errors="ignore"))


def test_the_log_likelihood_needs_no_variable_in_var_names(tiny):
    options = SHORT | {"model": tiny, "idata_kwargs": {"log_likelihood": True}}
    found, expected = pms.sample(var_names=["slope"], **options), pms.sample(**options)
    assert set(found["posterior"]) == {"slope", "perm"}
    assert found["log_likelihood"]["y"].equals(expected["log_likelihood"]["y"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"idata_kwargs": {"log_prior": True}}, "compute_log_prior"),
        ({"idata_kwargs": {"log_likelihood": ["z"]}}, r"that of \['y'\]"),
        ({"idata_kwargs": {"log_likelihood": True}, "model": None}, "No observed variable"),
        ({"var_names": ["slop"]}, "slop"),
    ],
)
def test_what_would_fail_is_refused_before_sampling(tiny, on_disk, options, message):
    options = {"model": tiny, "callback": lambda trace, draw: pytest.fail("sampled")} | options
    with tiny_model(parameters=False), pytest.raises(ValueError, match=message):
        pms.sample(1000, **QUIET | options)


def test_a_full_disk_keeps_the_draws_so_far(line, on_disk, monkeypatch, tmp_path, caplog):
    class SmallDisk(io.FileIO):
        def write(self, data):
            if self.tell() >= 5000:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(data[: 5000 - self.tell()])

    monkeypatch.setattr(store, "_IN_MEMORY", 0)
    monkeypatch.setattr(store, "TemporaryFile", lambda **_: SmallDisk(tmp_path / "draws", "w+"))
    found = pms.sample(1000, model=line["model"], quiet=True, **SAME)
    assert 10 < found["posterior"].sizes["draw"] < 100
    assert_same_draws(found, line)
    assert "No space left" in caplog.text
    assert "TMPDIR" in caplog.text


@pytest.mark.parametrize(("quiet", "draws"), [(False, 1000), (False, 120), (True, 120)])
def test_convergence_problems_are_logged(quiet, draws, caplog):
    """The short runs also have a variable that barely moves."""
    with pm.Model():
        pms.BlockPermutation("perm", [0] * 6)
        step = pm.Metropolis([pm.Normal("slow")], scaling=1e-3) if draws < 1000 else None
        trace = pms.sample(
            draws,
            tune=0,
            chains=2,
            cores=1,
            step=step,
            random_seed=1,
            quiet=quiet,
            progressbar=False,
        )
    problems = pms.diagnose(trace).problems
    assert any("`slow`" in each for each in problems) == (draws < 1000)
    logged = [each.message for each in caplog.records if each.levelname == "WARNING"]
    assert logged == ([] if quiet else problems)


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
