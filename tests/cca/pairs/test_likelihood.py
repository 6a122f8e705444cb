import numpy as np
import pytest

from pm_shuffle.cca.data.rows import read_rows
from pm_shuffle.cca.families.correlation import draw_correlated
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.laws.draws import draw_answers
from pm_shuffle.cca.laws.parameters import Parameters
from pm_shuffle.cca.pairs.fit import fit_graph
from pm_shuffle.cca.pairs.likelihood import (
    calibrated_arrays,
    calibrated_loglik,
    composite_arrays,
    composite_loglik,
)
from pm_shuffle.cca.pairs.statistics import PairStatistics
from pm_shuffle.cca.pairs.tables import PairTables

EDGES = [("e", "a"), ("a", "f"), ("g", "h")]
GRAPH = ItemGraph({"f": list("abcd"), "g": list("efgh")}, EDGES, reversed=["f"])
CORR = np.array([[1, 0.4], [0.4, 1]])
SLOPE = np.array([1.0, 0.8, 1.3, -0.7, 0.9, -1.1, 1.2, 1.0])
CUTPOINTS = np.array([[-0.5, 0.6], [0.2, np.inf]] * 4)
DEPENDENCE = {"frank": np.array([6.0, 4.0, -3.0]), "gaussian": np.array([0.4, 0.3, -0.3])}


def truth(family):
    return Parameters(CORR, SLOPE, CUTPOINTS, DEPENDENCE[family])


def draw(family, n_rows, seed=0):
    rng = np.random.default_rng(seed)
    latent = draw_correlated(rng, n_rows, CORR)
    codes = draw_answers(
        rng, GRAPH.with_family(family), latent, SLOPE, CUTPOINTS, DEPENDENCE[family]
    )
    codes[rng.random(codes.shape) < 0.1] = -1
    return PairTables.count(read_rows(codes, GRAPH.items))


def likelihood(kind, tables, family):
    if kind == "composite":
        return composite_loglik, composite_arrays(tables, GRAPH.with_family(family))
    return calibrated_loglik, calibrated_arrays(
        PairStatistics.estimate(tables), GRAPH.with_family(family)
    )


@pytest.mark.parametrize("family", DEPENDENCE)
@pytest.mark.parametrize("kind", ["composite", "calibrated"])
def test_gradients_match_differences(kind, family):
    function, arrays = likelihood(kind, draw(family, 2000), family)
    point = [CORR, SLOPE, CUTPOINTS, DEPENDENCE[family]]
    gradient = function(Parameters(*point), *arrays)[1]
    for which, parameter in enumerate(point):
        for index in zip(*np.nonzero(np.isfinite(parameter)), strict=True):
            ends = []
            for shift in 1e-5, -1e-5:
                moved = [each.copy() for each in point]
                moved[which][index] += shift
                ends.append(function(Parameters(*moved), *arrays)[0])
            expected = (ends[0] - ends[1]) / 2e-5
            assert gradient[which][index] == pytest.approx(expected, rel=1e-3, abs=1e-2)


@pytest.mark.parametrize("family", DEPENDENCE)
def test_composite_value_is_minus_the_entropy_of_large_tables(family):
    tables = draw(family, 200_000)
    function, arrays = likelihood("composite", tables, family)
    value = function(truth(family), *arrays)[0]
    shares = tables.joint / tables.joint.sum(axis=(1, 2), keepdims=True)
    saturated = (tables.joint * np.log(np.where(shares > 0, shares, 1))).sum()
    # Twice the gap has the mean 142, the tables' free cells. A wrong edge costs thousands.
    assert 0 < 2 * (saturated - value) < 400


@pytest.mark.parametrize("family", DEPENDENCE)
def test_calibrated_deviance_at_the_truth_is_chi_square(family):
    deviances = []
    for seed in range(30):
        function, arrays = likelihood("calibrated", draw(family, 3000, seed), family)
        deviances.append(-2 * function(truth(family), *arrays)[0])
    n_parameters = 1 + 8 + 12 + 3
    assert np.mean(deviances) == pytest.approx(n_parameters, abs=4 * np.sqrt(2 * n_parameters / 30))


@pytest.mark.parametrize("family", DEPENDENCE)
def test_standard_errors_match_the_spread_of_estimates(family):
    scores = []
    for seed in range(60):
        fit = fit_graph(
            PairStatistics.estimate(draw(family, 8000, seed)), GRAPH.with_family(family)
        )
        errors, finite = fit.standard_errors(), np.isfinite(CUTPOINTS)
        gaps = [
            (fit.parameters.slope - SLOPE) / errors.slope,
            (fit.parameters.cutpoints[finite] - CUTPOINTS[finite]) / errors.cutpoints[finite],
            [(fit.parameters.corr[0, 1] - CORR[0, 1]) / errors.corr[0, 1]],
            (fit.parameters.dependence - DEPENDENCE[family]) / errors.dependence,
        ]
        scores.append(np.concatenate(gaps))
    # The root mean square of 60 standard normals has the standard error 0.09.
    np.testing.assert_allclose(np.sqrt(np.mean(np.square(scores), axis=0)), 1, atol=0.35)
