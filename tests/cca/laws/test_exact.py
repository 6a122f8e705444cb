from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm

from pm_shuffle.cca.laws.elimination import MAX_WIDTH, plan_circuit
from pm_shuffle.cca.laws.exact import exact_logp
from tests.cca.reference import numbered_graph, row_gradient, row_logp

THETAS = [0.0, 1e-12, -1e-7, 0.009, 0.011, -2.0, 8.0, 35.0, -35.0]
KITE = numbered_graph(6, [(0, 1), (2, 1), (0, 2), (2, 3), (3, 0), (3, 4)], reversed=[1, 5])
CUTPOINTS = np.array([[-1, 0.2, 1.1], [0.3, np.inf, np.inf], [-0.5, 0.5, np.inf]] * 2)
SLOPE = np.array([1.0, -0.8, 1.3, 0.7, 1.1, 0.9])


def evaluate(graph, answers, latent, *parameters):
    answers = np.atleast_2d(answers).astype(np.int32, order="C")
    latent = np.broadcast_to(latent, (len(answers), len(graph.factors))).astype(float, order="C")
    return exact_logp(answers, latent, *parameters, np.ones(len(answers)), plan_circuit(graph))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data())
def test_any_small_graph_matches_inclusion_exclusion(data):
    pairs = st.sampled_from(list(combinations(range(6), 2)))
    edges = data.draw(st.lists(pairs, unique=True, max_size=15))
    graph = numbered_graph(6, edges, data.draw(st.sets(st.integers(0, 5))))
    theta = np.array([data.draw(st.sampled_from(THETAS)) for _ in edges])
    answers = [data.draw(st.integers(-1, top)) for top in [3, 1, 2] * 2]
    latent = [data.draw(st.floats(-4, 4)) for _ in range(2)]
    parameters = latent, SLOPE, CUTPOINTS, theta
    expected = float(row_logp(graph, answers, *parameters, digits=250))
    assert evaluate(graph, answers, *parameters)[0][0] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("theta", THETAS)
def test_rare_patterns_and_their_gradients(theta):
    answers = [3, 1, 0, 1, -1 if theta == 8 else 1, 2]
    parameters = np.array([-8.0, -6.5]), SLOPE, CUTPOINTS, np.full(6, theta)
    logp, *gradients = evaluate(KITE, answers, *parameters)
    assert logp[0] < np.log(1e-30)
    assert logp[0] == pytest.approx(float(row_logp(KITE, answers, *parameters)), abs=1e-9)
    for found, expected in zip(gradients, row_gradient(KITE, answers, *parameters), strict=True):
        np.testing.assert_allclose(found.reshape(expected.shape), expected, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("latent", [[45.0, -30.0], [-45.0, 30.0]])
def test_tails_past_the_range_of_a_double(latent):
    graph = numbered_graph(4, [(0, 1), (1, 2), (0, 2), (2, 3)])
    parameters = np.array(latent), SLOPE[:4], CUTPOINTS[:4], np.array([5.0, -20.0, 35.0, 3.0])
    logp, *gradients = evaluate(graph, [1, 0, 1, 2], *parameters)
    expected = row_logp(graph, [1, 0, 1, 2], *parameters, digits=1500)
    assert logp[0] == pytest.approx(float(expected), abs=1e-8)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_all_patterns_sum_to_one_and_keep_probit_margins():
    patterns = np.array(list(product(*map(range, [4, 2, 3] * 2))))
    theta = np.array([12, -6, 3, 35, 0, 9.0])
    mass = np.exp(evaluate(KITE, patterns, [0.4, -1.0], SLOPE, CUTPOINTS, theta)[0])
    assert mass.sum() == pytest.approx(1, abs=1e-12)
    margins = norm.cdf(CUTPOINTS[:, 0] - SLOPE * np.repeat([0.4, -1.0], 3))
    np.testing.assert_allclose(mass @ (patterns == 0), margins, atol=1e-12)


def test_impossible_answers_have_no_probability():
    rows = [[4, 0, 0, 0, 0, 0], [0, 2, 0, 0, 0, 0], [-2, 0, 0, 0, 0, 0]]
    assert (evaluate(KITE, rows, 0.0, SLOPE, CUTPOINTS, np.ones(6))[0] == -np.inf).all()


def test_many_unlikely_edges_are_rescaled_with_the_right_gradient():
    graph = numbered_graph(120, [(2 * k, 2 * k + 1) for k in range(60)], n_factors=1)
    pair = numbered_graph(2, [(0, 1)], n_factors=1)
    cutpoints = np.tile([[-2.0], [2.0]], (60, 1))
    many = evaluate(graph, [0, 1] * 60, 0.1, np.ones(120), cutpoints, np.full(60, 35.0))
    one = evaluate(pair, [0, 1], 0.1, np.ones(2), cutpoints[:2], np.full(1, 35.0))
    assert many[0][0] < -2000
    np.testing.assert_allclose(many[0], 60 * one[0], rtol=1e-12)
    np.testing.assert_allclose(many[3], np.tile(one[3], (60, 1)), rtol=1e-10)
    np.testing.assert_allclose(many[4], np.tile(one[4], 60), rtol=1e-10)


def test_a_ladder_is_consistent_and_its_cost_is_linear():
    def ladder(n):
        rails = [(k, k + 2) for k in range(n - 2)]
        return numbered_graph(n, rails + [(k, k + 1) for k in range(0, n, 2)])

    short, long = (len(plan_circuit(ladder(n)).products) for n in (40, 160))
    assert long < 4.5 * short
    rng = np.random.default_rng(0)
    rows = np.tile(rng.integers(0, 2, 40), (3, 1))
    rows[:, 17] = [0, 1, -1]
    parameters = np.ones(40), np.zeros((40, 1)), rng.normal(0, 12, 58)
    logp = evaluate(ladder(40), rows, [0.3, -2], *parameters)[0]
    assert np.logaddexp(*logp[:2]) == pytest.approx(logp[2], abs=1e-10)


def test_the_width_limit():
    plan_circuit(numbered_graph(20, combinations(range(MAX_WIDTH + 1), 2)))
    with pytest.raises(ValueError, match=r"'q0'.*'q11' are too dense.*PairwiseCCA"):
        plan_circuit(numbered_graph(20, [(0, 19), *combinations(range(MAX_WIDTH + 2), 2)]))


def test_a_row_owes_nothing_to_the_others_in_its_batch():
    rng = np.random.default_rng(0)
    rows, latent = rng.integers(-1, [4, 2, 3] * 2, (150, 6)), rng.normal(0, 3, (150, 2))
    rows[7, 1], latent[70] = 2, np.nan
    parameters = SLOPE, CUTPOINTS, np.array([12, -6, 3, 35, 0, 9.0])
    logp, by_latent, *shared = evaluate(KITE, rows, latent, *parameters)
    assert logp[7] == -np.inf and np.isnan(logp[70])
    alone = [evaluate(KITE, *each, *parameters) for each in zip(rows, latent, strict=True)]
    np.testing.assert_allclose(logp, [each[0][0] for each in alone], rtol=1e-12)
    np.testing.assert_allclose(by_latent, [each[1][0] for each in alone], rtol=1e-10, atol=1e-12)
    np.testing.assert_allclose(shared[2], sum(each[4] for each in alone), rtol=1e-10)
