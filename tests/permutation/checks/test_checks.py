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
from pm_shuffle.backend.compat import from_groups, groups_of
from pm_shuffle.permutation.checks import leave_one_out
from tests.permutation.models import QUIET, displace, shuffled_line
from tests.permutation.reference import all_pairings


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


def test_chains_in_different_modes_are_ranked_by_their_density():
    """The modes are alike but for their weights, whose log ratio is 10."""
    with pm.Model():
        pms.BlockPermutation("perm", [0, 0, 1, 1])
        pm.NormalMixture("x", special.softmax([0, 10]), [-500, 500], 1)
        starts = [{"x": x} for x in (-500.0, 500.0, -500.0)]
        trace = pm.sample(300, tune=100, chains=3, initvals=starts, random_seed=1, **QUIET)
    [problem] = [each for each in pms.diagnose(trace).problems if "different modes" in each]
    densities = np.array(problem.split(" are ")[1].rstrip(".").split(", "), float)
    np.testing.assert_allclose(densities - densities[0], [0, 10, 0], atol=1)  # they are rounded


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


def pointwise(prior, scores, x, y):
    with pm.Model() as model:
        perm = prior("perm", scores)
        pm.Normal("y", (pm.Normal("slope") * x)[perm], observed=y)
    trace = one_draw(model, perm.owner.op.structure.reference, slope=1.3)
    return pms.compute_log_likelihood(trace, model, progressbar=False)["log_likelihood"]["y"][0, 0]


def left_out(total, scores, x, y):
    """Each row's density given the others, from a function that sums over pairings."""
    prior, density = np.exp(scores), stats.norm.pdf(y[:, None], 1.3 * x)
    without = [total(prior * np.where(row[:, None], 1, density)) for row in np.eye(len(y))]
    return np.log(total(prior * density) / without)


@pytest.mark.parametrize("m", [None, 4])
def test_the_pointwise_density_sums_out_the_pairing(m):
    rng, n = np.random.default_rng(0), 5 if m else 7
    scores, x = rng.normal(size=(n, m or n)), rng.normal(size=m + 1 if m else n)
    y, pairings = rng.normal(size=n), all_pairings(n, m)
    found = pointwise(pms.Matching if m else pms.Permutation, scores, x, y)

    def total(weights):
        return weights[np.arange(n), pairings].prod(axis=1).sum()

    expected = left_out(total, np.pad(scores, [(0, 0), (0, bool(m) * 1)]), x, y)
    np.testing.assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize("mean", [1, 6])
def test_belief_propagation_is_exact_on_a_tree(mean, monkeypatch):
    """Row k may take column k or k + 1, so that the pairs form one path of 121 records."""
    rng, n = np.random.default_rng(0), 60
    allowed = np.eye(n, n + 1) + np.eye(n, n + 1, 1) > 0
    scores = np.where(allowed, rng.normal(mean, 1, allowed.shape), -np.inf)
    x, y = rng.normal(size=n + 2), rng.normal(size=n)

    def total(weights):
        free, taken = 1.0, 0.0  # by the state of the next column
        for k, row in enumerate(weights):
            free, taken = free * row[k] + (free + taken) * row[-1], (free + taken) * row[k + 1]
        return free + taken

    expected = left_out(total, np.pad(scores, [(0, 0), (0, 1)]), x, y)
    found = pointwise(pms.Matching, scores, x, y)
    np.testing.assert_allclose(found, expected, atol=2 * leave_one_out.SETTLED)
    monkeypatch.setattr(leave_one_out, "SETTLED", 0.0)
    np.testing.assert_allclose(pointwise(pms.Matching, scores, x, y), expected, atol=1e-9)


@pytest.mark.parametrize(("diagonal", "mean_error"), [(0, 0.025), (3, 0.09)])
def test_belief_propagation_is_close_on_a_small_dense_table(diagonal, mean_error):
    """Its worst case is few displaced rows, whose short cycles it cannot see."""
    rng, n = np.random.default_rng(0), 16
    scores, x = rng.normal(size=(n, n)) + diagonal * np.eye(n), rng.normal(size=n)
    y = rng.normal(1.3 * x)
    signs = 1 - 2 * (np.arange(2 ** (n - 1))[:, None] >> np.arange(n) & 1)

    def total(weights):  # Glynn's formula for the permanent, up to a factor
        return signs.prod(axis=1) @ (signs @ weights.T).prod(axis=1)

    errors = abs(pointwise(pms.Permutation, scores, x, y) - left_out(total, scores, x, y))
    assert errors.mean() < mean_error


def test_belief_propagation_is_closer_on_a_larger_file():
    """With two kinds of column, the sum needs only how many of each are pooled, and taken."""
    rng, n = np.random.default_rng(0), 48
    kind = np.arange(n) % 2
    x, scores = kind - 0.5, 3 * np.eye(n)
    y = rng.normal(1.3 * x[displace(n, 0.5, rng)])

    def total(weights):
        ways = np.zeros((n // 2 + 1, n // 2 + 1, n + 1))
        ways[0, 0, 0] = 1
        for k, row in enumerate(weights):
            pooled, other = np.roll(ways, 1, kind[k]), row[[2, 3] if k < 2 else [0, 1]]
            ways = ways * (row[k] - other[kind[k]]) + other[1] * pooled
            ways += other[0] * np.roll(pooled, 1, 2)
        orders = special.factorial(np.arange(n // 2 + 1))
        return np.einsum("aba,a,b", ways[..., : n // 2 + 1], orders, orders)

    errors = abs(pointwise(pms.Permutation, scores, x, y) - left_out(total, scores, x, y))
    assert errors.max() < 0.03


@pytest.mark.slow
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
