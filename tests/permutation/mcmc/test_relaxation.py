"""The over-relaxed update against a known law, and `sample`'s choice between it and NUTS."""

from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pm_shuffle as pms
from pm_shuffle.permutation.mcmc import relaxation
from pm_shuffle.permutation.model.compiled import compile_model
from pm_shuffle.permutation.model.objective import Layout
from tests.permutation.models import QUIET, line_model, shuffled_line

FALSE_ALARM = 1e-5


def ranks(alone, shapes, unit=1, origin=0, count=2000, steps=1):
    """Of two log-gamma variables before and after some steps, in units that nearly merge them."""
    mix, rng = np.array([[1, origin * unit], [0, unit]]), np.random.default_rng(1)

    def at(point):
        @np.errstate(all="ignore")
        def function(x):
            z = mix @ x
            return (point["shape"] * z - np.exp(z)).sum(), (point["shape"] - np.exp(z)) @ mix

        return function

    def draw():
        shape = rng.uniform(*shapes, 2)  # stands for the pairing
        z = np.log(rng.gamma(shape))
        return {"shape": shape, "x": np.array([z[0] - origin * z[1], z[1] / unit])}

    layout = Layout(["x"], draw())
    parameters = SimpleNamespace(at=at, layout=layout, value=lambda each: at(each)(each["x"])[0])
    relax = relaxation.Relaxation(alone)
    for _ in range(300):
        relax(parameters, draw(), rng, tune=True)
    before = after = [draw() for _ in range(count)]
    for _ in range(steps):
        after = [relax(parameters, each, rng, tune=False)[0] for each in after]
    return (
        np.array([special.gammainc(p["shape"], np.exp(mix @ p["x"])) for p in points]).T
        for points in (before, after)
    )


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize(("unit", "origin"), [(1, 0), (1e-9, 0), (1e12, 1e8)])
def test_it_keeps_a_skewed_law_and_turns_draws_round(alone, unit, origin):
    for old, new in zip(*ranks(alone, (10, 14), unit, origin), strict=True):
        assert stats.kstest(new, "uniform").pvalue > FALSE_ALARM
        assert np.corrcoef(old, new)[0, 1] < -5 / np.sqrt(len(old))


def test_alone_it_follows_a_mode_that_wanders_far_from_its_anchor():
    for old, new in zip(*ranks(True, (100, 10_000), count=500), strict=True):
        assert stats.kstest(new, "uniform").pvalue > FALSE_ALARM
        assert np.mean(old != new) > 0.8


@pytest.mark.parametrize("is_right", [True, False])
def test_repeated_steps_keep_the_spread_only_with_the_right_hastings_ratio(is_right, monkeypatch):
    propose = relaxation._propose
    if not is_right:
        monkeypatch.setattr(relaxation, "_propose", lambda *x: (propose(*x)[0], 0.0))
    _, new = ranks(True, (10, 11), count=1000, steps=8)
    p_value = stats.kstest(abs(2 * new.ravel() - 1), "uniform").pvalue
    assert (p_value > FALSE_ALARM) == is_right


def sample(model, **options):
    options = QUIET | {"tune": 200, "chains": 2, "random_seed": 1} | options
    return pms.sample(100, model=model, **options)


@pytest.mark.slow
def test_nuts_rests_where_the_update_serves_unless_the_user_sets_it():
    model = line_model(*shuffled_line(2000)[:2])
    found = sample(model)
    assert found["sample_stats"]["n_steps"].isnull().all()
    assert found["sample_stats"]["relaxed"].mean() > 0.6
    assert (sample(model, target_accept=0.9)["sample_stats"]["n_steps"] > 0).all()


@pytest.mark.usefixtures("uncompiled")
def test_the_cheap_value_is_the_models_log_density():
    model = line_model(*shuffled_line(30)[:2])
    objective, point = compile_model(model).objective, model.initial_point()
    point |= {"slope": np.array(2.0), "perm": np.roll(point["perm"], 1)}
    objective.compile_value()
    found = objective.over(["slope"], point, jacobian=True).value(point)
    assert found == pytest.approx(model.compile_logp()(point))


@pytest.mark.slow
def test_nuts_takes_over_in_a_funnel():
    x, y, _ = shuffled_line(200)
    with line_model(x, y) as model:
        pm.Normal("effects", 0, pm.LogNormal("scale", 0, 0.5), shape=12)
    found = sample(model)
    assert (found["sample_stats"]["n_steps"] > 0).all()
    assert abs(np.log(found["posterior"]["scale"]).mean()) < 0.5
