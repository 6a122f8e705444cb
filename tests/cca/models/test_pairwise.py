import pickle
from itertools import combinations, product

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.graph.traversal import graph_inputs
from scipy.stats import chisquare, multivariate_normal

from pm_shuffle import ItemGraph, PairwiseCCA, StructuredCCA
from pm_shuffle.cca.ops.pairwise import PairwiseLogp
from tests.cca.reference import numbered_graph

pytestmark = pytest.mark.usefixtures("uncompiled")

GRAPH = numbered_graph(6, [(0, 3), (3, 1), (2, 5)], reversed=[3])
SIZES = [3, 2, 3, 2, 2, 2]
TRUTH = {
    "corr": np.array([[1, 0.4], [0.4, 1]]),
    "slope": np.array([1.0, -0.8, 1.3, 0.7, 1.1, 0.9]),
    "cutpoints": np.array([[-0.5, 0.6], [0.3, np.inf], [-1, 0.5], *[[0.2, np.inf]] * 3]),
    "dependence": np.array([9.0, -4.0, 5.0]),
}
GAUSSIAN = {"family": "gaussian", "dependence": np.array([0.5, -0.3, 0.4])}
PATTERNS = np.array(list(product(*map(range, SIZES))))


def draw(n_rows, seed=0, **change):
    return pm.draw(PairwiseCCA.dist(GRAPH, **TRUTH | change, size=n_rows), random_seed=seed)


def logp(observed, **change):
    with pm.Model() as model:
        PairwiseCCA("y", GRAPH, **TRUTH | change, observed=observed)
    return model.compile_logp()({})


