"""`Cox` against R's `coxph`, on right links and on wrong ones."""

import json

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest

import pm_shuffle as pms
from pm_shuffle.permutation.model import optimise
from tests.permutation.models import displace
from tests.permutation.outcomes.coxph import CASES, FITS, load

R = json.loads(FITS.read_text())


@pytest.mark.parametrize("case", CASES)
@pytest.mark.usefixtures("uncompiled")
def test_right_links_give_the_slopes_and_errors_of_coxph(case):
    (X, outcome), slopes, errors = load(case), *map(np.array, R[case].values())
    count = len(slopes)
    with pm.Model() as model:
        pms.Cox("death", X.to_numpy() @ pm.Flat("beta", shape=count), **outcome)
    compiled = model.compile_fn([model.logp(), model.dlogp()])

    def function(x):
        return compiled({"beta": x[:count], "death_baseline": x[count:]})

    x, root, _ = optimise.climb(function, np.zeros(count + model["death_baseline"].type.shape[0]))
    # With a knot at each event, the likelihood's profile is Efron's.
    assert abs((x[:count] - slopes) / errors).max() < (0.01 if case == "small strata" else 0.1)
    np.testing.assert_allclose(np.linalg.norm(root[:count], axis=1), errors, rtol=0.03)


@pytest.mark.slow
def test_adjust_undoes_wrong_links_to_a_register_of_deaths():
    (X, outcome), slopes = load("censoring"), R["censoring"]["slopes"]
    X, linked = X.to_numpy(), outcome.iloc[displace(len(X), 0.15, np.random.default_rng(0))]
    with pm.Model() as model:
        pms.Cox("death", X @ pm.Normal("beta", 0, 5, shape=3), **linked)
    model = pms.mislinked(model, "death", mismatch_rate=0.15)
    fit = pms.adjust(model, random_seed=1, progressbar=False)
    naive, adjusted = (np.std(X @ (each["beta"] - slopes)) for each in (fit.naive, fit.params))
    assert fit.converged
    assert adjusted < naive / 2
    assert (abs(fit.params["beta"] - slopes) < 3 * fit.standard_errors["beta"]).all()


@pytest.mark.slow
def test_a_surveys_weights_move_with_its_covariates():
    """Extreme rows are asked most, so weights left with the outcomes would bias the slope."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=30_000)
    x = x[(abs(x) > 1.5) | (rng.random(len(x)) < 1 / 8)]
    time = rng.exponential(np.exp(-0.5 * x))[displace(len(x), 0.3, rng)]
    with pm.Model() as model:
        outcome = {"time": time.clip(max=1), "event": time < 1}
        weights = pm.Data("w", np.where(abs(x) > 1.5, 1, 8))
        pms.Cox("death", pm.Flat("beta") * x, **outcome, weights=weights)
    moved, left = (
        pms.adjust(pms.mislinked(model, "death", mismatch_rate=0.3, keep=keep), random_seed=1)
        for keep in ([], "w")
    )
    assert "sampling weights" in str(moved)
    assert abs(moved.params["beta"] - 0.5) < 3.5 * moved.standard_errors["beta"] < 0.1
    assert abs(left.params["beta"] - 0.5) > 3.5 * left.standard_errors["beta"]


@pytest.mark.slow
def test_the_exact_likelihood_recovers_a_hazard_ratio_from_shuffled_blocks():
    rng, n = np.random.default_rng(0), 600
    x, ends = rng.normal(size=n), rng.uniform(0, 3, n)
    order = rng.permuted(np.arange(n).reshape(-1, 2), axis=1).ravel()
    time = np.sqrt(rng.exponential(size=n) / np.exp(x[order]))  # Weibull, with a slope of 1
    with pm.Model():
        ratio = (pm.Normal("beta", 0, 5) * x)[pms.BlockPermutation("p", np.arange(n) // 2)]
        pms.Cox("death", ratio, time=np.minimum(time, ends), event=time < ends)
        fit = pms.adjust(random_seed=1, progressbar=False)
    assert abs(fit.params["beta"] - 1) < 3.5 * fit.standard_errors["beta"] < 0.4
    assert fit.model_share == 1  # averaged hazards would be a biased check


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"time": [1, -2, 3]}, "`time` must be 0 or more, and is not at row 1"),
        ({"time": [1, 2, np.nan]}, "`time` must be known and finite, and is not at row 2"),
        ({"time": pd.to_timedelta([1, 2, 3], "D")}, "`time` holds dates or durations"),
        ({"time": pd.date_range("2020", periods=3, tz="UTC")}, "`time` holds dates"),
        ({"time": pt.arange(3)}, "`time` must be an array"),
        ({"event": [1, 2, 1]}, "`event` must be 1 for an event or 0 .* row 1"),
        ({"event": [0, 0, 0]}, "`event` marks no row"),
        ({"event": [1, 0]}, "`event` must have one entry for each of the 3 times"),
        ({"event": pd.Series([1, 0, 1], [2, 1, 0])}, "Row 0 is labelled 0 in `time`, but 2 in"),
        ({"entry": [0, 2, 0]}, "`entry` must be before `time`, and is not at row 1"),
        ({"strata": ["a", None, "b"]}, "`strata` has no label for row 1"),
        ({"strata": ["a", "b"]}, "`strata` must have one entry for each of the 3"),
        ({"weights": [1, -1, 2]}, "`weights` must be 0 or more, and is not at row 1"),
        ({"weights": [1, 2]}, "`weights` must have one entry for each of the 3"),
        ({"log_hazard_ratio": np.zeros((3, 1))}, "`log_hazard_ratio` must have one entry"),
    ],
)
def test_bad_input_is_refused_and_leaves_the_model_alone(change, message):
    good = {"log_hazard_ratio": np.zeros(3), "time": pd.Series([1, 2, 3]), "event": [1, 0, 1]}
    with pm.Model() as model, pytest.raises(ValueError, match=message):
        pms.Cox("death", **good | change)
    assert not model.named_vars
