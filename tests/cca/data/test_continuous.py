"""Continuous items, against normal theory on the values themselves."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy.optimize import minimize
from scipy.stats import chi2

from pm_shuffle import (
    ItemGraph,
    PairwiseCCA,
    StructureFit,
    cca_model,
    fit_structure,
    learn_structure,
)
from pm_shuffle.cca.laws.parameters import Parameters
from pm_shuffle.cca.pairs.likelihood import calibrated_arrays, calibrated_loglik
from pm_shuffle.cca.pairs.statistics import PairStatistics
from tests.cca.designs import assert_same_fit

FACTORS = {"f": list("abcd"), "g": list("efgh")}
ITEMS = list("abcdefgh")
CORR = np.array([[1, 0.4], [0.4, 1]])
LOADINGS = np.eye(2).repeat(4, axis=0) * np.tile([0.8, 0.7, 0.6, 0.5], 2)[:, None]
ROOM = 1 - LOADINGS.sum(axis=1) ** 2


def draw(n_rows, seed, edge=(1, 6), effect=0.0):
    rng, residual = np.random.default_rng(seed), np.diag(ROOM)
    residual[edge] = residual[edge[::-1]] = effect * np.sqrt(ROOM[list(edge)].prod())
    covariance = LOADINGS @ CORR @ LOADINGS.T + residual
    return pd.DataFrame(
        rng.multivariate_normal(np.zeros(8), covariance, n_rows, method="cholesky"), columns=ITEMS
    )


def as_survey(values):
    """A slider that piles up at its ends, a sum, a skewed time, and two ordinal items."""
    return values.assign(
        a=(50 + 35 * values["a"]).round().clip(0, 100),
        b=(30 + 6 * values["b"]).round().astype(int),
        e=np.exp(values["e"]),
        d=np.digitize(values["d"], [-1, 0, 1]),
        h=np.digitize(values["h"], [0]),
    )


MEASURED = list("abcefg")


def test_continuous_and_ordinal_items_mix(tmp_path):
    answers = as_survey(draw(3000, 0, effect=0.4))
    answers.loc[::50, "a"] = 999
    fit = learn_structure(
        answers, FACTORS, continuous=MEASURED, missing=[999], levels={"d": range(4)}
    )
    assert fit.graph.edges == [("b", "g")] and fit.family == "gaussian"
    assert (abs(fit.loadings - LOADINGS) <= 4 * fit.standard_errors["loadings"]).all(axis=None)
    assert abs(fit.dependence.iloc[0] - 0.4) < 4 * fit.standard_errors["dependence"].iloc[0]
    # The graph carries the items' levels, also through a file.
    fit.save(tmp_path / "fit.json")
    loaded = StructureFit.load(tmp_path / "fit.json")
    pd.testing.assert_frame_equal(loaded.embed(answers), fit.embed(answers))


@pytest.mark.slow
def test_the_models_take_continuous_items(uncompiled):
    answers, graph = as_survey(draw(1000, 7, effect=0.4)), ItemGraph(FACTORS, [("b", "g")])
    fit, model = (each(answers, graph, continuous=MEASURED) for each in (fit_structure, cca_model))
    assert model["y"].owner.op.graph == fit.graph

    def logp(**changes):
        with pm.Model() as model:
            options = fit.params | changes | {"family": "gaussian", "continuous": MEASURED}
            PairwiseCCA("y", graph, observed=answers, **options)
        return model.compile_logp()({})

    # Three standard errors away, a normal log likelihood has fallen by 4.5 or more.
    moved = fit.dependence + 3 * fit.standard_errors["dependence"]
    assert logp() - logp(dependence=moved) > 3


def test_a_prior_on_the_cutpoints_cannot_pull_the_other_parameters():
    answers, graph = draw(300, 8), ItemGraph(FACTORS, continuous=ITEMS)
    arrays, fit = (
        calibrated_arrays(PairStatistics.read(answers, graph), graph),
        fit_structure(answers, graph),
    )
    corr, slope, cutpoints, dependence = (
        np.array(each, order="C") for each in (fit.corr, fit.slope, fit.cutpoints, fit.dependence)
    )
    pulls = [
        calibrated_loglik(Parameters(corr, slope, scale * cutpoints, dependence), *arrays)[1].corr
        for scale in (1, 0.9)
    ]
    np.testing.assert_allclose(*pulls, atol=1e-6)


def test_a_model_that_misfits_gets_the_loadings_of_maximum_likelihood():
    answers = draw(20_000, 1, edge=(2, 3), effect=0.6)
    answers["d"] += 0.5 * answers["e"]
    observed = answers.corr().to_numpy()

    def discrepancy(x):
        loadings = (LOADINGS > 0) * x[:8, None]
        implied = loadings @ [[1, x[16]], [x[16], 1]] @ loadings.T + np.diag(x[8:16])
        return np.linalg.slogdet(implied)[1] + np.trace(np.linalg.solve(implied, observed))

    best = minimize(discrepancy, np.full(17, 0.5), bounds=[(0.01, 0.99)] * 17).x
    fit = fit_structure(answers, FACTORS, continuous=ITEMS)
    np.testing.assert_allclose(fit.loadings.sum(axis=1), best[:8], atol=0.01)


def test_errors_and_chi_square_hold():
    graph = ItemGraph(FACTORS, [("b", "g")], family="gaussian", continuous=ITEMS)
    slope, squares, statistic = LOADINGS.sum(axis=1) / np.sqrt(ROOM), [], 0
    for seed in range(12):
        answers = draw(1000, seed, effect=0.4)
        fit = fit_structure(answers, graph)
        squares.append((((fit.slope - slope) / fit.standard_errors["slope"]) ** 2).mean())
        statistic += fit.fit_indices["chisq"]
    assert abs(np.mean(squares) - 1) < 4 * np.std(squares) / np.sqrt(11)
    assert 1e-3 < chi2.cdf(statistic, 12 * 18) < 1 - 1e-3


def test_scores_are_those_of_the_regression_on_the_values():
    fit, new = fit_structure(draw(20_000, 2), FACTORS, continuous=ITEMS), draw(500, 3)
    weights = np.linalg.solve(LOADINGS @ CORR @ LOADINGS.T + np.diag(ROOM), LOADINGS @ CORR)
    scores = fit.embed(new).to_numpy()
    assert np.sqrt(np.mean((scores[:, :2] - new.to_numpy() @ weights) ** 2)) < 0.08
    sd = np.sqrt(np.diag(CORR - CORR @ LOADINGS.T @ weights))
    np.testing.assert_allclose(scores[:, 2:].mean(axis=0), sd, atol=0.02)


def test_units_arrays_and_dask_change_nothing():
    answers = as_survey(draw(600, 4))
    answers["c"] = (4 * answers["c"]).round()  # −1 is a value here
    answers.loc[:5, "d"] = np.nan
    fit = fit_structure(answers, FACTORS, continuous=MEASURED)
    array = answers.fillna(-1).to_numpy()
    for other in array, dd.from_pandas(answers, 3), answers.assign(b=0.1 * answers["b"] - 7):
        assert_same_fit(fit, fit_structure(other, FACTORS, continuous=MEASURED))
    assert_same_fit(fit, fit_structure(array, fit.graph))
    np.testing.assert_allclose(fit.embed(array), fit.embed(answers))


def test_dropout_does_not_bias_continuous_items():
    answers = draw(20_000, 5)
    answers.loc[answers["a"] + answers["b"] < 0, list("efgh")] = np.nan
    fit = fit_structure(answers, FACTORS, continuous=ITEMS)
    pair = fit.pairs.set_index(["item_1", "item_2"]).loc["a", "e"]
    true, complete = 0.8 * 0.4 * 0.8, answers["a"].corr(answers["e"])
    assert abs(pair["correlation"] - true) < 3.5 * pair["correlation_se"] < true - complete
    assert abs(fit.corr.iloc[0, 1] - 0.4) < 4 * fit.standard_errors["corr"].iloc[0, 1]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"continuous": list("bcefg")}, "Item 'a' has .* different numbers.*continuous="),
        ({}, {"continuous": ["z"]}, "continuous names 'z'"),
        ({"c": "tall"}, {}, "'c' is continuous, but has the value 'tall'"),
        ({"c": np.inf}, {}, "'c' is continuous, but has the value inf"),
        ({"c": 1.5}, {}, "'c' is constant: every answer is 1.5"),
        ({"c": np.nan}, {}, "'c' has no answer"),
        ({"a": lambda x: x["a"].mask(x.index < 9, -99)}, {}, "value -99 many times.*missing="),
        ({}, {"levels": {"c": [2, 1, 0]}}, "'c' is continuous, so its levels must increase"),
    ],
)
def test_bad_input_is_named(change, options, message):
    with pytest.raises(ValueError, match=message):
        fit_structure(
            as_survey(draw(300, 6)).assign(**change), FACTORS, **{"continuous": MEASURED} | options
        )
