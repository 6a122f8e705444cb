import numpy as np
import pytest
from scipy import optimize

from pm_shuffle import cca_model, learn_structure
from pm_shuffle.cca.pairs import fit as fitting
from pm_shuffle.cca.pairs.fit import fit_graph, minimise
from pm_shuffle.cca.pairs.statistics import PairStatistics
from pm_shuffle.cca.search.chains import chain
from tests.cca.designs import FACTORS, GRAPH


def flat(vector):
    return 0.0, np.zeros(len(vector)), np.zeros((len(vector),) * 2)


def valley(vector):
    """Rosenbrock's function, with its Gauss–Newton curvature."""
    jacobian = np.array([[-20 * vector[0], 10], [-1, 0]])
    return optimize.rosen(vector), lambda: (optimize.rosen_der(vector), 2 * jacobian.T @ jacobian)


def test_scoring_follows_a_curved_valley():
    vector, converged = minimise(valley, flat, np.array([-1.2, 1.0]))
    assert converged
    np.testing.assert_allclose(vector, 1, atol=1e-4)


def test_a_wall_before_the_minimum_is_kept_and_reported():
    vector, converged = minimise(
        valley, lambda x: flat(x) if x[0] < 0 else None, np.array([-1.2, 1])
    )
    assert vector[0] < 0 and not converged


def test_a_step_that_is_not_finite_is_an_error():
    with pytest.raises(FloatingPointError, match="did not converge"):
        minimise(lambda x: (1.0, lambda: (x * np.nan, np.eye(2))), flat, np.ones(2))


@pytest.mark.parametrize("family", ["frank", "gaussian"])
def test_the_point_fit_is_the_minimum_that_scipy_finds(answers, family):
    statistics = PairStatistics.read(answers, GRAPH)
    fit = fit_graph(statistics, GRAPH.with_family(family))

    def loss(vector):
        return (fit.model.misfit(vector)[0] ** 2 / statistics.variance).sum() / 2 + (
            fit.model.penalty(vector)[0]
        )

    scale = np.sqrt(fit.bread.diagonal())
    best = optimize.minimize(
        lambda z: loss(fit.vector + z * scale), np.full(len(scale), 0.5), tol=1e-3
    )
    assert fit.converged and np.abs(best.x).max() < 0.02


def test_a_fit_that_stops_short_is_reported(answers, monkeypatch):
    monkeypatch.setattr(fitting, "_MAX_STEPS", 1)
    with pytest.warns(UserWarning, match="point fit .* did not converge"):
        cca_model(answers, GRAPH)
    with pytest.warns(UserWarning, match="did not converge"):
        fit = learn_structure(answers, FACTORS, method="single_shot")
    assert "The search did not converge" in fit.summary()


def test_a_warm_up_that_does_not_settle_is_reported(answers, monkeypatch):
    monkeypatch.setattr(chain, "_WARM_ROUNDS", 1)
    with pytest.warns(UserWarning, match="search did not converge"):
        learn_structure(answers, FACTORS)


def test_the_search_ends_on_nan(answers, monkeypatch):
    def broken(*args, sample=chain.sample_effects, **kwargs):
        run = sample(*args, **kwargs)
        run.effect[:] = np.nan
        return run

    monkeypatch.setattr(chain, "sample_effects", broken)
    with pytest.raises(FloatingPointError, match="did not converge"):
        learn_structure(answers, FACTORS)
