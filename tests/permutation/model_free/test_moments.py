"""The moment equation against enumeration, and the exact fits' comparison with it."""

import logging

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pm_shuffle as pms
from pm_shuffle.permutation.model.compiled import compile_model
from pm_shuffle.permutation.model_free.analysis import Analysis
from pm_shuffle.permutation.model_free.copula import SHARES, apparent_shares
from pm_shuffle.permutation.model_free.moments import moment_pairs, solve
from pm_shuffle.permutation.model_free.partners import Partners
from tests.permutation.models import QUIET, displace, line_model
from tests.permutation.reference import all_pairings

WORDS = "do not follow the outcome model"


def analysis_of(prior, x, y):
    with pm.Model() as model:
        pm.Normal("y", (pm.Normal("slope") * x)[prior()], observed=y)
    compiled = compile_model(model, "FAST_COMPILE")
    return Analysis(compiled, compiled.initial_point(0))


def weight_matrix(analysis, count):
    rates = analysis.structure.rates(analysis.scorer(analysis.start)[1])
    pairs = moment_pairs(Partners(analysis, count, np.random.default_rng(0)), rates)
    matrix = np.zeros((len(rates),) * 2)
    np.add.at(matrix, (np.arange(len(rates)), pairs.columns), pairs.weights)
    return matrix


@settings(max_examples=6)
@given(st.lists(st.sampled_from("ab"), min_size=6, max_size=6), st.floats(0.01, 0.35))
def test_the_weights_invert_a_hamming_priors_link_probabilities(blocks, rate):
    """Then the weighted pairs are unbiased for the right ones, whatever the data."""
    x = np.arange(6.0)
    options = {"blocks": blocks, "mismatch_rate": rate, "safe": [5]}
    analysis = analysis_of(lambda: pms.HammingPermutation("p", **options), x, x)
    pairings = all_pairings(6)
    law = np.exp(
        pm.logp(pms.HammingPermutation.dist(**options), pairings).eval(mode="FAST_COMPILE")
    )
    links = np.einsum("k,kij->ij", law, np.eye(6)[pairings])
    np.testing.assert_allclose(links.T @ weight_matrix(analysis, 6), np.eye(6), atol=1e-8)


def test_the_weights_invert_false_links_with_a_rate_for_each_row():
    rates, x = np.array([0.1, 0.5, 0.0, 0.3, 0.2]), np.arange(5.0)
    analysis = analysis_of(lambda: pms.FalseLinks("p", 5, mismatch_rate=rates), x, x)
    links = np.where(np.eye(5), 1 - rates[:, None], rates[:, None] / 4)
    np.testing.assert_allclose(links.T @ weight_matrix(analysis, 5), np.eye(5), atol=1e-8)


def test_a_few_partners_of_a_large_block_keep_both_margins():
    x = np.random.default_rng(0).normal(size=101)
    analysis = analysis_of(lambda: pms.HammingPermutation("p", 101, mismatch_rate=0.3), x, x)
    matrix = weight_matrix(analysis, 3)
    np.testing.assert_allclose([matrix.sum(axis=0), matrix.sum(axis=1)], 1, atol=1e-9)


def test_the_slopes_are_solved_for_where_the_variance_comes_out_negative():
    x = np.random.default_rng(0).normal(size=50)
    y = 2 * x + 0.1 * np.sin(
        9 * x
    )  # clean, so that taking wrong links off leaves less than nothing
    with pm.Model() as model:
        perm = pms.HammingPermutation("p", 50, mismatch_rate=0.1)
        pm.Normal("y", (pm.Flat("slope") * x)[perm], pm.HalfFlat("sigma"), observed=y)
    compiled = compile_model(model, "FAST_COMPILE")
    analysis = Analysis(compiled, compiled.initial_point(0))
    pairs = moment_pairs(Partners(analysis, 50, np.random.default_rng(0)), np.full(50, 0.1))
    found = solve(analysis, pairs, analysis.as_linked, np.zeros(2))
    slope = (pairs.weights * y * x[pairs.columns]).sum() / (x @ x)
    assert found.stepped.shape == (2, 1)
    assert analysis.point(found.place)["slope"] == pytest.approx(slope, abs=1e-3)


