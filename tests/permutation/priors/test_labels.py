"""Labelled arguments of the priors are matched by label, or refused."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import sparse, special

import pm_shuffle as pms
from tests.permutation.reference import all_pairings

REGIONS = ["west", "west", "east", "east"]
RATES = pd.Series({"west": 0.1, "east": 0.6})
HAMMING = pms.HammingPermutation


def law(prior, pairings):
    return np.exp(pm.logp(prior, pairings).eval(mode="FAST_COMPILE"))


def shares(prior):
    pairings = all_pairings(prior.type.shape[0])
    return law(prior, pairings) @ (pairings != np.arange(pairings.shape[1]))


def by_region(values, dims="region"):
    return pm.Data("values", np.asarray(values), dims=dims)


@pytest.mark.parametrize(
    ("blocks", "rate"),
    [
        (REGIONS, lambda: RATES),
        (REGIONS, lambda: {**RATES, "north": 0.3, "south": 0.2}),
        (REGIONS, lambda: xr.DataArray(RATES)),
        (REGIONS, lambda: by_region(RATES)),
        (REGIONS, lambda: pt.sigmoid(0.5 + by_region(special.logit(RATES) - 0.5))),
        (REGIONS, lambda: by_region(np.diag(RATES), ("region", None)) @ np.ones(2)),
        (REGIONS, lambda: by_region(RATES)[::-1]),
        (REGIONS, lambda: by_region([0.3, 0.1, 0.6], "wider")),
        ([0, 0, 1, 1], lambda: by_region(RATES)),
        (pl.Series(REGIONS, dtype=pl.Categorical), lambda: pl.Series([0.6, 0.1])),
        (pa.table({"region": REGIONS}), lambda: pa.chunked_array([[0.1, 0.1], [0.6, 0.6]])),
        (pl.DataFrame({"region": REGIONS, "day": 1}), lambda: {("west", 1): 0.1, ("east", 1): 0.6}),
    ],
)
def test_each_block_gets_its_own_rate(blocks, rate):
    with pm.Model(coords={"region": ["west", "east"], "wider": ["north", "west", "east"]}):
        prior = HAMMING.dist(blocks=blocks, mismatch_rate=rate())
    np.testing.assert_allclose(shares(prior), [0.1, 0.1, 0.6, 0.6])


def test_a_learned_rate_follows_its_dims():
    with pm.Model(coords={"region": ["west", "east"]}) as model:
        rate = pm.Beta("rate", 1, 1, dims="region")
        perm = HAMMING("perm", blocks=REGIONS, mismatch_rate=rate)
    point = {"rate_logodds__": special.logit(RATES.to_numpy()), "perm": np.array([1, 0, 2, 3])}
    assert model.compile_logp(perm, mode="FAST_COMPILE")(point) == pytest.approx(np.log(0.1 * 0.4))


ROWS = pd.Series(REGIONS, list("abcd"))
SQUARE = pd.DataFrame(np.eye(4), list("abcd"), list("abcd"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gamma": RATES.rename({"west": "West"})}, "no entry for block 'west'"),
        ({"gamma": RATES[["west"]]}, "no entry for block 'east'"),
        ({"gamma": RATES[["west", "east", "west"]]}, "'west' twice"),
        ({"gamma": pd.Series([1.0, 2.0]), "blocks": [1, 1, 2, 2]}, "no entry for block 2"),
        ({"gamma": pd.Series([1.0, 2.0, 3.0]), "blocks": None, "n": 4}, "shape"),
        ({"gamma": pd.Series(1.0, list("abcx"))}, "'d' in `blocks`, but 'x' in `gamma`"),
        ({"gamma": pd.Series(1.0, list("bacd"))}, "Row 0 is labelled 'a'"),
        ({"safe": pd.Series(False, list("abdc"))}, "'d' in `safe`"),
        ({"blocks": [ROWS, ROWS[::-1]]}, r"'d' in `blocks\[1\]`"),
        ({"dims": "backwards"}, "'d' in `dims`"),
        ({"blocks": [7, "7", 8, 8]}, "7 as text and as a number"),
    ],
)
def test_labels_that_disagree_are_named(options, message):
    with pm.Model(coords={"backwards": list("dcba")}), pytest.raises(ValueError, match=message):
        HAMMING("perm", **{"blocks": ROWS, "gamma": 1.0} | options)


def test_coords_that_lack_a_block_are_named():
    with pm.Model(coords={"region": ["West", "East"]}), pytest.raises(ValueError, match="'east'"):
        HAMMING("perm", blocks=REGIONS, mismatch_rate=pm.Beta("rate", 1, 4, dims="region"))


def test_a_table_of_scores_keeps_its_order():
    with pm.Model(coords={"row": list("abcd")}):
        pms.Permutation("in order", SQUARE, dims="row")
        with pytest.raises(ValueError, match=r"'d' in `scores\.columns`"):
            pms.Permutation("perm", SQUARE.iloc[:, ::-1])
        with pytest.raises(ValueError, match="0 in `distance`"):
            pms.BandedPermutation("perm", 4, 1, scores=pd.Series({1: -1.0, 0: 0.0}))
        with pytest.raises(ValueError, match="'a' in `dims`"):
            pms.Matching("match", SQUARE.iloc[::-1], dims="row")


@pytest.mark.parametrize("kind", ["coo", "csr", "csc", "lil", "dok"])
def test_a_stored_zero_is_a_score(kind):
    table = sparse.coo_array(([0.0, 0.0], ([0, 1], [1, 0]))).asformat(kind)
    assert law(pms.Permutation.dist(table), [1, 0]) == 1


@pytest.mark.parametrize(
    "table",
    [
        sparse.diags_array([-1.0, 0.0, -1.0], offsets=[-1, 0, 1], shape=(4, 4)),
        sparse.bsr_array(np.eye(4), blocksize=(2, 2)),
    ],
)
def test_zeros_that_may_be_padding_are_refused(table):
    with pytest.raises(ValueError, match=f"{table.format.upper()} format"):
        pms.Matching.dist(table)


@pytest.mark.parametrize(
    "rates",
    [[0.1] * 7, [0.01, 0.19, 0.28, 0.01, 0.01, 0.9, 0.3], [1e-6, 1e-8, 0.99, 0.9, 0.999, 0.5, 0.0]],
)
@pytest.mark.parametrize("blocks", [[0, 0, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 0, 0]])
def test_rates_by_row_give_each_block_its_mean(rates, blocks):
    for given in (np.array(rates), pytensor.shared(np.array(rates))):
        found = shares(HAMMING.dist(blocks=blocks, mismatch_rate=given))
        np.testing.assert_allclose(np.bincount(blocks, found), np.bincount(blocks, rates), 1e-5)


@pytest.mark.parametrize("size", [2, 5, 300])
def test_the_gradient_in_rates_by_row_matches_differences(size):
    rng, rate = np.random.default_rng(0), pt.tensor(dtype="float64", shape=(600,))
    logp = pm.logp(HAMMING.dist(blocks=np.arange(600) // size, mismatch_rate=rate), np.arange(600))
    both = pytensor.function([rate], [logp, pytensor.grad(logp, rate)], mode="FAST_COMPILE")
    at, step = rng.uniform(0.01, 0.3, 600), 1e-5 * rng.normal(size=600)
    difference = (both(at + step)[0] - both(at - step)[0]) / 2
    assert both(at)[1] @ step == pytest.approx(difference, rel=1e-3)


def test_a_large_block_with_few_mismatches_has_its_mean():
    rates = np.random.default_rng(0).exponential(0.002, 500)
    drawn = pm.draw(
        HAMMING.dist(500, mismatch_rate=rates, size=20_000), random_seed=0, mode="FAST_COMPILE"
    )
    counts = (drawn != np.arange(500)).sum(axis=1)
    assert abs(counts.mean() - rates.sum()) < 4.5 * counts.std() / 20_000**0.5
