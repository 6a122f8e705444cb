import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

from pm_shuffle import ItemGraph, PairwiseCCA, StructuredCCA, cca_model
from pm_shuffle.cca.families.correlation import draw_correlated
from tests.cca.reference import numbered_graph

GRAPH = numbered_graph(8, [(1, 5), (5, 2)])
LOADING = np.array([0.05, 0.7, 0.7, -0.7, 0.8, 0.6, 0.7, 0.6])
TRUTH = {
    "corr": np.array([[1, -0.4], [-0.4, 1]]),
    "slope": LOADING / np.sqrt(1 - LOADING**2),
    "cutpoints": np.array([[-0.5, 0.6], [0.3, np.inf]] * 4),
    "dependence": np.array([6.0, 3.0]),
}


def draw(n_rows, **change):
    dist = PairwiseCCA.dist(GRAPH, **TRUTH | change, size=n_rows)
    return pd.DataFrame(pm.draw(dist, random_seed=0, mode="FAST_COMPILE"), columns=GRAPH.items)


def start_of(model):
    """Return the model's variables where chains start, before any jitter."""
    names = [var.name for var in model.unobserved_value_vars]
    function = model.compile_fn(model.unobserved_value_vars, inputs=model.value_vars)
    return dict(zip(names, function(model.initial_point()), strict=True))


def normal_answers(corr, n_rows):
    return (draw_correlated(np.random.default_rng(0), n_rows, np.array(corr)) > 0).astype(int)


def assert_recovers(idata, truth, r_hat):
    assert idata["sample_stats"]["diverging"].sum() == 0
    for name, value in truth.items():
        draws = idata["posterior"][name].values
        free = np.isfinite(value) & (value != 1)
        for column, true in zip(np.moveaxis(draws[:, :, free], -1, 0), value[free], strict=True):
            assert az.rhat(column) < r_hat
            assert abs(column.mean() - true) < 4 * column.std()


