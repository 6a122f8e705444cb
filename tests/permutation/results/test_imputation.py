"""Relinked copies hold no column that the draws would bias."""

import warnings

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr

import pm_shuffle as pms
from pm_shuffle.backend.compat import from_groups, groups_of
from tests.permutation.models import QUIET, as_trace, displace

N, RNG = 40, np.random.default_rng(0)
RIGHT = pd.DataFrame(
    {
        "person_id": RNG.permutation(N) * 7,
        "name": [f"n{k}" for k in range(N)],
        "x": RNG.lognormal(size=N),
        "z": RNG.permutation(N) * 100,
        "region": RNG.choice(list("cab"), N),
        "day": pd.to_datetime(RNG.integers(1000, size=N), unit="D"),
    }
)
LEFT = pd.DataFrame({"row": range(N), "y": RNG.normal(size=N), "w": RNG.normal(size=N)})
X, Z, W = RIGHT["x"].to_numpy(), RIGHT["z"].to_numpy(), LEFT["w"].to_numpy()
BOTH, DUMMIES = np.column_stack([X, Z]), pd.get_dummies(RIGHT["region"], dtype=float).to_numpy()
TRACE, IDS = as_trace([RNG.permutation(N)]), {"row", "person_id", "name"}


def model_of(mean):
    with pm.Model() as model:
        p = pms.HammingPermutation("p", N, mismatch_rate=pm.math.sigmoid(pm.Normal("a") * Z))
        pm.Normal("y", mean(pm.Normal("b"), p), observed=LEFT["y"])
    return model


@pytest.mark.parametrize(
    ("mean", "used"),
    [
        (lambda b, p: (b * X)[p], "x"),
        (lambda b, p: (b * (3 - np.log(X)).astype("float32"))[p] + b * W, "x w"),
        (lambda b, p: (pt.dot((BOTH - BOTH.mean(0)) / BOTH.std(0), pt.stack([b, b])))[p], "x z"),
        (lambda b, p: b * pm.Data("X", BOTH)[p][:, 0], "x"),
        (lambda b, p: b * pm.Data("X", BOTH)[p, 1], "z"),
        (lambda b, p: (b * pm.Data("X", BOTH)[:, 0])[p], "x"),
        (lambda b, p: (b * pm.Data("X", BOTH.T)[1])[p], "z"),
        (lambda b, p: (b * X)[p] + b * Z, "x"),
        (lambda b, p: (b * DUMMIES[:, 1:]).sum(axis=1)[p], "region"),
        (lambda b, p: (b * X + b * DUMMIES[:, 0])[p], "x"),
        (lambda b, p: pm.Normal("e", shape=3)[pt.constant(DUMMIES.argmax(1))[p]], "region"),
        (lambda b, p: (b * (RIGHT["day"] - RIGHT["day"].min()).dt.days.to_numpy())[p], "day"),
    ],
)
def test_the_columns_that_a_model_used(mean, used, caplog):
    [copy] = pms.relink(TRACE, LEFT, RIGHT, 1, model=model_of(mean))
    assert set(copy) == IDS | {"y", *used.split()}
    for name in {*LEFT, *RIGHT} - set(copy):
        assert repr(name) in caplog.text