@pytest.fixture(scope="module")
def pattern_mass():
    """The exact law with the factors integrated out by quadrature."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(30)
    latent = np.array(list(product(nodes, nodes))) @ np.linalg.cholesky(TRUTH["corr"]).T
    shared = {name: value for name, value in TRUTH.items() if name != "corr"}
    given = pm.logp(StructuredCCA.dist(GRAPH, latent=latent, **shared), PATTERNS[:, None])
    weights = np.outer(weights, weights).ravel() / (2 * np.pi)
    return np.exp(given.eval(mode="FAST_COMPILE")) @ weights


def test_raw_logp_is_the_sum_over_observed_pairs_of_the_exact_law(pattern_mass):
    answers = draw(40)
    answers[::4, 3] = answers[7] = -1
    expected = sum(
        np.log(pattern_mass[(PATTERNS[:, pair] == row[pair]).all(axis=1)].sum())
        for row in answers
        for pair in map(list, combinations(np.flatnonzero(row >= 0), 2))
    )
    assert logp(answers, calibrated=False) == pytest.approx(expected, rel=1e-5)
    direct = pm.logp(PairwiseCCA.dist(GRAPH, **TRUTH, calibrated=False), answers)
    assert direct.eval() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("mode", ["FAST_COMPILE", pytest.param("NUMBA", marks=pytest.mark.slow)])
def test_draws_are_whole_rows_of_the_exact_law(pattern_mass, mode):
    rows = pm.draw(PairwiseCCA.dist(GRAPH, **TRUTH, size=200_000), random_seed=0, mode=mode)
    counts = np.bincount(np.ravel_multi_index(rows.T, SIZES), minlength=len(PATTERNS))
    assert chisquare(counts, 200_000 * pattern_mass / pattern_mass.sum()).pvalue > 1e-3


def test_gaussian_edges_are_residual_correlations():
    slope = TRUTH["slope"][[0, 3]]
    shared = slope.prod() * 0.4 - 0.5  # q3 is reversed.
    covariance = np.diag(1 + slope**2) + shared * (1 - np.eye(2))
    expected = multivariate_normal.cdf([-0.5, 0.2], cov=covariance)
    share = (draw(200_000, **GAUSSIAN)[:, [0, 3]] == 0).all(axis=1).mean()
    assert share == pytest.approx(expected, abs=4 * np.sqrt(expected / 200_000))
    row = [[0, -1, -1, 0, -1, -1]]
    dist = PairwiseCCA.dist(GRAPH, **TRUTH | GAUSSIAN, calibrated=False)
    assert pm.logp(dist, np.array(row)).eval() == pytest.approx(np.log(expected), abs=1e-3)


@pytest.mark.parametrize("change", [{}, {"calibrated": False}, GAUSSIAN])
def test_the_gradient_matches_differences_and_takes_one_pass(change):
    with pm.Model() as model:
        step = pm.Flat("step", shape=4)
        moved = TRUTH | change
        moved["corr"] = moved["corr"] + step[0] * (1 - np.eye(2))
        for index, name in enumerate(["slope", "cutpoints", "dependence"], start=1):
            moved[name] = moved[name] + step[index]
        PairwiseCCA("y", GRAPH, **moved, observed=draw(500))
    function = model.compile_fn([model.logp(), model.dlogp()], point_fn=False)
    differences = [(function(h)[0] - function(-h)[0]) / 2e-5 for h in 1e-5 * np.eye(4)]
    np.testing.assert_allclose(function(np.zeros(4))[1], differences, rtol=1e-3, atol=1e-3)
    nodes = function.maker.fgraph.apply_nodes
    assert sum(isinstance(node.op, PairwiseLogp) for node in nodes) == 1

    assert function(np.array([0.7, 0, 0, 0]))[0] == -np.inf
    assert function(np.array([0, 0, 0, 0.49 if "family" in change else 400]))[0] == -np.inf


def test_nothing_in_the_logp_grows_with_the_rows():
    sizes = []
    for n_rows in 300, 30_000:
        with pm.Model() as model:
            PairwiseCCA("y", GRAPH, **TRUTH, observed=draw(n_rows))
        sizes.append(sum(np.size(value.eval()) for value in graph_inputs([model.logp()])))
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("calibrated", [True, False])
def test_weights(calibrated):
    table = pd.DataFrame(draw(300), columns=GRAPH.items)
    table["w"] = np.random.default_rng(1).integers(0, 4, 300)

    def value(data, **options):
        return logp(data, calibrated=calibrated, **options)

    assert value(table, weights="w") == pytest.approx(value(table.loc[table.index.repeat(table.w)]))
    assert value(table, sampling_weights="w") == pytest.approx(
        value(table, sampling_weights=table.w / 700)
    )
    assert value(table, sampling_weights=np.full(300, 9.0)) == pytest.approx(value(table))
    assert value(table, sampling_weights="w") != pytest.approx(value(table))


def test_a_dask_frame_gives_the_same_logp():
    dataframe = pytest.importorskip("dask.dataframe")
    table = pd.DataFrame(draw(400), columns=GRAPH.items)
    assert logp(dataframe.from_pandas(table, npartitions=3)) == pytest.approx(logp(table))


@pytest.mark.parametrize("calibrated", [True, False])
def test_a_top_level_that_nobody_chose_still_counts(calibrated):
    def value(last):
        cutpoints = np.column_stack([TRUTH["cutpoints"], [last, *[np.inf] * 5]])
        return logp(draw(500), cutpoints=cutpoints, calibrated=calibrated)

    assert value(4.5) > value(1.5) + 10


def test_there_is_no_pointwise_log_likelihood():
    with pm.Model() as model:
        PairwiseCCA("y", GRAPH, **TRUTH | {"slope": pm.Normal("slope")}, observed=draw(200))
        prior = pm.sample_prior_predictive(2, random_seed=0)
        assert prior["prior_predictive"]["y"].shape == (1, 2, 200, 6)
        prior["posterior"] = prior["prior"]
        with pytest.raises(ValueError, match=r"no pointwise log likelihood.*LOO"):
            pm.compute_log_likelihood(prior, progressbar=False)
    assert np.isfinite(model.point_logps()["y"])


def test_the_terms_of_a_model_add_up_to_its_logp():
    with pm.Model() as model:
        changed = {"slope": pm.Normal("slope"), "dependence": pm.Normal("dependence")}
        y = PairwiseCCA("y", GRAPH, **TRUTH | changed, observed=draw(200))
    point = {"slope": 0.8, "dependence": 2.0}
    expected = logp(draw(200), **point)
    assert model.compile_logp(sum=False)(point)[-1] == pytest.approx(expected)
    assert model.compile_logp([y], sum=False)(point)[0] == pytest.approx(expected)
    terms = pm.do(model, {"slope": 0.8}).compile_logp(sum=False)({"dependence": 2.0})
    assert terms[-1].sum() == pytest.approx(expected)


def test_copies_of_a_model_keep_its_weights():
    with pm.Model() as model:
        options = {"observed": draw(200), "weights": np.arange(200) % 3}
        y = PairwiseCCA("y", GRAPH, **TRUTH | {"slope": pm.Flat("slope")}, **options)
    expected = logp(slope=0.8, **options)
    assert pm.do(model, {"slope": 0.8}).compile_logp()({}) == pytest.approx(expected)
    arrays = pickle.loads(pickle.dumps(y.owner.op)).evidence.arrays
    np.testing.assert_array_equal(arrays[-1], y.owner.op.evidence.arrays[-1])


def test_new_data_given_by_observe_are_counted():
    with pm.Model() as model:
        PairwiseCCA("y", GRAPH, **TRUTH, size=200)
    assert pm.observe(model, {"y": draw(200)}).compile_logp()({}) == pytest.approx(logp(draw(200)))


def test_two_items_never_asked_together():
    answers = draw(2000)
    answers[::2, 2] = answers[1::2, 5] = -1
    with pytest.warns(UserWarning, match=r"\('q2', 'q5'\) is untestable"):
        values = [logp(answers, dependence=[9, -4, theta]) for theta in (5, -20)]
    assert values[0] == pytest.approx(values[1])
    assert values[0] > -30


def test_an_edge_in_a_lone_three_item_factor_is_named():
    graph = ItemGraph({"f": ["a", "b", "c"]}, [("a", "b")])
    parameters = {"slope": 1, "intercept": 0, "dependence": 3}
    answers = pm.draw(PairwiseCCA.dist(graph, **parameters, size=500), random_seed=0)
    with pm.Model() as model, pytest.warns(UserWarning, match=r"\('a', 'b'\) is unidentified"):
        PairwiseCCA("y", graph, **parameters, observed=answers)
    assert model.compile_logp()({}) > -20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"corr": None}, "corr is needed"),
        ({"corr": np.eye(3)}, "corr must have the shape"),
        ({"corr": [[1, 0], [0.6, 0.8]]}, "corr must be symmetric"),
        ({"family": "clayton"}, "family must be"),
        (GAUSSIAN | {"dependence": [0.8, 0.8, 0]}, "positive definite"),
        ({"observed": pt.imatrix()}, "not pm.Data"),
        ({"observed": None, "weights": [1]}, "need observed"),
        ({"weights": np.full(100, 0.5)}, "sampling_weights="),
        ({"cutpoints": np.tile([0, np.inf], (6, 1))}, "'q0' has the value 2"),
    ],
)
def test_bad_input_is_named(change, message):
    with pm.Model(), pytest.raises(ValueError, match=message):
        PairwiseCCA("y", GRAPH, **TRUTH | {"observed": draw(100)} | change)


def test_pymcs_own_lkj_variable_is_not_mistaken_for_a_matrix():
    with pm.Model(), pytest.raises(ValueError, match="correlation_prior"):
        PairwiseCCA("y", GRAPH, **TRUTH | {"corr": pm.LKJCorr("corr", n=2, eta=2)})


def test_too_many_items_are_refused_before_the_data_are_read():
    with pm.Model(), pytest.raises(ValueError, match="400 items; the limit"):
        graph = numbered_graph(400, [], n_factors=1)
        PairwiseCCA("y", graph, slope=1, intercept=0, observed=object())