@pytest.mark.parametrize(
    ("sampler", "change"),
    [
        ("pymc", {}),
        pytest.param(
            "nutpie",
            {"family": "gaussian", "dependence": np.array([0.5, -0.4])},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_four_chains_agree_although_the_first_item_is_weak(sampler, change):
    answers = draw(3000, **change)
    answers = answers.mask(np.random.default_rng(0).random(answers.shape) < 0.1)
    with cca_model(answers, GRAPH, family=change.get("family", "frank")):
        idata = pm.sample(
            500, tune=400, chains=4, cores=1, nuts_sampler=sampler, random_seed=1, progressbar=False
        )
        predicted = pm.sample_posterior_predictive(
            idata.isel(draw=slice(5)),
            var_names=["y"],
            progressbar=False,
            compile_kwargs={"mode": "FAST_COMPILE"},
        )["posterior_predictive"]["y"]
    assert_recovers(idata, {name: change.get(name, value) for name, value in TRUTH.items()}, 1.02)
    assert predicted.shape == (4, 5, 3000, 8)
    np.testing.assert_allclose(predicted.mean(["chain", "draw", "row"]), answers.mean(), atol=0.03)


@pytest.mark.slow
def test_the_exact_model_recovers_the_truth_and_has_a_pointwise_log_likelihood():
    with cca_model(draw(300), GRAPH, likelihood="exact"):
        options = {"nuts_sampler": "pymc", "target_accept": 0.9, "progressbar": False}
        idata = pm.sample(300, tune=300, chains=2, cores=1, random_seed=1, **options)
        pm.compute_log_likelihood(idata, progressbar=False)
    assert_recovers(idata, TRUTH, 1.2)
    assert idata["log_likelihood"]["y"].shape == (2, 300, 300)


@pytest.mark.usefixtures("uncompiled")
class TestWithoutSampling:
    def test_the_priors_are_the_stated_ones_whatever_the_data(self):
        model = cca_model(draw(500), GRAPH)
        slope, dependence = pm.draw([model["slope"], model["dependence"]], 500, random_seed=0)
        anchors = (slope > 0).all(axis=0) | (slope < 0).all(axis=0)
        assert np.bincount(GRAPH.item_factor, anchors).tolist() == [1, 1]
        assert stats.kstest(slope[:, ~anchors].ravel(), stats.norm(0, 1.5).cdf).pvalue > 1e-4
        assert (
            stats.kstest(abs(slope[:, anchors]).ravel(), stats.halfnorm(0, 1.5).cdf).pvalue > 1e-4
        )
        expected = stats.norm(0, 1.5).logpdf(slope[0]) + np.log(2) * anchors
        np.testing.assert_allclose(pm.logp(model["slope"], slope[0]).eval(), expected)
        np.testing.assert_array_equal(np.isinf(pm.logp(model["slope"], -slope[0]).eval()), anchors)
        assert dependence.std() == pytest.approx(10, rel=4 / np.sqrt(2 * dependence.size))

    def test_a_start_on_the_wrong_side_of_an_anchor_is_named(self):
        model = cca_model(draw(500), GRAPH)
        start = start_of(model)["slope"] * np.repeat([1, -1], 4)
        with model, pytest.raises(ValueError, match=r"item 'q[4-7]' fixes.*must be positive"):
            pm.sample(5, tune=5, chains=1, initvals={"slope": start}, nuts_sampler="pymc")

    def test_whitening_the_factors_keeps_their_normal_prior(self):
        model, rng = cca_model(draw(60), GRAPH, likelihood="exact"), np.random.default_rng(0)
        point = {name: x + rng.normal(size=x.shape) for name, x in model.initial_point().items()}
        variables = model.replace_rvs_by_values([model["latent"], model["corr"]])
        values = model.compile_fn(variables, inputs=model.value_vars, on_unused_input="ignore")
        latent, corr = values(point)
        # The transform is linear and the same for every row, so differences give its Jacobian.
        shifted = [point["latent_whitened__"] + shift for shift in np.eye(2)]
        steps = [values(point | {"latent_whitened__": each})[0][0] - latent[0] for each in shifted]
        expected = stats.multivariate_normal(cov=corr).logpdf(latent).sum()
        expected += 60 * np.linalg.slogdet(steps)[1]
        assert model.compile_logp(model["latent"])(point) == pytest.approx(expected)
        assert np.isfinite(model.compile_dlogp()(point)).all()
        drawn, corr = pm.draw([model["latent"], model["corr"]], 100, random_seed=0)
        errors = drawn.prod(axis=2).mean(axis=1) - corr[:, 0, 1]
        assert errors.std() < 1.5 * np.sqrt(2 / 60)

    def test_the_guess_at_the_factors_counts_linked_items_once(self):
        """Its errors, in its own spread, have unit variance and owe nothing to the answers."""
        graph, n_rows = ItemGraph({"f": list("abcdef")}, [("a", "b"), ("c", "d")]), 20_000
        latent = np.random.default_rng(0).normal(size=(n_rows, 1))
        cutpoints = np.tile([-1.0, 0, 1], (6, 1))
        dist = StructuredCCA.dist(
            graph, latent=latent, slope=0.8, cutpoints=cutpoints, dependence=15
        )
        answers = pm.draw(dist, random_seed=0, mode="FAST_COMPILE")
        model = cca_model(answers, graph, likelihood="exact")
        values = model.compile_fn(
            model.replace_rvs_by_values([model["latent"]])[0],
            inputs=model.value_vars,
            on_unused_input="ignore",
        )
        point = model.initial_point()
        centre = values(point)
        spread = values(point | {"latent_whitened__": point["latent_whitened__"] + 1}) - centre
        errors = ((latent - centre) / spread)[:, 0]
        # The fitted parameters add about as much error as the rows do.
        assert errors.var() == pytest.approx(1, abs=2 * 4 * np.sqrt(2 / n_rows))
        assert np.abs(np.corrcoef(errors, answers.T)[0, 1:]).max() < 2 * 4 / np.sqrt(n_rows)

    def test_a_reverse_keyed_item_changes_only_its_own_signs(self):
        answers = draw(2000)
        plain = start_of(cca_model(answers, GRAPH))
        graph = ItemGraph(GRAPH.factors, GRAPH.edges, reversed=["q5"])
        turned = start_of(cca_model(answers.assign(q5=1 - answers.q5), graph))
        sign = np.where(np.arange(8) == 5, -1, 1)
        turned["slope"] *= sign
        turned["cutpoints"][:, 0] *= sign
        for name in TRUTH:
            np.testing.assert_allclose(turned[name], plain[name], atol=1e-3)

    def test_an_item_at_the_boundary_is_named(self):
        answers = normal_answers([[1, 0.7, 0.7], [0.7, 1, 0.35], [0.7, 0.35, 1]], 2000)
        with pytest.warns(UserWarning, match="'a' is at the boundary") as caught:
            model = cca_model(answers, ItemGraph({"f": ["a", "b", "c"]}))
        assert sum("boundary" in str(warning.message) for warning in caught) == 1
        assert np.isfinite(model.compile_logp()(model.initial_point()))

    def test_a_pair_with_an_empty_cell_has_finite_estimates(self):
        pair = np.repeat([[0, 0], [0, 1], [1, 1]], [12, 471, 17], axis=0)
        others = normal_answers(0.5 + 0.5 * np.eye(3), 500)
        model = cca_model(np.hstack([pair, others]), ItemGraph({"f": list("abcde")}, [("a", "b")]))
        assert all(np.isfinite(value).all() for value in start_of(model).values())
        assert np.isfinite(model.compile_dlogp()(model.initial_point())).all()

    def test_a_declared_level_that_nobody_chose_keeps_its_cutpoint(self):
        answers = draw(1000).replace({"q0": {2: 3}})
        model = cca_model(answers, GRAPH, levels={"q0": range(4)})
        cutpoints = start_of(model)["cutpoints"][0]
        assert 0 < cutpoints[2] - cutpoints[1] < 0.01

    @pytest.mark.parametrize(
        ("change", "options", "message"),
        [
            (lambda table: table.assign(q1=1), {}, "'q1' is constant"),
            (lambda table: table.assign(q2=table.q0), {}, "'q0' and 'q2' are duplicates"),
            (lambda table: table.drop(columns="q3"), {}, "no column for 'q3'"),
            (lambda table: table, {"likelihood": "full"}, "likelihood must be"),
            (lambda table: table, {"likelihood": "exact", "weights": "q0"}, "'pairwise'"),
            (lambda table: table, {"likelihood": "exact", "calibrated": False}, "calibrated=False"),
        ],
    )
    def test_bad_input_is_named(self, change, options, message):
        with pytest.raises(ValueError, match=message):
            cca_model(change(draw(200)), GRAPH, **options)