def test_where_the_columns_are_read_from():
    with pytest.raises(ValueError, match=r"does not say.*`model=`"):
        pms.relink(TRACE, LEFT, RIGHT, 1)
    with model_of(lambda b, p: (b * X)[p]):
        assert set(pms.relink(TRACE, LEFT, RIGHT, 1)[0]) == IDS | {"x", "y"}
        assert set(pms.relink(TRACE, LEFT, RIGHT, 1, keep="z")[0]) == IDS | {"x", "y", "z"}
    data = {"constant_data": xr.Dataset({"X": ("i", X)}), "observed_data": LEFT[["y"]].to_xarray()}
    trace = from_groups(groups_of(TRACE) | data)
    assert set(pms.relink(trace, LEFT, RIGHT, 1)[0]) == IDS | {"x", "y"}
    assert set(pms.relink(TRACE, LEFT, RIGHT, 1, keep=["x", "y"])[0]) == IDS | {"x", "y"}
    assert set(pms.relink(TRACE, LEFT, RIGHT, 1, keep=True)[0]) == {*LEFT, *RIGHT}
    with pytest.raises(ValueError, match="match none"):
        pms.relink(TRACE, LEFT, RIGHT, 1, model=model_of(lambda b, p: (b * np.sin(9 * X))[p]))
    with pytest.raises(ValueError, match=r"`keep` has \['q'\]"):
        pms.relink(TRACE, LEFT, RIGHT, 1, keep=["q"])
    with pytest.raises(ValueError, match="not a pairing of `model`"):
        pms.relink(TRACE, LEFT, RIGHT, 1, model=pm.Model())


def test_blocks_and_stand_ins():
    regions = RIGHT.groupby("region").indices.values()
    pairing = np.arange(N)
    for rows in regions:
        pairing[rows] = np.roll(rows, 1)
    with model_of(lambda b, p: (b * X)[p]):
        assert "region" in pms.relink(as_trace([pairing]), LEFT, RIGHT, 1)[0]
        trace = as_trace([np.arange(N).clip(1)], unmatched_value=N, false_links=True)
        [copy] = pms.relink(trace, LEFT, RIGHT, 1)
    np.testing.assert_array_equal(copy["x"], [np.nan, *X[1:]])


def test_an_omitted_covariate_is_left_out_of_a_saved_trace(tmp_path, caplog):
    rng, n = np.random.default_rng(1), 2000
    right = pd.DataFrame({"x": rng.normal(size=n), "z": rng.normal(size=n)})
    true = right.iloc[displace(n, 0.2, rng)].to_numpy()
    left = pd.DataFrame({"y": true.sum(axis=1), "other": true[:, 0]}) + rng.normal(size=(n, 2))
    with pm.Model():
        perm = pms.HammingPermutation("perm", n, mismatch_rate=0.2)
        mean = pm.Normal("slope") * right["x"].to_numpy()
        pm.Normal("y", mean[perm], pm.HalfNormal("sigma"), observed=left["y"])
        trace = pm.sample(100, tune=100, chains=1, random_seed=1, **QUIET)
    trace.to_netcdf(str(tmp_path / "t.nc"))
    trace = az.from_netcdf(str(tmp_path / "t.nc"))

    def pooled(files, x, y):
        return np.mean([np.polyfit(each[x], each[y], 1)[0] for each in files])

    copies = pms.relink(trace, left, right, 20)
    assert list(copies[0]) == ["y", "x"]
    assert "['other'] of `left` and ['z'] of `right`" in caplog.text
    assert pooled(copies, "x", "y") == pytest.approx(1, abs=4 * 0.045)  # its standard error
    insisted, naive = pms.relink(trace, left, right, 20, keep=True), [left.join(right)]
    for pair in [("z", "y"), ("x", "other")]:
        assert pooled(insisted, *pair) < pooled(naive, *pair) - 0.05


def test_the_columns_of_a_model_in_pymc_dims():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*experimental")
        import pymc.dims as pmd
    with pm.Model(coords={"row": range(N), "term": ["x", "z"]}):
        p = pmd.as_xtensor(pms.HammingPermutation("p", N, mismatch_rate=0.1), dims=("row",))
        mean = pmd.Normal("b") * pmd.Data("X", BOTH, dims=("row", "term")).isel(term=0)
        y = pmd.as_xtensor(LEFT["y"].to_numpy(), dims=("row",))
        pmd.Normal("y", mean.isel(row=p), 1, observed=y)
        assert set(pms.relink(TRACE, LEFT, RIGHT, 1)[0]) == IDS | {"x", "y"}
