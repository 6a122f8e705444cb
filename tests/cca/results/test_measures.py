import json

import numpy as np
import pytest

from pm_shuffle import ItemGraph, fit_structure
from tests.cca.designs import CORR, GRAPH, from_loadings
from tests.cca.results.lavaan_indices import FACTORS, PATH, complete_rows

LAVAAN = json.loads(PATH.read_text())


@pytest.fixture(scope="module")
def fits():
    large = ItemGraph(FACTORS, [("N1", "N2")], cross_loadings=[("E", "N4")], family="gaussian")
    answers, anchors = complete_rows(), {"A": "A1", "E": "E1"}
    graphs = {"small": FACTORS, "large": large}
    return {name: fit_structure(answers, x, anchors=anchors) for name, x in graphs.items()}


@pytest.mark.parametrize("name", ["small", "large"])
def test_the_indices_are_lavaans(fits, name):
    indices = fits[name].fit_indices
    assert list(indices.index) == ["chisq", "df", "cfi", "tli", "rmsea", "srmr"]
    assert indices["chisq"] == pytest.approx(LAVAAN[name][0], rel=0.01)
    np.testing.assert_allclose(indices[1:], LAVAAN[name][1:], atol=0.005)


def test_the_loadings_are_near_lavaans(fits):
    gaps = fits["large"].loadings.to_numpy().ravel() - LAVAAN["loadings"]
    assert (abs(gaps) <= LAVAAN["errors"]).all()


def test_two_fits_are_compared(fits):
    table = fits["small"].compare(fits["large"])
    assert table.loc["this", "df_diff"] == 2 and np.isnan(table.loc["other", "p_value"])
    assert table.loc["this", "chisq_diff"] == pytest.approx(LAVAAN["difference"], rel=0.01)
    with pytest.raises(ValueError, match="same rows"):
        fits["small"].compare(fit_structure(complete_rows()[::2], FACTORS))


def test_omega_is_the_share_of_a_sum_that_its_factor_explains():
    graph = ItemGraph(GRAPH.factors, [("e", "f")], cross_loadings=[("g", "a")], family="gaussian")
    loadings, residuals = np.zeros((12, 3)), np.eye(12)
    loadings[*graph.loadings], residuals[[4, 5], [5, 4]] = [0.7, -0.6, 0.5, 0.6] * 3 + [-0.3], 0.4
    fit = fit_structure(from_loadings(loadings, 50_000, residuals=residuals)[0], graph)

    rng, room = np.random.default_rng(1), np.sqrt(1 - (loadings @ CORR * loadings).sum(axis=1))
    latent, noise = (rng.multivariate_normal(0 * x[0], x, 200_000) for x in (CORR, residuals))
    sums = (latent @ loadings.T + room * noise).reshape(-1, 3, 4) @ [1, -1, 1, 1]
    expected = np.corrcoef(sums.T, latent.T).diagonal(3) ** 2
    np.testing.assert_allclose(fit.reliability, expected, atol=0.015)
