"""The searches' building blocks, each against a slower calculation from its definition."""

from itertools import product

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp
from scipy.stats import norm

from pm_shuffle.cca.families.family import FRANK
from pm_shuffle.cca.laws.elimination import plan_circuit
from pm_shuffle.cca.laws.exact import exact_logp
from pm_shuffle.cca.laws.pair_grids import VALUE, cells, pair_cdfs
from pm_shuffle.cca.search.edge_integrals import PRIOR_SCALE
from pm_shuffle.cca.silva.laplace import BlockPosteriors
from pm_shuffle.cca.silva.penalised_score import PenalisedScore
from tests.cca.designs import GRAPH, THETA, draw, problem_of


def score_of(answers):
    problem = problem_of(answers)
    model = problem.model(problem.tables.edge_pairs(GRAPH), FRANK)
    return problem, PenalisedScore(model, problem.plain.vector)


@pytest.mark.parametrize("n_rows", [200, 100_000])
def test_an_edges_integral_matches_a_fine_grid(n_rows):
    score = score_of(draw(n_rows)[0])[1]
    curves, theta = score.curves, np.linspace(-30, 30, 2001)
    factor_corr, slope, cutpoints, _ = score.model.parameters(score.vector)
    for edge, pair in enumerate(curves.pairs):
        corr = np.full(len(theta), factor_corr[*GRAPH.item_factor[GRAPH.edge_items[edge]]])
        grids = pair_cdfs(curves.links[[edge] * len(theta)], corr, theta, slope, cutpoints)
        loglik = (np.log(cells(grids[:, VALUE])) * score.model.tables.joint[pair]).sum(axis=(1, 2))
        expected = logsumexp(loglik + norm.logpdf(theta, 0, PRIOR_SCALE), b=0.03)
        assert curves.integrate()[0][edge] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("beliefs", [None, (THETA[:, None] + [-1, 1], np.full((4, 2), 0.5))])
def test_gradients_match_differences(answers, beliefs):
    score = score_of(answers)[1]
    values = [
        [PenalisedScore(score.model, score.vector + s).value(beliefs) for s in (-shift, shift)]
        for shift in 1e-5 * np.eye(len(score.vector))
    ]
    np.testing.assert_allclose(-score.expand(beliefs)[0], np.diff(values)[:, 0] / 2e-5, atol=0.5)


def test_gains_match_rescoring_each_neighbouring_graph(answers):
    problem, score = score_of(answers)
    pairs = {*score.model.edge_pairs[1:]}
    score = PenalisedScore(problem.model(sorted(pairs), FRANK), score.vector)
    graphs = (problem.model(sorted(pairs ^ {pair}), FRANK) for pair in range(66))
    expected = np.array([PenalisedScore(each, score.vector).value() for each in graphs])
    expected -= score.value()
    gains = score.addition_gains(np.ones(66, dtype=bool))
    gains[sorted(pairs)] = score.removal_gains()
    worked_out = np.isfinite(gains)
    np.testing.assert_allclose(gains[worked_out], expected[worked_out], atol=1e-6)
    assert (expected[~worked_out] < 0).all() and (~worked_out).any()


def test_laplace_matches_the_likelihood_of_two_factors_items():
    answers = draw(3000)[0]
    score = score_of(answers)[1]
    model, vector = score.model, score.vector
    mode, sd = BlockPosteriors(model).laplace(model, vector, (0, 1), np.array([5.0, 5.0]))

    # The whole graph's law, with the third factor's items unanswered.
    codes = np.where(GRAPH.item_factor == 2, -1, answers).astype(np.int32)
    patterns, counts = np.unique(codes, axis=0, return_counts=True)
    axis, mass = np.polynomial.hermite_e.hermegauss(13)
    corr, slope, cutpoints, _ = model.parameters(vector)
    root = np.linalg.cholesky(corr)
    latent = np.tile(np.array(list(product(axis, axis, [0]))) @ root.T, (len(counts), 1))
    rows, circuit = patterns.repeat(169, axis=0), plan_circuit(GRAPH)

    def loss(theta):
        dependence = np.array([theta[0], 3.0, theta[1], 3.0])
        logp = exact_logp(rows, latent, slope, cutpoints, dependence, np.empty(0), circuit)[0]
        loglik = logsumexp(logp.reshape(-1, 169), b=np.outer(mass, mass).ravel(), axis=1)
        return theta @ theta / (2 * PRIOR_SCALE**2) - counts @ loglik

    best = minimize(loss, mode, method="Nelder-Mead", options={"xatol": 0.02, "fatol": 0.01})
    assert (abs(best.x - mode) < 0.3 * sd).all()
    for shift in np.diag(sd):
        rise = (loss(best.x + shift) + loss(best.x - shift)) / 2 - best.fun
        assert rise == pytest.approx(0.5, rel=0.3)


def test_only_the_posteriors_that_a_step_changes_are_recomputed(answers):
    problem, score = score_of(answers)
    blocks, pairs = BlockPosteriors(score.model), score.model.edge_pairs

    def work(edges, shift=0.0):
        before = blocks.n_computed
        blocks.beliefs(problem.model(edges, FRANK), score.vector + shift)
        return blocks.n_computed - before

    assert work(pairs) == 3
    assert work(pairs) == 0
    assert work(pairs[[0, 1, 3]]) == 1
    # Without a ~~ i, the degree of a changes the law of a ~~ e.
    assert work(pairs[[0, 3]]) == 1
    assert work(pairs[[0, 3]], -0.05) == 2
