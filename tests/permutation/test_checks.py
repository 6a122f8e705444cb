"""The diagnostics, the misfit check, the pointwise log-likelihood and the plots."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import special, stats

import pm_shuffle as pms
from pm_shuffle.permutation.arrays import leave_one_out
from pm_shuffle.permutation.traces import from_groups, groups_of
from tests.permutation.models import QUIET, displace, shuffled_line
from tests.permutation.reference import all_pairings, log_weights


def still_trace(change):
    rng = np.random.default_rng(0)
    drawn, slope = np.tile(np.arange(30), (4, 1000, 1)), rng.normal(size=(4, 1000))
    drawn[0, 500:510, :2] = [1, 0]
    change(drawn, slope)
    dims = ("chain", "draw")
    return from_groups(
        {"posterior": xr.Dataset({"p": ((*dims, "row"), drawn), "slope": (dims, slope)})}
    )


def test_nearly_constant_entries_raise_no_alarm_and_hide_none():
    assert pms.diagnose(still_trace(lambda drawn, slope: None)).ok
    [problem] = pms.diagnose(still_trace(lambda drawn, slope: np.add.at(slope, 0, 9))).problems[:1]
    assert "different modes" in problem or "R-hat" in problem
    assert "`slope`" in problem


def test_chains_that_hold_other_links_are_reported():
    def change(drawn, slope):
        drawn[:2, :, 5:7], drawn[2:, :, 7:9] = [6, 5], [8, 7]

    assert "different modes" in pms.diagnose(still_trace(change)).problems[0]


def test_chains_in_different_modes_are_ranked_by_their_density(line):
    groups = groups_of(line["trace"])
    groups["posterior"] = groups["posterior"].assign(slope=lambda x: x.slope + x.chain)
    first, _ = pms.diagnose(from_groups(groups)).problems[0].split(" are ")[1].split(", ")
    logp = line["model"].compile_logp(mode="FAST_COMPILE")
    drawn = line["trace"]["posterior"].isel(chain=0, draw=-1)
    point = {"slope": drawn.slope, "perm": drawn.perm, "sigma_log__": np.log(drawn.sigma)}
    point["rate_logodds__"] = special.logit(drawn.rate)
    assert float(first) == pytest.approx(logp({k: x.values for k, x in point.items()}), rel=0.5)


def test_a_healthy_trace_has_no_modes(line):
    assert pms.diagnose(line["trace"]).table["r_hat"].max() < 1.05


@pytest.mark.parametrize("case", ["overdispersed", "t errors", "shuffled"])
def test_misfit_is_told_from_mismatch(case):
    rng, n = np.random.default_rng(0), 3000
    x = rng.normal(size=n)
    with pm.Model():
        perm = pms.HammingPermutation("perm", n, mismatch_rate=pm.Beta("rate", 1, 4))
        mean = (pm.Normal("a", 0, 5) + pm.Normal("b", 0, 5) * x)[perm]
        if case == "t errors":
            pm.Normal("y", mean, pm.HalfNormal("sigma", 5), observed=3 * x + rng.standard_t(3, n))
        else:
            spread = rng.gamma(3, 1 / 3, n) if case == "overdispersed" else 1
            counts = rng.poisson(np.exp(2 + x) * spread)[
                displace(n, 0.2 * (case == "shuffled"), rng)
            ]
            pm.Poisson("y", pt.exp(mean), observed=counts)
        check = pms.check_misfit(pms.mcem(random_seed=1, progressbar=False))
    assert check.displaced > 0.03 * n
    assert check.misfit == (case != "shuffled")


def one_draw(model, pairing, **values):
    variables = {name: (("chain", "draw"), [[value]]) for name, value in values.items()}
    variables["perm"] = ("chain", "draw", "row"), [[pairing]]
    posterior = xr.Dataset(variables, {"chain": [0], "draw": [0]})
    facts = {
        "perm_unmatched_value": (
            ("chain", "draw"),
            [[model["perm"].owner.op.structure.scores.unmatched]],
        )
    }
    return from_groups({"posterior": posterior, "sample_stats": xr.Dataset(facts)})


@pytest.mark.parametrize("m", [None, 4])
@pytest.mark.parametrize(("most_exact", "tolerance"), [(10, 1e-9), (0, 0.2)])
def test_the_pointwise_density_sums_out_the_pairing(m, most_exact, tolerance, monkeypatch):
    monkeypatch.setattr(leave_one_out, "MOST_EXACT", most_exact)
    rng, n = np.random.default_rng(0), 5 if m else 7
    scores, x, y = (
        rng.normal(size=(n, m or n)),
        rng.normal(size=m + 1 if m else n),
        rng.normal(size=n),
    )
    with pm.Model() as model:
        perm = (pms.Matching if m else pms.Permutation)("perm", scores)
        pm.Normal("y", (pm.Normal("slope") * x)[perm], observed=y)
    pairings = all_pairings(n, m)
    trace = pms.compute_log_likelihood(
        one_draw(model, pairings[0], slope=1.3), model, progressbar=False
    )
    rows = stats.norm.logpdf(y, 1.3 * x[pairings])
    joint = (log_weights(pairings, np.pad(scores, [(0, 0), (0, 1)])) + rows.sum(axis=1))[:, None]
    expected = special.logsumexp(joint) - special.logsumexp(joint - rows, axis=0)
    np.testing.assert_allclose(trace["log_likelihood"]["y"][0, 0], expected, atol=tolerance)


def test_loo_agrees_with_refits():
    """Each refit is exact: a sum over the orders of each block, on a grid of slopes."""
    x, y, _ = shuffled_line(24, rate=0, noise=0.5)
    y = np.random.default_rng(1).permuted(y.reshape(6, 4), axis=1).ravel()
    with pm.Model() as model:
        perm = pms.BlockPermutation("perm", np.arange(24) // 4)
        pm.Normal("y", (pm.Normal("slope", 3, 1) * x)[perm], 0.5, observed=y)
        trace = pms.sample(
            1000, chains=2, random_seed=1, idata_kwargs={"log_likelihood": True}, **QUIET
        )
    grid = np.linspace(0, 6, 601)
    means = grid[:, None, None, None] * x.reshape(6, 4)[:, all_pairings(4)]
    rows = stats.norm.logpdf(y.reshape(6, 1, 4), means, 0.5)

    def evidence(kept):
        blocks = special.logsumexp((rows * kept.reshape(6, 1, 4)).sum(axis=3), axis=2)
        return special.logsumexp(blocks.sum(axis=1) + stats.norm.logpdf(grid, 3))

    refits = np.array([evidence(np.ones(24)) - evidence(1 - each) for each in np.eye(24)])
    loo = az.loo(trace, pointwise=True)
    np.testing.assert_allclose(
        getattr(loo, "elpd_i", None) if hasattr(loo, "elpd_i") else loo.loo_i, refits, atol=0.15
    )
    groups = {name: each for name, each in groups_of(trace).items() if name != "log_likelihood"}
    conditional = pm.compute_log_likelihood(from_groups(groups), model=model, progressbar=False)
    assert conditional["log_likelihood"]["y"].mean(("chain", "draw")).sum() > refits.sum() + 2


def test_a_potential_has_no_pointwise_density():
    with pm.Model() as model:
        perm = pms.BlockPermutation("perm", [0, 0])
        pm.Potential("own", pt.constant([1.0, 2.0])[perm] * [3, 4])
    with pytest.raises(ValueError, match="affects `own`"):
        pms.compute_log_likelihood(one_draw(model, [0, 1]), model)


def test_plots_show_the_results(line):
    trace, residuals = line["trace"], line["y"] - 3 * line["x"]
    image = pms.plot_links(trace)[0].images[0].get_array()
    np.testing.assert_allclose(image.filled(0), pms.match_probabilities(trace).toarray())
    points = pms.plot_mismatch(trace, residuals).collections[0].get_offsets()
    np.testing.assert_allclose(points.T, [residuals, pms.mismatch_probabilities(trace)])
    prior = pms.mismatch_distribution(200, mismatch_rate=0.2)
    for patch in pms.plot_mismatch_count(trace, prior=prior).patches:
        heights, edges, _ = patch.get_data()
        assert heights @ np.diff(edges) == pytest.approx(1, abs=1e-3)
    plt.close("all")


def test_the_history_keeps_names_as_text():
    x, y, _ = shuffled_line(50)
    with pm.Model(coords={"term": ["$\\oops$"]}):
        perm = pms.HammingPermutation("perm", 50, mismatch_rate=0.2)
        pm.Normal("y", (pm.Normal("_b", 0, 5, dims="term")[0] * x)[perm], observed=y)
        left, _ = pms.plot_history(pms.mcem(random_seed=1, progressbar=False))
    left.figure.canvas.draw()
    assert [text.get_text() for text in left.get_legend().get_texts()] == ["_b[$\\oops$]"]
    plt.close("all")
