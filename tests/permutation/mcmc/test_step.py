import logging
import multiprocessing
import subprocess
import sys
from multiprocessing import get_all_start_methods

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from pymc.step_methods.compound import BlockedStep
from scipy import special, stats

import pm_shuffle as pms
from tests.permutation.models import QUIET, line_model, shuffled_line
from tests.permutation.reference import all_pairings


def z_score(draws, truth):
    data = xr.Dataset({"x": (("chain", "draw"), np.asarray(draws, float))})
    return (draws.mean() - truth) / float(az.mcse(data)["x"])


@pytest.mark.parametrize("sample", [pm.sample, pms.sample], ids=["NUTS", "relaxed"])
def test_the_whole_chain_matches_enumeration(sample):
    """The slope is integrated in closed form, and gamma on a grid."""
    x, y = np.array([-1.2, -0.3, 0.2, 0.9, 1.5]), np.array([1.1, -0.5, 0.4, 1.3, -1.4])
    with pm.Model():
        perm = pms.HammingPermutation("perm", 5, gamma=pm.Normal("gamma", 1, 1))
        pm.Normal("y", (pm.Normal("slope", 0.5, 1) * x)[perm], 0.7, observed=y)
        trace = sample(4000, tune=300, chains=2, random_seed=1, **QUIET)
    assert trace["sample_stats"]["n_steps"].isnull().any() == (sample is pms.sample)
    posterior = trace["posterior"]
    pairings, grid = all_pairings(5), np.linspace(-5, 7, 601)
    precision, pull = 1 + x @ x / 0.49, 0.5 + x[pairings] @ y / 0.49
    logs = special.log_softmax(np.outer(grid, (pairings == range(5)).sum(axis=1)), axis=1)
    law = special.softmax(logs + stats.norm.logpdf(grid, 1)[:, None] + pull**2 / precision / 2)
    by_pairing, drawn = law.sum(axis=0), posterior["perm"].values
    scores = [
        z_score(posterior["slope"].values, by_pairing @ pull / precision),
        z_score(posterior["slope"].values ** 2, by_pairing @ (pull**2 / precision + 1) / precision),
        z_score(posterior["gamma"].values ** 2, law.sum(axis=1) @ grid**2),
        z_score(posterior["gamma"].values, law.sum(axis=1) @ grid),
        *(
            z_score(drawn[..., i] == j, by_pairing @ (pairings[:, i] == j))
            for i, j in np.ndindex(5, 5)
        ),
    ]
    assert np.abs(scores).max() < 4.5  # a false alarm in 5,000 runs


def test_statistics_describe_the_draws(line):
    drawn, found = line["trace"]["posterior"]["perm"].values, line["trace"]["sample_stats"]
    np.testing.assert_array_equal(found["perm_mismatches"], (drawn != range(200)).sum(axis=2))
    np.testing.assert_allclose(
        found["perm_moved"][:, 1:], (np.diff(drawn, axis=1) != 0).mean(axis=2)
    )
    assert 0 < found["perm_acceptance"].min() <= found["perm_acceptance"].max() < 1
    assert line["trace"]["posterior"]["perm"].dims == ("chain", "draw", "row")


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_seed_gives_the_same_draws_on_several_cores(request, context):
    if context not in multiprocessing.get_all_start_methods():
        pytest.skip(f"needs {context}")
    line = request.getfixturevalue("line" if context == "fork" else "cached_line")
    options = QUIET | {"cores": 2, "mp_ctx": context, "model": line["model"], "random_seed": 1}
    found = pm.sample(50, tune=300, chains=2, **options)["posterior"]
    for name in ("perm", "slope"):
        np.testing.assert_array_equal(found[name], line["trace"]["posterior"][name][:, :50])


def test_predictive_draws_follow_the_pairing(line):
    posterior = line["trace"]["posterior"]
    with line["model"]:
        prior = pm.sample_prior_predictive(300, random_seed=1)["prior"]
        again = pm.sample_posterior_predictive(
            line["trace"], var_names=["y"], progressbar=False, random_seed=1
        )
    shares = (prior["perm"].values != range(200)).mean(axis=2)
    assert np.corrcoef(shares.ravel(), prior["rate"].values.ravel())[0, 1] > 0.8
    mean = posterior["slope"].values[..., None] * line["x"][posterior["perm"].values]
    errors = (again["posterior_predictive"]["y"].values - mean) / posterior["sigma"].values[
        ..., None
    ]
    assert errors.std() == pytest.approx(1, abs=4.5 / np.sqrt(2 * errors.size))


@pytest.mark.slow
def test_a_saved_trace_opens_in_a_new_process(line, tmp_path):
    line["trace"].to_netcdf(tmp_path / "t.nc")
    script = "import arviz, pm_shuffle as p; print(*p.best_match(arviz.from_netcdf('t.nc')))"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert list(map(int, output.split())) == pms.best_match(line["trace"]).tolist()


def test_new_data_reach_the_step():
    x, y, _ = shuffled_line(200, noise=0.05)
    with line_model(x, y):
        step = pms.PermutationStep()
        _, y, pairing = shuffled_line(200, rate=0.1, noise=0.05)
        pm.set_data({"data": y})
        trace = pm.sample(100, tune=200, chains=1, step=step, random_seed=1, **QUIET)
    assert (pms.best_match(trace) == pairing).mean() > 0.93


