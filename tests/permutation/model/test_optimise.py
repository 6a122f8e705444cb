"""The optimiser and the whitening, on functions whose answers are known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

from pm_shuffle.permutation.model import optimise

_rng = np.random.default_rng(0)
Z = np.column_stack([np.ones(200), _rng.normal(size=(200, 2))])
COUNTS = _rng.poisson(np.exp(Z @ [1, 0.5, -0.3]))


def poisson(X):
    @np.errstate(all="ignore")
    def function(beta):
        mean = np.exp(X @ beta)
        return COUNTS @ (X @ beta) - mean.sum(), (COUNTS - mean) @ X

    return function


@given(st.floats(-9, 12), st.floats(-2, 9))
def test_the_peak_and_its_curvature_are_found_in_any_units(log_unit, log_origin):
    unit = 10**log_unit
    function = poisson((Z + [0, 10**log_origin, 0]) * [1, unit, 1])  # noqa: RUF005
    x, root = np.zeros(3), None
    for _ in range(3):
        root, is_peak = optimise.whiten(function, x, root)
        x = optimise.maximise(function, x, root, 20, 1e-8)
    best = optimize.root(lambda beta: poisson(Z)(beta)[1], [1, 0, 0]).x
    errors = np.sqrt(np.diag(np.linalg.inv(Z.T * np.exp(Z @ best) @ Z)))
    assert is_peak
    np.testing.assert_allclose(x[1:] * [unit, 1], best[1:], atol=0.01 * errors.min())
    np.testing.assert_allclose(np.linalg.norm(root, axis=1)[1:] * [unit, 1], errors[1:], rtol=0.01)
    np.testing.assert_allclose(optimise.coordinates(root, root @ [1, 2, 3]), [1, 2, 3], rtol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        poisson(Z * [1, 1, 0]),
        poisson(Z[:, [0, 1, 1]] * [1, 1, 3]),
        lambda x: (x * [-1, 1, -1] @ x / 2, x * [-1, 1, -1]),
    ],
    ids=["unused", "collinear", "saddle"],
)
def test_a_ridge_or_a_saddle_is_no_peak_however_often_it_is_whitened(function):
    root = None
    for _ in range(30):
        root, is_peak = optimise.whiten(function, np.array([1, 0.2, 0.1]), root)
        assert not is_peak
        assert np.isfinite(root).all()


def test_the_optimiser_follows_a_curved_valley_and_backs_out_of_overflow():
    def valley(x):
        return (-optimize.rosen(x), -optimize.rosen_der(x)) if x[0] < 1.5 else (-np.inf, x * np.nan)

    found = optimise.maximise(valley, np.array([-1.2, 1.0]), 10 * np.eye(2), 500, 1e-14)
    np.testing.assert_allclose(found, 1, atol=1e-4)
