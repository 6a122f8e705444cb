from itertools import combinations

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from pm_shuffle.cca.embedding.scores import factor_scores
from pm_shuffle.cca.families.correlation import draw_correlated
from pm_shuffle.cca.laws.draws import draw_answers
from pm_shuffle.cca.laws.parameters import Parameters
from tests.cca.reference import numbered_graph, row_logp

EDGES = [(0, 1), (2, 1), (0, 4), (3, 4)]
SLOPE = np.array([1.0, -0.8, 1.3, 0.7, 1.1, 0.9])
CUTPOINTS = np.array([[0.3, np.inf], [-0.5, 0.6], [0, np.inf]] * 2)
DEPENDENCE = {"frank": np.array([12, -6, 8, 3.0]), "gaussian": np.array([0.5, -0.4, 0.4, 0.3])}


def model(n_factors, family="frank", edges=EDGES):
    graph = numbered_graph(6, edges, reversed=[1], n_factors=n_factors)
    corr = 0.4 + 0.6 * np.eye(n_factors)
    dependence = DEPENDENCE[family][: len(edges)]
    return graph.with_family(family), Parameters(corr, SLOPE, CUTPOINTS, dependence)


def simulate(n_rows, graph, parameters):
    rng = np.random.default_rng(0)
    latent = draw_correlated(rng, n_rows, parameters.corr)
    return draw_answers(rng, graph, latent, *parameters[1:]), latent


@pytest.mark.parametrize(
    ("n_factors", "family", "edges", "tolerance"),
    [
        (1, "frank", EDGES, 0.005),
        (2, "frank", EDGES, 0.005),
        (2, "frank", [], 0.005),
        (4, "frank", EDGES, 0.04),
        (2, "gaussian", EDGES, 0.02),
    ],
)
def test_exact_scores_are_the_moments_of_respondents_with_those_answers(
    n_factors, family, edges, tolerance
):
    parameters = model(n_factors, family, edges)
    codes, latent = simulate(400_000, *parameters)
    codes[::3, 4] = -1
    mean, sd, method = factor_scores(codes, *parameters)
    assert method == "exact"
    pattern = (codes + 1) @ 4 ** np.arange(6)
    for common in np.flatnonzero(np.bincount(pattern) > 2000):
        z = ((latent - mean) / sd)[pattern == common]
        assert np.abs(z.mean(axis=0)).max() < tolerance + 4.5 / np.sqrt(len(z))
        assert np.abs(z.std(axis=0) - 1).max() < tolerance + 4.5 / np.sqrt(2 * len(z))


@pytest.mark.parametrize("crossed", [[], [0.6]])
def test_composite_scores_maximise_the_sum_over_pairs(crossed):
    graph, given = model(3)
    graph = graph.replace(cross_loadings=[(list(graph.factors)[2], "q1")] * len(crossed))
    given = given._replace(slope=np.append(SLOPE, crossed))
    slopes, corr = np.zeros((6, 3)), given.corr
    slopes[*graph.loadings] = given.slope
    # The reference takes one factor an item, so each item's predictor is a factor of its own.
    apart = numbered_graph(6, EDGES, reversed=[1], n_factors=6)
    row = np.array([1, 2, 0, -1, 0, 1])

    def objective(x):
        total = 0.0
        for pair in map(list, combinations(np.flatnonzero(row >= 0), 2)):
            answers = np.where(np.isin(range(6), pair), row, -1)
            own = np.flatnonzero(slopes[pair].any(axis=0))
            total += float(row_logp(apart, answers, slopes @ x, np.ones(6), *given[2:], digits=30))
            total += multivariate_normal.logpdf(x[own], cov=corr[np.ix_(own, own)])
        return total

    mode = factor_scores(row[None], graph, given, method="composite")[0][0]
    for step in 1e-3 * np.vstack([np.eye(3), -np.eye(3)]):
        assert objective(mode + step) < objective(mode)


@pytest.mark.parametrize("family", DEPENDENCE)
def test_composite_sd_is_the_typical_error(family):
    parameters = model(2, family)
    codes, latent = simulate(50_000, *parameters)
    codes[::2, 3:] = -1
    score, sd, _ = factor_scores(codes, *parameters, method="composite")
    assert np.mean(((score - latent) / sd) ** 2) == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize("method", ["exact", "composite"])
def test_one_row_no_rows_and_a_blank_row(method):
    parameters = model(4)
    codes = simulate(300, *parameters)[0]
    codes[0] = -1
    mean, sd, _ = factor_scores(codes, *parameters, method=method)
    np.testing.assert_allclose([mean[0], sd[0] - 1], 0, atol=1e-9)
    alone = factor_scores(codes[7:8], *parameters, method=method)
    np.testing.assert_allclose(alone[:2], [mean[7:8], sd[7:8]], atol=1e-9)
    assert factor_scores(codes[:0], *parameters, method=method)[0].shape == (0, 4)


def test_a_wide_graph_gets_the_scores_of_normal_residuals():
    graph, rng = numbered_graph(12, combinations(range(12), 2)), np.random.default_rng(0)
    parameters = Parameters(np.eye(2), np.ones(12), np.zeros((12, 1)), [5] * 66)
    latent = rng.normal(size=(4000, 2))
    arguments = draw_answers(rng, graph, latent, *parameters[1:]), graph, parameters
    score, sd, method = factor_scores(*arguments)
    assert method == "normal"
    # The mean square of 8,000 standard normals has the standard error 0.016.
    assert np.mean(((score - latent) / sd) ** 2) == pytest.approx(1, abs=0.08)
    composite = factor_scores(*arguments, method="composite")[0]
    assert np.mean((score - latent) ** 2) < np.mean((composite - latent) ** 2)
    with pytest.raises(ValueError, match="method='auto'"):
        factor_scores(*arguments, method="exact")
