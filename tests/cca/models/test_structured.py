from itertools import combinations, product

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy.stats import chisquare

from pm_shuffle import StructuredCCA
from pm_shuffle.cca.ops.exact import ExactGradient, ExactLogp
from tests.cca.reference import numbered_graph, row_gradient, row_logp

GRAPH = numbered_graph(4, [(0, 1), (2, 1), (0, 2), (2, 3)], reversed=[1])
PARAMETERS = {
    "latent": np.array([[0.3, -0.5], [1.0, 2.0]]),
    "slope": np.array([1.0, -0.8, 1.3, 0.7]),
    "cutpoints": np.array([[-0.5, 0.6], [0.3, np.inf], [-1, 0.5], [0, np.inf]]),
    "dependence": np.array([12.0, -6.0, 0.0, 35.0]),
}
ANSWERS = np.array([[2, 0, -1, 1], [0, 1, 1, 0]])


def test_logp_and_gradient_come_from_one_pass():
    inputs = {name: pt.tensor(name, shape=value.shape) for name, value in PARAMETERS.items()}
    logp = pm.logp(StructuredCCA.dist(GRAPH, **inputs), ANSWERS)
    weights = np.array([1.0, -2.5])
    outputs = [logp, *pt.grad(logp @ weights, list(inputs.values()))]
    function = pytensor.function(list(inputs.values()), outputs)
    found, by_latent, *by_shared = function(*PARAMETERS.values())

    latent, *shared = PARAMETERS.values()
    rows = [(GRAPH, ANSWERS[row], latent[row], *shared) for row in range(2)]
    np.testing.assert_allclose(found, [float(row_logp(*row)) for row in rows], atol=1e-10)
    first, second = (row_gradient(*row) for row in rows)
    np.testing.assert_allclose(by_latent, weights[:, None] * [first[0], second[0]], atol=1e-9)
    for gradient, a, b in zip(by_shared, first[1:], second[1:], strict=True):
        np.testing.assert_allclose(gradient, a - 2.5 * b, atol=1e-9)
    ops = [type(node.op) for node in function.maker.fgraph.apply_nodes]
    assert ops.count(ExactGradient) == 1
    assert ExactLogp not in ops


def test_draws_follow_logp():
    parameters = PARAMETERS | {"latent": PARAMETERS["latent"][0]}
    patterns = np.array(list(product(*map(range, [3, 2, 3, 2]))))
    mass = np.exp(pm.logp(StructuredCCA.dist(GRAPH, **parameters), patterns).eval())
    draws = pm.draw(StructuredCCA.dist(GRAPH, **parameters, size=200_000), random_seed=1)
    counts = np.bincount(np.ravel_multi_index(draws.T, [3, 2, 3, 2]), minlength=36)
    assert chisquare(counts, 200_000 * mass).pvalue > 1e-3


def test_intercept_is_a_probit_and_edges_are_optional():
    graph, latent, slope = numbered_graph(4, []), PARAMETERS["latent"], PARAMETERS["slope"]
    dist = StructuredCCA.dist(graph, latent=latent, slope=slope, intercept=0.4)
    probit = pm.Bernoulli.dist(pm.math.invprobit(latent[:, [0, 0, 1, 1]] * slope + 0.4))
    answers = np.array([[0, 1, 1, 0], [1, 1, 0, 0]])
    np.testing.assert_allclose(
        pm.logp(dist, answers).eval(), pm.logp(probit, answers).eval().sum(1)
    )
    assert pm.draw(dist, random_seed=0).shape == (2, 4)


def test_a_dataframe_is_matched_by_name_and_blanks_are_summed_out():
    table = pd.DataFrame(ANSWERS + 1, columns=GRAPH.items).replace(0, np.nan).iloc[:, ::-1]
    slope = pd.Series(PARAMETERS["slope"], GRAPH.items)[::-1]
    with pm.Model() as model:
        reading = {"observed": table.assign(id=7), "levels": {"q2": [1, 2, 3]}}
        y = StructuredCCA("y", GRAPH, **PARAMETERS | {"slope": slope}, **reading)
    assert not model.free_RVs
    np.testing.assert_array_equal(model.rvs_to_values[y].data, ANSWERS)
    np.testing.assert_array_equal(y.owner.inputs[3].eval().ravel(), PARAMETERS["slope"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slope": np.ones(3)}, r"slope must have the shape \(4,\)"),
        ({"dependence": np.ones(5)}, "dependence must have the shape"),
        ({"dependence": None}, "4 edges"),
        ({"latent": np.ones((2, 3))}, "latent must have the shape"),
        ({"latent": np.ones((3, 2))}, "latent has 3 rows"),
        ({"intercept": 0.0}, "either intercept"),
        ({"cutpoints": np.tile([1.0, 0.0], (4, 1))}, "'q0' must increase"),
        ({"observed": [[0, 2, 0, 0]] * 2}, "'q1' has the value 2"),
        ({"observed": [[3, 0, 0, 0]] * 2}, "'q0' has the value 3"),
        ({"observed": [[0.5, 0, 0, 0]] * 2}, "'q0' has the value 0.5"),
    ],
)
def test_bad_input_is_named(change, message):
    with pm.Model(), pytest.raises(ValueError, match=message):
        StructuredCCA("y", GRAPH, **PARAMETERS | {"observed": ANSWERS} | change)


def test_wrong_dims_are_caught_before_sampling():
    with pm.Model(coords=GRAPH.coords), pytest.raises(ValueError, match="slope must have"):
        slope = pm.Normal("slope", dims="factor")
        StructuredCCA("y", GRAPH, **PARAMETERS | {"slope": slope}, observed=ANSWERS)


def test_a_wide_graph_is_refused():
    graph = numbered_graph(200, combinations(range(200), 2))
    with pytest.raises(ValueError, match=r"'q0'.*PairwiseCCA"):
        StructuredCCA.dist(graph, latent=np.zeros(2), slope=1, intercept=0, dependence=1)


@pytest.mark.parametrize("sampler", ["pymc", pytest.param("nutpie", marks=pytest.mark.slow)])
def test_nuts_matches_quadrature_with_factors_regressed_on_a_covariate(sampler):
    covariate = np.random.default_rng(0).normal(size=(40, 2))
    truth = PARAMETERS | {"latent": 0.7 * covariate}
    answers = pm.draw(StructuredCCA.dist(GRAPH, **truth), random_seed=2)
    answers[::5, 2] = -1
    with pm.Model() as model:
        latent = pm.Normal("effect") * covariate
        StructuredCCA("y", GRAPH, **PARAMETERS | {"latent": latent}, observed=answers)
        idata = pm.sample(
            1000, tune=300, chains=1, nuts_sampler=sampler, random_seed=3, progressbar=False
        )
        pm.compute_log_likelihood(idata, progressbar=False)
    assert idata["log_likelihood"]["y"].shape == (1, 1000, 40)

    grid, logp = np.linspace(0, 1.6, 200), model.compile_logp()
    mass = np.exp([logp({"effect": effect}) for effect in grid])
    mean = np.average(grid, weights=mass)
    sd = np.sqrt(np.average((grid - mean) ** 2, weights=mass))
    # Four standard errors, for at least 250 effective draws.
    assert abs(idata["posterior"]["effect"].mean() - mean) < 4 * sd / np.sqrt(250)
    assert abs(idata["posterior"]["effect"].std() / sd - 1) < 4 / np.sqrt(500)
