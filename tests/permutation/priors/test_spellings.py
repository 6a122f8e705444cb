"""PyMC's other ways to write and change a model."""

import warnings

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pm_shuffle as pms
from pm_shuffle.permutation.model.compiled import compile_model
from tests.permutation.models import QUIET, line_model, shuffled_line

X, Y, ORDER = np.array([0.0, 1, 4]), np.array([1.0, 0, 3]), np.array([1, 0, 2], np.int64)


def small_model(**options):
    with pm.Model() as model:
        perm = pms.BlockPermutation("perm", [0, 0, 0], **options)
        pm.Normal("y", (pm.Normal("slope") * X)[perm], observed=Y)
    return model


@pytest.mark.parametrize("change", [pm.observe, pm.do])
@pytest.mark.parametrize("kind", [np.array, np.uint8, np.float64, list, pm.math.as_tensor])
def test_a_pairing_of_any_integers_can_be_observed_or_imposed(change, kind):
    model = change(small_model(), {"perm": kind(ORDER)})
    found = model.compile_logp(model["y"], mode="FAST_COMPILE")({"slope": 2.0})
    assert found == pytest.approx(stats.norm.logpdf(Y, 2 * X[ORDER]).sum())


def test_an_int64_pairing_is_an_initial_value():
    assert small_model(initval=ORDER).initial_point()["perm"].tolist() == ORDER.tolist()


@pytest.mark.parametrize("value", [[1.5, 0, 2], [2**32 + 1, 0, 2]])
def test_a_pairing_is_never_truncated(value):
    with pytest.raises(ValueError, match="row numbers"):
        pm.do(small_model(), {"perm": np.array(value)})


def test_a_rate_of_zero_is_the_plain_fit():
    x, y, _ = shuffled_line(30)
    with pm.Model():
        perm = pms.HammingPermutation("perm", 30, mismatch_rate=0)
        pm.Normal("y", (pm.Normal("slope", 0, 5) * x)[perm], observed=y)
        trace = pms.sample(20, tune=20, chains=1, random_seed=1, **QUIET)
        fit = pms.mcem(random_seed=1, progressbar=False)
    assert not pms.mismatch_probabilities(trace).any()
    assert fit.params["slope"] == pytest.approx(x @ y / (x @ x + 1 / 25), rel=1e-4)


def test_a_model_in_pymc_dims_is_the_same_model():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*experimental")
        import pymc.dims as pmd
    x, y, _ = shuffled_line(200)
    with pm.Model(coords={"row": range(200)}) as model:
        slope, sigma = pmd.Normal("slope", 0, 5), pmd.HalfNormal("sigma", 5)
        perm = pms.HammingPermutation("perm", 200, mismatch_rate=pmd.Beta("rate", 1, 4), dims="row")
        mean = pmd.Deterministic("mean", slope * pmd.Data("x", x, dims="row"))
        mean = mean.isel(row=pmd.as_xtensor(perm, dims=("row",)))
        pmd.Normal("y", mean, sigma, observed=pmd.as_xtensor(y, dims=("row",)))
        trace = pms.sample(
            200, tune=200, chains=1, random_seed=1, idata_kwargs={"log_likelihood": True}, **QUIET
        )
    assert compile_model(model).conditionals["perm"].why_slow is None
    found, plain = (
        pms.mcem(m, random_seed=1, progressbar=False) for m in (model, line_model(x, y))
    )
    for name, error in plain.standard_errors.items():
        if name in found.params:
            assert found.params[name] == pytest.approx(plain.params[name], abs=0.5 * error)
    adjusted = pms.adjust(model, random_seed=1, progressbar=False)
    assert abs(adjusted.params["slope"] - plain.params["slope"]) < adjusted.standard_errors["slope"]
    slopes = trace["posterior"]["slope"]
    assert abs(slopes.mean() - plain.params["slope"]) < slopes.std()
