"""`mislinked` against the same model, built on a file whose covariates were moved by hand."""

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest

import pm_shuffle as pms
from tests.permutation.models import QUIET, displace

N = 30
_rng = np.random.default_rng(0)
ORDER = displace(N, 0.8, _rng)
FILE = pd.DataFrame(
    {
        **dict(zip("xzy", _rng.normal(size=(3, N)), strict=True)),
        **{name: _rng.choice(list("abc"), N) for name in "gh"},
        "level": pd.Categorical(_rng.integers(3, size=N), ordered=True),
        "trials": _rng.integers(5, 9, N),
        "count": _rng.integers(5, size=N),
        "status": _rng.choice(["none", "right"], N),
    }
).astype(dict.fromkeys(["g", "h", "status"], "category"))


def moved(columns):
    return FILE.assign(**{name: FILE[name].array[ORDER] for name in columns})


def assert_same_likelihood(linked, truth):
    rng = np.random.default_rng(1)
    point = {k: x + rng.uniform(-0.3, 0.3, x.shape) for k, x in truth.initial_point(0).items()}
    found, expected = (
        model.compile_fn(model.observedlogp, inputs=model.value_vars, on_unused_input="ignore")(
            model.initial_point(0) | point | extra
        )
        for model, extra in ((linked, {"perm": ORDER.astype(linked["perm"].dtype)}), (truth, {}))
    )
    assert np.isfinite(expected)
    assert found == pytest.approx(expected, rel=1e-9)


def by_bambi(formula, file, family="gaussian"):
    model = bmb.Model(formula, file, family=family)
    model.build()
    return model.backend.model


@pytest.mark.parametrize(
    ("formula", "family", "keep", "columns"),
    [
        ("y ~ x + z + (x | g)", "gaussian", [], "xzg"),
        ("y ~ x + z + h + (1 | g)", "t", ["z", "h"], "xg"),
        ("y ~ x + (1 | g) + (1 | h)", "gaussian", ["1|h"], "xg"),
        ("y ~ scale(x) + scale(z) * h", "gaussian", ["scale(z)", "h", "scale(z):h"], "x"),
        (bmb.Formula("y ~ x", "sigma ~ z"), "gaussian", [], "xz"),
        ("p(count, trials) ~ x + z", "binomial", "z", "x"),
        ("count ~ x + offset(z)", "zero_inflated_poisson", [], "xz"),
        ("censored(y, status) ~ x", "gaussian", [], "x"),
        ("truncated(y, -9, 9) ~ x", "gaussian", [], "x"),
        ("weighted(y, trials) ~ x", "gaussian", [], "x"),
        ("h ~ x + z", "categorical", ["z"], "x"),
        ("level ~ 0 + x", "cumulative", [], "x"),
    ],
)
@pytest.mark.usefixtures("uncompiled")
def test_bambis_models_are_linked_as_a_moved_file_would_be(formula, family, keep, columns):
    model = by_bambi(formula, FILE, family)
    linked = pms.mislinked(model, model.observed_RVs[0].name, mismatch_rate=0.2, keep=keep)
    assert_same_likelihood(linked, by_bambi(formula, moved(columns), family))


@pytest.mark.parametrize(
    ("formula", "keep", "term"),
    [
        ("y ~ x * z", ["z"], "x:z"),
        ("y ~ x * z", ["z", "x:z"], "x"),
        ("y ~ x + z + I(z ** 2)", ["z"], r"I\(z \*\* 2\)"),
        ("y ~ x + (x | g)", ["1|g"], r"x\|g"),
        (bmb.Formula("y ~ x + z", "sigma ~ z"), ["z"], "sigma_z"),
    ],
)
@pytest.mark.usefixtures("uncompiled")
def test_a_kept_covariate_is_not_moved_by_another_term(formula, keep, term):
    with pytest.raises(ValueError, match=f"the term `{term}` would move it"):
        pms.mislinked(by_bambi(formula, FILE), "y", mismatch_rate=0.2, keep=keep)


def by_hand(file):
    with pm.Model(coords={"row": [f"r{k}" for k in range(N)]}) as model:
        x, z = (pm.Data(name, file[name].to_numpy(), dims="row") for name in "xz")
        group = pm.Data("g", np.unique(file["g"], return_inverse=True)[1])
        a, b = pm.Normal("a", initval=0.7), pm.Normal("b", shape=3)
        mean = pt.stack([x, (z - z.mean()) * x, z], axis=1) @ b + pm.Normal("u", shape=3)[group]
        pm.Normal(
            "y", pm.Deterministic("mean", mean), pt.exp(a * x), observed=file["y"], dims="row"
        )
        pm.Poisson("count", pt.exp(a * z), observed=file["count"])
    return model


@pytest.mark.parametrize(("keep", "columns"), [([], "xzg"), (["z"], "xg"), (["g", "x"], "z")])
@pytest.mark.usefixtures("uncompiled")
def test_named_data_stay_with_several_outcomes_and_the_old_model_is_untouched(keep, columns):
    model = by_hand(FILE)
    names, logps = list(model.named_vars), model.point_logps(round_vals=9)
    linked = pms.mislinked(model, ["y", "count"], mismatch_rate=0.2, keep=keep)
    assert_same_likelihood(linked, by_hand(moved(columns)))
    assert linked.initial_point()["a"] == 0.7
    assert [each.name for each in linked.free_RVs] == ["a", "b", "u", "perm"]
    assert linked.named_vars_to_dims["perm"] == ("row",)
    pm.set_data({"x": np.zeros(N)}, model=linked)
    assert (list(model.named_vars), model.point_logps(round_vals=9)) == (names, logps)


