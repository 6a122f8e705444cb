"""Small questionnaires with known graphs."""

from string import ascii_lowercase

import numpy as np
import pandas as pd

from pm_shuffle import ItemGraph
from pm_shuffle.cca.families.correlation import draw_correlated
from pm_shuffle.cca.laws.draws import draw_answers
from pm_shuffle.cca.pairs.fit import fit_graph
from pm_shuffle.cca.pairs.statistics import PairStatistics
from pm_shuffle.cca.search.problem import Problem

FACTORS = {"f": list("abcd"), "g": list("efgh"), "h": list("ijkl")}
GRAPH = ItemGraph(FACTORS, [("a", "e"), ("a", "i"), ("c", "g"), ("h", "l")])
CORR = np.array([[1, 0.4, 0.3], [0.4, 1, 0.5], [0.3, 0.5, 1]])
SLOPE = np.array([1.0, 0.8, 1.3, 0.9, 0.9, 1.1, 1.2, 1.0, 0.8, 1.4, 1.0, 1.1])
INTERCEPT = np.linspace(-0.6, 0.7, 12)
THETA = np.array([12.0, 10.0, 6.0, 5.0])
METHODS = ["posterior", "single_shot", "pairwise", "latent"]


def draw(n_rows=4000, seed=0, graph=GRAPH, dependence=THETA, family="frank", steps=(0,)):
    """Return answers coded from 0, and the factors behind them."""
    rng = np.random.default_rng(seed)
    latent = draw_correlated(rng, n_rows, CORR)
    cutpoints = np.array(steps) - INTERCEPT[:, None]
    codes = draw_answers(rng, graph.with_family(family), latent, SLOPE, cutpoints, dependence)
    return pd.DataFrame(codes.astype(int), columns=graph.items), latent


def threshold_normals(corr, n_rows, seed=0):
    """Return binary items a, b, … whose responses have the given correlations."""
    responses = draw_correlated(np.random.default_rng(seed), n_rows, np.array(corr))
    return pd.DataFrame(responses > 0, columns=list("abcdefghijkl"[: len(corr)]))


def problem_of(answers, factors=FACTORS):
    graph = ItemGraph(factors, family="gaussian")
    statistics = PairStatistics.read(answers, graph)
    plain = fit_graph(statistics, graph)
    places = statistics.tables.testable, np.zeros(plain.model.pattern.shape, dtype=bool)
    return Problem(plain, graph, *places, np.inf, 0, 0.1, np.random.default_rng(0), str)


def edge_set(graph):
    return set(map(frozenset, graph.edges))


def assert_same_fit(one, other, tolerance=1e-4):
    assert one.graph == other.graph
    for name, values in one.params.items():
        np.testing.assert_allclose(other.params[name], values, rtol=tolerance, atol=tolerance)
        errors = one.standard_errors[name], other.standard_errors[name]
        np.testing.assert_allclose(*errors, rtol=10 * tolerance)
    np.testing.assert_allclose(one.pairs["probability"], other.pairs["probability"], atol=1e-3)


def from_loadings(loadings, n_rows, seed=0, corr=CORR, residuals=None):
    """Return five-level answers to items a, b, … of standardised loadings, and the factors."""
    rng, size = np.random.default_rng(seed), len(loadings)
    latent = rng.multivariate_normal(np.zeros(len(corr)), corr, n_rows)
    residuals = np.eye(size) if residuals is None else residuals
    noise = rng.multivariate_normal(np.zeros(size), residuals, n_rows)
    responses = latent @ loadings.T + noise * np.sqrt(1 - (loadings @ corr * loadings).sum(axis=1))
    codes = np.digitize(responses, [-1.2, -0.4, 0.3, 1.1])
    return pd.DataFrame(codes, columns=list(ascii_lowercase[:size])), latent