# From its default start, NUTS overflows in its first steps.
@pytest.mark.filterwarnings("ignore::RuntimeWarning:(pytensor|pymc)")
@pytest.mark.parametrize("own_nuts", [False, True])
def test_the_default_start_finds_the_main_mode_of_a_strong_signal(own_nuts):
    rng = np.random.default_rng(0)
    X, blocks = rng.normal(size=(500, 10)), np.arange(500) // 50
    beta = 3 * (raw := rng.normal(size=10)) / np.linalg.norm(raw)
    pairing = pm.draw(
        pms.HammingPermutation.dist(blocks=blocks, mismatch_rate=0.5), random_seed=rng
    )
    with pm.Model() as model:
        perm = pms.HammingPermutation("perm", blocks=blocks, mismatch_rate=0.5)
        mean = pt.exp(X @ pm.Normal("beta", 0, 5, shape=10))
        pm.Poisson("y", mean[perm], observed=rng.poisson(np.exp(X @ beta))[pairing])
        step = pm.NUTS([model["beta"]]) if own_nuts else None
        trace = pm.sample(100, tune=200, chains=2, step=step, random_seed=1, **QUIET)
    drawn = trace["posterior"]["beta"]
    assert np.linalg.norm(drawn.mean("draw") - beta, axis=1).max() < 0.04 * 3


def first_draws(model, step, **options):
    """The slope after each chain's first tuning draw."""
    options = QUIET | {"model": model, "random_seed": 1, "discard_tuned_samples": False} | options
    return pm.sample(1, tune=1, step=step, **options)["warmup_posterior"]["slope"].values[:, 0]


@pytest.mark.filterwarnings("ignore:More chains", "ignore:Found chain dimension")
@pytest.mark.parametrize("by_hand", [False, True])
def test_chains_start_apart_unless_values_are_given(line, by_hand):
    model, posterior = line["model"], line["trace"]["posterior"]["slope"]
    step = pms.PermutationStep(model=model) if by_hand else None
    found = first_draws(model, step, chains=20)
    assert abs(found - float(posterior.mean())).max() < 1
    assert found.std() > 0.8 * posterior.std()
    assert (first_draws(model, step, chains=2, initvals={"slope": -20.0}) < 0).all()
    if "fork" in get_all_start_methods():  # the step has now been used in this process
        again = first_draws(model, step, chains=2, cores=2, mp_ctx="fork")
        np.testing.assert_allclose(again, found[:2])


class Constant(BlockedStep):
    """A user's step, which knows better than the model's flat prior."""

    def __init__(self, vars, **kwargs):
        self.vars, self.stats_dtypes = vars, [{}]

    def step(self, point):
        return point, [{}]

    sampling_state = None


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_variable_of_the_users_own_step_is_left_alone(by_hand):
    x, y, _ = shuffled_line(200)
    with pm.Model() as model:
        shift, slope = pm.Flat("shift"), pm.Flat("slope")
        perm = pms.HammingPermutation("perm", 200, mismatch_rate=0.2)
        pm.Normal("y", (shift + slope * x)[perm], observed=y + 0.5)
        options = QUIET | {"tune": 100, "chains": 1, "random_seed": 1}
        steps = [pms.PermutationStep()] * by_hand
        assert pm.sample(100, step=steps, **options)["posterior"]["shift"].mean() > 0.3
        steps = [Constant([model.rvs_to_values[shift]]), *steps]
        posterior = pm.sample(100, step=steps, **options)["posterior"]
    assert (posterior["shift"] == 0).all()
    assert posterior["slope"].mean() == pytest.approx(3, abs=0.4)


@pytest.mark.slow
def test_a_weak_slope_on_a_full_shuffle_stays_uncertain():
    rng = np.random.default_rng(0)
    x = rng.normal(size=50)
    y = rng.permutation(0.3 * x + rng.normal(size=50))
    model = line_model(x, y, lambda: pms.BlockPermutation("perm", [0] * 50))
    slope = pm.sample(1000, tune=300, chains=2, model=model, random_seed=1, **QUIET)["posterior"][
        "slope"
    ]
    assert 0.15 < (slope > 0).mean() < 0.85


def test_a_stuck_chain_is_reported_and_a_certain_one_is_not(caplog):
    cycle = np.where(np.eye(3) + np.roll(np.eye(3), 1, axis=1), 0, -np.inf)
    for scores, stuck in ((cycle, True), (30 * np.eye(3), False)):
        caplog.clear()
        with pm.Model(), caplog.at_level(logging.WARNING, "pymc"):
            pms.Permutation("perm", scores)
            pm.sample(100, tune=10, chains=1, step=pms.PermutationStep(moves="blind"), **QUIET)
        assert ("has not moved" in caplog.text) == stuck


def test_a_large_file_is_pointed_to_our_sampler(caplog):
    with pm.Model(), caplog.at_level(logging.WARNING, "pymc"):
        pms.HammingPermutation("perm", 100_000, mismatch_rate=0.1)
        pms.PermutationStep()
    assert "0.4 MB" in caplog.text
    assert "pm_shuffle.sample" in caplog.text


def test_bad_initial_values_and_impossible_rows_are_named():
    with pm.Model():
        perm = pms.HammingPermutation("p", 3, gamma=1)
        pm.Normal("y", pm.Data("x", [0.0, 1.0, 2.0])[perm], observed=np.zeros(3))
        with pytest.raises(ValueError, match=r"initvals.*rows 0, 1"):
            pm.sample(10, initvals={"p": [1, 1, 2]}, **QUIET)
        pm.set_data({"x": [0, 1, np.inf]})
        with pytest.raises(ValueError, match="row 2 is zero or NaN"):
            pm.sample(10, **QUIET)
