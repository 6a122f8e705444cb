"""The compiled score against the model's own `logp`, and the bounds of what a pairing indexes."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pm_shuffle as pms
from pm_shuffle.permutation.core.likelihood import log_densities
from pm_shuffle.permutation.graph import program
from pm_shuffle.permutation.model import conditional
from pm_shuffle.permutation.model.compiled import compile_model
from tests.permutation.models import QUIET, line_model, shuffled_line
from tests.permutation.reference import all_pairings

N = 4


def gaps(model, pairings, mode="FAST_COMPILE"):
    """The model's logp less the pairs' scores, under a flat prior. None on the slow route."""
    scorer = compile_model(model, mode).conditionals["p"].scorer
    if scorer is None:
        return None
    point, rng = model.initial_point(), np.random.default_rng(1)
    for value in model.continuous_value_vars:
        point[value.name] = np.asarray(rng.normal(0, 0.3, point[value.name].shape))
    logp, likelihood = model.compile_logp(mode=mode), scorer(point)[0]
    rows = np.arange(pairings.shape[1])
    return [logp(point | {"p": p}) - log_densities(likelihood, rows, p).sum() for p in pairings]


def table(rng, shape, dtype):
    if dtype == "bool":
        return rng.random(shape) < 0.5
    return (rng.normal(size=shape) if "float" in dtype else rng.integers(6, size=shape)).astype(
        dtype
    )


def combine(value, rng):
    shape = [rng.choice([1, size]) for size in value.shape.eval(mode="FAST_COMPILE")]
    other = table(rng, shape, rng.choice(DTYPES))
    both_bool = value.dtype == other.dtype == "bool"
    return rng.choice([pt.add, pt.mul, pt.eq, pt.lt, pt.maximum] + [pt.sub] * (not both_bool))(
        value, other
    )


def index(value, rng):
    """Numbers, slices and arrays, with repeats, on any axes. One axis at least is left."""
    shape = value.shape.eval(mode="FAST_COMPILE")
    kinds = [
        lambda size: slice(None),
        lambda size: slice(None, None, -1),
        lambda size: rng.integers(-size, size, 3),
        lambda size: int(rng.integers(size)),
    ]
    picked = [kinds[rng.integers(4 if size != N else 3)](size) for size in shape]
    return value if all(isinstance(x, int) for x in picked) else value[tuple(picked)]


DTYPES = ["bool", "uint8", "int8", "int32", "int64", "float32", "float64"]
STEPS = {
    "combine": combine,
    "index": index,
    "cast": lambda value, rng: abs(value * 1.0).astype(rng.choice(DTYPES[2:])),
    "turn": lambda value, rng: value.transpose(rng.permutation(value.ndim)),
    "widen": lambda value, rng: pt.expand_dims(value, int(rng.integers(value.ndim + 1))),
    "sum": lambda value, rng: value.sum(int(rng.integers(value.ndim))) if value.ndim > 1 else value,
    "look up": lambda value, rng: pt.constant(table(rng, 2, "float64"))[(value > 1).astype(int)],
}


@settings(max_examples=30)
@given(st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=4), st.integers(0, 2**16))
def test_the_rules_get_random_models_right_without_the_check(steps, seed):
    rng = np.random.default_rng(seed)
    shape = rng.permutation([N, 3, 2][: rng.integers(1, 4)]).tolist()
    with pm.Model() as model, pytest.MonkeyPatch.context() as patch:
        patch.setattr(conditional, "verify", lambda *args: None)
        p = pms.BlockPermutation("p", [0] * N)
        value = pt.constant(table(rng, shape, rng.choice(DTYPES))).take(p, shape.index(N))
        for step in ["combine", *steps]:
            value = STEPS[step](value, rng)
        weights = rng.normal(size=value.shape.eval(mode="FAST_COMPILE"))
        pm.Potential("y", pt.sin(value.astype("float64")) * weights)
        found = gaps(model, all_pairings(N))
    assert found is None or np.ptp(found) < 1e-5


def test_a_rounded_quotient_agrees_with_the_default_back_end():
    days = 49 * np.arange(N)
    with pm.Model() as model:
        waited = pt.constant(days + 490)[pms.BlockPermutation("p", [0] * N)] - days
        pm.Potential("y", pt.sin(pt.floor(waited / 49)) * np.arange(N))
    assert np.ptp(gaps(model, all_pairings(N), None)) < 1e-9


@pytest.mark.parametrize("scale", [1, 1e9])
@pytest.mark.parametrize("matching", [False, True])
def test_a_wrong_score_is_caught_and_the_slow_route_taken(monkeypatch, scale, matching):
    monkeypatch.setitem(program._INFIX, type(pt.sub.scalar_op), "+")
    x, y, _ = shuffled_line(30)
    with pm.Model() as model:
        p = (
            pms.Matching("p", np.zeros((30, 29)))
            if matching
            else pms.BlockPermutation("p", [0] * 30)
        )
        pm.Potential("y", -abs(y - pt.expm1(pm.Normal("slope") * x * scale)[p]))
    found = compile_model(model, "FAST_COMPILE").conditionals["p"]
    assert found.scorer is None
    assert "differs from the model's own logp" in found.why_slow


@pytest.mark.parametrize("form", ["chol", "tau"])
def test_a_wide_outcome_costs_its_width_a_pair(form):
    rng, width = np.random.default_rng(0), 40
    root = np.eye(width) + np.tril(rng.normal(size=(width, width))) / width
    with pm.Model() as model:
        mean = rng.normal(size=(N, 2)) @ pm.Normal("b", shape=(2, width))
        matrix = pm.HalfNormal("s") * (root if form == "chol" else root @ root.T)
        p, seen = pms.BlockPermutation("p", [0] * N), rng.normal(size=(N, width))
        pm.MvNormal("y", mean[p], **{form: matrix}, observed=seen)
    assert np.ptp(gaps(model, all_pairings(N))) < 1e-8
    scorer = compile_model(model, "FAST_COMPILE").conditionals["p"].scorer
    assert len(scorer.program.names) < 6 * width


SEEN = np.array([True, False, True, True])


@pytest.mark.parametrize(
    "use",
    [lambda p: p, lambda p: p[SEEN], lambda p: p.astype("int64"), lambda p: p[1:][[0, 0, 1]]],
    ids=["whole", "mask", "cast", "nested"],
)
@pytest.mark.parametrize(
    ("prior", "length", "message"),
    [
        (lambda: pms.HammingPermutation("p", N, gamma=1), 3, "length 3, but it pairs 4"),
        (lambda: pms.HammingPermutation("p", N, gamma=1), 5, "length 5, but it pairs 4"),
        (lambda: pms.Matching("p", np.zeros((N, 6))), 6, "needs 7.*unmatched"),
    ],
)
def test_an_array_of_the_wrong_length_is_refused(prior, length, message, use):
    with pm.Model():
        pm.Potential("y", pm.Data("x", np.ones(length))[use(prior())])
        with pytest.raises(ValueError, match=message):
            pms.PermutationStep()


@pytest.mark.parametrize("rows", [5, 400])
def test_new_rows_cannot_be_predicted_through_the_pairing(line, rows):
    with line_model(line["x"], line["y"]) as model:
        point, logp = model.initial_point(), model.compile_logp()
        pm.set_data({"x": np.ones(rows), "data": np.ones(rows)}, coords={"row": range(rows)})
        with pytest.raises(ValueError, match="without the pairing"):
            pm.sample_posterior_predictive(line["trace"], var_names=["y"], progressbar=False)
        with pytest.raises(ValueError, match="without the pairing"):
            logp(point)


def test_new_covariates_alone_are_stopped_in_a_trace_and_in_a_running_step(line):
    with pm.Model() as model:
        slope, x = pm.Normal("slope"), pm.Data("x", line["x"])
        perm = pms.HammingPermutation("perm", 200, mismatch_rate=0.2)
        pm.Normal("y", (slope * x)[perm], observed=line["y"])
        step = pms.PermutationStep()
        point = step.step(model.initial_point())[0]
        pm.set_data({"x": np.ones(5)})
        with pytest.raises(ValueError, match="without the pairing"):
            pm.sample_posterior_predictive(line["trace"], var_names=["y"], progressbar=False)
        with pytest.raises(ValueError, match="without the pairing"):
            step.step(point)


def test_a_pairing_that_no_outcome_uses_is_refused_but_a_prior_alone_is_not():
    with pm.Model():
        rate = pm.Beta("rate", 1, 4)
        pms.HammingPermutation("perm", N, mismatch_rate=rate)
        pm.Binomial("audit", 50, rate, observed=3)
        pms.PermutationStep(compile_kwargs={"mode": "FAST_COMPILE"})
        pm.Normal("y", pm.Normal("slope") * np.arange(N), observed=np.ones(N))
        for fit in (lambda: pm.sample(10, **QUIET), lambda: pms.mcem(progressbar=False)):
            with pytest.raises(ValueError, match="Nothing that is observed depends on `perm`"):
                fit()
