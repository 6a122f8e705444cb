from itertools import combinations, product

import numpy as np
import pymc as pm
import pytest
from scipy.stats import chisquare

from pm_shuffle import ItemGraph, PairwiseCCA, StructuredCCA, cca_model, fit_structure
from tests.cca.designs import FACTORS, GRAPH, from_loadings

CROSSED = ItemGraph({"f": list("abcd"), "g": list("efac")}, [("a", "e"), ("e", "c")])
SLOPES = np.array([[1, 0.6], [-0.8, 0], [1.2, -0.5], [0.7, 0], [0, 1.1], [0, 0.9]])
SHARED = {"intercept": np.linspace(-0.5, 0.5, 6), "dependence": np.array([8.0, 4.0])}
CORR, PATTERNS = np.array([[1, 0.4], [0.4, 1]]), np.array(list(product(range(2), repeat=6)))


def mass_given(latent):
    """Give each item a factor of its own, whose value is the item's whole predictor."""
    graph = ItemGraph({item: [item] for item in CROSSED.items}, CROSSED.edges)
    dist = StructuredCCA.dist(graph, latent=latent @ SLOPES.T, slope=1, **SHARED)
    return np.exp(pm.logp(dist, PATTERNS[:, None]).eval())


@pytest.mark.usefixtures("uncompiled")
class TestWithoutSampling:
    def test_the_exact_law_adds_up_an_items_factors(self):
        latent = np.random.default_rng(0).normal(size=(3, 2))
        apart = {"slope": SLOPES[range(6), CROSSED.item_factor], "cross_slope": [0.6, -0.5]}
        for slopes in {"slope": SLOPES}, apart:
            dist = StructuredCCA.dist(CROSSED, latent=latent, **slopes, **SHARED)
            found = np.exp(pm.logp(dist, PATTERNS[:, None]).eval())
            np.testing.assert_allclose(found, mass_given(latent))

    def test_the_pairwise_law_and_its_draws_are_its_margins(self):
        nodes, weights = np.polynomial.hermite_e.hermegauss(30)
        latent = np.array(list(product(nodes, nodes))) @ np.linalg.cholesky(CORR).T
        mass = mass_given(latent) @ np.outer(weights, weights).ravel() / (2 * np.pi)
        options = {"corr": CORR, "slope": SLOPES, "calibrated": False, **SHARED}
        rows = pm.draw(PairwiseCCA.dist(CROSSED, **options, size=100_000), random_seed=0)
        counts = np.bincount(np.ravel_multi_index(rows.T, [2] * 6), minlength=64)
        assert chisquare(counts, 100_000 * mass / mass.sum()).pvalue > 1e-3
        expected = sum(
            np.log(mass[(PATTERNS[:, pair] == row[pair]).all(axis=1)].sum())
            for row in rows[:20]
            for pair in map(list, combinations(range(6), 2))
        )
        found = pm.logp(PairwiseCCA.dist(CROSSED, **options), rows[:20]).eval()
        assert found == pytest.approx(expected, rel=1e-5)

    @pytest.mark.parametrize("likelihood", ["exact", "calibrated", "raw"])
    def test_the_gradient_matches_differences(self, likelihood):
        truth = PairwiseCCA.dist(CROSSED, corr=CORR, slope=SLOPES, **SHARED, size=500)
        options = SHARED | {"observed": pm.draw(truth, random_seed=0)}
        with pm.Model() as model:
            step = pm.Flat("step", shape=3)
            options |= {"slope": 1 + step[0], "cross_slope": [0.6, -0.5] + step[1]}
            if likelihood == "exact":
                latent = np.random.default_rng(0).normal(size=(500, 2)) * (1 + step[2])
                StructuredCCA("y", CROSSED, latent=latent, **options)
            else:
                corr = CORR + step[2] * (1 - np.eye(2))
                PairwiseCCA("y", CROSSED, corr=corr, calibrated=likelihood != "raw", **options)
        function = model.compile_fn([model.logp(), model.dlogp()], point_fn=False)
        differences = [(function(h)[0] - function(-h)[0]) / 2e-5 for h in 1e-5 * np.eye(3)]
        np.testing.assert_allclose(function(np.zeros(3))[1], differences, rtol=1e-3, atol=1e-3)

    @pytest.mark.parametrize(
        ("slopes", "message"),
        [({"slope": 1}, "cross_slope"), ({"slope": np.ones((6, 2))}, "slope")],
    )
    def test_slopes_that_do_not_suit_the_graph_are_refused(self, slopes, message):
        with pytest.raises(ValueError, match=message):
            PairwiseCCA.dist(CROSSED, corr=CORR, **slopes, **SHARED)


@pytest.mark.slow
def test_the_posterior_agrees_with_the_point_fit():
    method = [("method", item) for item in "abefij"]
    graph = ItemGraph(
        FACTORS | {"method": []}, cross_loadings=[("g", "d"), *method], uncorrelated=["method"]
    )
    loadings, corr = np.zeros((12, 4)), np.eye(4)
    loadings[*graph.loadings], corr[[0, 1], [1, 0]] = [0.6] * 12 + [0.35] * 7, 0.4
    answers = from_loadings(loadings, 3000, corr=corr)[0]
    fit = fit_structure(answers, graph.replace(edges=GRAPH.edges[2:]), family="gaussian")
    with cca_model(answers, fit.graph):
        idata = pm.sample(400, tune=400, chains=1, nuts_sampler="pymc", random_seed=1)
    assert idata["sample_stats"]["diverging"].sum() == 0
    for name in "slope", "cross_slope", "dependence", "corr":
        draws = idata["posterior"][name].values[0]
        assert np.all(abs(draws.mean(axis=0) - fit.params[name]) <= draws.std(axis=0) + 1e-9)