@pytest.mark.usefixtures("uncompiled")
def test_the_prior_takes_its_arguments():
    model, options = by_hand(FILE), {"blocks": FILE["g"], "safe": [0, 1], "wrong": [2]}
    rate = pm.Beta.dist(2, 8)
    linked = pms.mislinked(model, "y", mismatch_rate=rate, false_links=True, name="p", **options)
    prior, point = pms.FalseLinks.dist(mismatch_rate=0.2, **options), linked.initial_point()
    logps = linked.point_logps(point, round_vals=9)
    assert logps["p"] == pytest.approx(pm.logp(prior, point["p"]).eval())
    assert logps["mismatch_rate"] == pytest.approx(np.log(72 * 0.2**2 * 0.8**8))
    assert rate.name is None

    linked = pms.mislinked(model, "y", mismatch_rate=pt.sigmoid(model["a"] - 2))
    prior = pms.HammingPermutation.dist(N, mismatch_rate=1 / (1 + np.exp(1.3)))
    expected = pm.logp(prior, np.arange(N)).eval()
    assert linked.point_logps(round_vals=9)["perm"] == pytest.approx(expected)


@pytest.mark.slow
def test_a_multilevel_formula_runs_under_adjust_and_pm_sample():
    rng, n = np.random.default_rng(2), 400
    file = pd.DataFrame({"x": rng.normal(size=n), "g": rng.integers(10, size=n)})
    clean = 2 * file["x"] + rng.normal(size=10)[file["g"]] + rng.normal(size=n)
    slope = np.linalg.lstsq(np.column_stack([file["x"], np.eye(10)[file["g"]]]), clean)[0][0]
    model = by_bambi("y ~ x + (1 | g)", file.assign(y=clean.to_numpy()[displace(n, 0.25, rng)]))
    with pms.mislinked(model, "y", mismatch_rate=0.25):
        fit = pms.adjust(random_seed=1, progressbar=False)
        draws = pm.sample(200, tune=200, chains=1, random_seed=1, **QUIET)["posterior"]["x"].values
    assert "mu[0]" not in fit.summary().index
    assert fit.naive["x"] < 0.85 * slope
    assert abs(fit.params["x"] - slope) < 3 * fit.standard_errors["x"] < 0.4
    assert abs(draws.mean() - slope) < 3 * draws.std() < 0.3


X, Y = FILE["x"].to_numpy(), FILE["y"].to_numpy()


def normal(mean):
    return pm.Normal("y", mean, observed=Y)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda b: normal(b * X), {"outcome": "Y"}, r"`outcome` names \['Y'\], but"),
        (lambda b: pm.Potential("y", b * X), {}, "not among the observed variables"),
        (lambda b: normal(b), {}, "differs between rows"),
        (lambda b: normal(b * X), {"keep": "b"}, "beyond what `keep` names"),
        (lambda b: (pm.Normal("c"), normal(b * X)), {"keep": "c"}, "does not depend on"),
        (lambda b: normal((b * X).cumsum()), {"keep": "b"}, "cannot be split"),
        (lambda b: normal(b * X * Y), {"keep": "b"}, "could be from either file"),
        (lambda b: pm.MvNormal("y", b * X, np.eye(N), observed=Y), {}, "no independent rows"),
        (lambda b: pm.Normal("y", b * X, observed=[Y] * N), {}, "not just its first axis"),
        (lambda b: pm.Normal("next", normal(b * X), observed=X), {}, "`next` depends on it"),
        (lambda b: normal((b * X)[pms.BlockPermutation("p", X > 0)]), {}, "through `p` already"),
        (lambda b: normal(b * X), {"name": "b"}, "Pass another `name`"),
        (lambda b: normal(b * X), {"wrong": [0]}, "needs `false_links=True`"),
        (lambda b: normal(b * X), {"mismatch_rate": pm.Beta.dist(1, 4) / 2}, "one distribution"),
    ],
)
@pytest.mark.usefixtures("uncompiled")
def test_what_cannot_be_linked_is_refused_with_the_reason(build, options, message):
    with pm.Model() as model:
        build(pm.Normal("b"))
    with pytest.raises(ValueError, match=message):
        pms.mislinked(model, **{"outcome": "y", "mismatch_rate": 0.1} | options)


def test_missing_outcomes_and_bambis_own_object_are_refused():
    with pm.Model() as model, pytest.warns(pm.exceptions.ImputationWarning):
        pm.Normal("y", pm.Normal("b") * X, observed=np.where(X > 1, np.nan, Y))
    with pytest.raises(ValueError, match="it has missing values"):
        pms.mislinked(model, "y", mismatch_rate=0.1)
    with pytest.raises(ValueError, match=r"pass `model\.backend\.model`"):
        pms.mislinked(bmb.Model("y ~ x", FILE), "y", mismatch_rate=0.1)