@pytest.mark.parametrize("rate", [0, 0.3])
def test_skew_does_not_pass_for_wrong_links_among_ranks(rate):
    rng, n = np.random.default_rng(0), 4000
    z = rng.normal(size=n)
    y = np.exp(z + 0.5 * rng.normal(size=n))[displace(n, rate, rng)]
    analysis = analysis_of(lambda: pms.HammingPermutation("p", n, mismatch_rate=0.2), z**3, y)
    found = apparent_shares(analysis, Partners(analysis, 4, rng), np.full(n, 0.2), np.zeros(1))
    assert found.logs[np.searchsorted(SHARES, rate)] > found.logs.max() - 4.5**2 / 2
    assert abs(SHARES[found.logs.argmax()] - rate) < 0.06


def counts_model(dispersed):
    rng, n = np.random.default_rng(0), 600
    x = rng.normal(size=n)
    y = rng.poisson(np.exp(1.5 + 0.3 * x) * (rng.exponential(size=n) if dispersed else 1))
    with pm.Model() as model:
        perm = pms.HammingPermutation("perm", n, mismatch_rate=0.3)
        mean = pt.exp(pm.Normal("level", 0, 5) + pm.Normal("slope", 0, 5) * pm.Data("x", x))
        pm.Poisson("y", mean[perm], observed=pm.Data("counts", y[displace(n, 0.3, rng)]))
    return model


@pytest.mark.parametrize("dispersed", [False, True])
def test_the_exact_routes_report_a_false_model_once_and_a_true_one_never(
    dispersed, caplog, tmp_path
):
    model, options = counts_model(dispersed), {"tune": 200, "chains": 2, "random_seed": 1}
    with model, caplog.at_level(logging.WARNING, "pymc"):
        trace = pm.sample(100, **options, **QUIET)
        assert caplog.text.count(WORDS) == dispersed
        pms.sample(100, **options, cores=1, progressbar=False)
        assert caplog.text.count(WORDS) == 2 * dispersed
        fit = pms.mcem(random_seed=1, tolerance=0.3, progressbar=False)
        assert caplog.text.count(WORDS) == 3 * dispersed
    trace.to_netcdf(tmp_path / "trace.nc")
    problems = [*pms.diagnose(az.from_netcdf(tmp_path / "trace.nc")).problems, *fit.problems]
    assert sum(WORDS in each for each in problems) == 2 * dispersed
    if dispersed:
        free = trace["sample_stats"]["model_free_0_slope"].values[0, 0]
        assert f"`slope` is {fit.params['slope']:.3g} here, but {free:.3g}" in fit.problems[-1]
        assert abs(free - 0.3) < 4 * pms.adjust(model, progressbar=False).standard_errors["slope"]


@pytest.mark.parametrize("strangers", [False, True])
@pytest.mark.slow
def test_blocks_too_small_to_stand_in_for_strangers_are_reported_with_the_cure(strangers):
    rng, n = np.random.default_rng(0), 1500
    x, blocks = rng.normal(size=n), np.arange(n) // 3
    others = rng.normal(size=n) if strangers else x[3 * blocks + (np.arange(n) + 1) % 3]
    y = 2 * np.where(rng.random(n) < 0.1, others, x) + rng.normal(size=n)

    def fit(**size):
        model = line_model(x, y, lambda: pms.FalseLinks("p", **size, mismatch_rate=0.1))
        return pms.mcem(model, random_seed=1, tolerance=0.3, progressbar=False)

    problems = fit(blocks=blocks).problems
    assert ["Pass wider `blocks` or none" in each for each in problems] == [True] * strangers
    if strangers:
        cured = fit(n=n)
        assert not cured.problems
        assert abs(cured.params["sigma"] - 1) < 4 * cured.standard_errors["sigma"]


@pytest.mark.usefixtures("uncompiled")
def test_a_step_built_by_hand_refits_the_model_free_estimate_only_for_new_data(monkeypatch):
    with counts_model(False) as model:
        step = pms.PermutationStep()
        before, point = step.figures["model_free_0_slope"], model.initial_point()
        with monkeypatch.context() as patch:
            patch.delattr("pm_shuffle.permutation.mcmc.step.reference_figures")
            assert step.step(point)[1][0]["model_free_0_slope"] == before
        pm.set_data({"x": -model["x"].get_value()})
        step.reset_tuning()
        assert step.step(point)[1][0]["model_free_0_slope"] == pytest.approx(-before, rel=0.05)
