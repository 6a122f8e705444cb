import mpmath
import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import quad
from scipy.special import ndtr, ndtri
from scipy.stats import norm

from pm_shuffle.backend import elementary
from pm_shuffle.cca.families.bivariate_normal import bivariate_normal_cdf
from pm_shuffle.cca.families.correlation import CorrelationLogDet
from pm_shuffle.cca.families.residuals import residual_correlation


@pytest.mark.parametrize("rho", [-0.9999, -0.95, -0.8, -0.2, 0.0, 0.5, 0.92, 0.93, 0.99999])
@pytest.mark.parametrize(("h", "k"), [(0.0, 0.0), (-2.5, 1.0), (0.7, 0.8), (3.0, -3.1)])
def test_bivariate_normal_matches_an_integral(h, k, rho):
    def integrand(x):
        return norm.pdf(x) * ndtr((k - rho * x) / np.sqrt(1 - rho**2))

    kinks = [x for x in k / (rho or 1) + np.array([-0.1, 0, 0.1]) if -9 < x < h]
    expected = quad(integrand, -9, h, points=kinks or None, epsabs=1e-13, limit=200)[0]
    assert bivariate_normal_cdf(h, k, rho) == pytest.approx(expected, abs=1e-11)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.floats(-0.99, 0.99), min_size=6, max_size=6))
def test_log_determinant_and_its_gradient(entries):
    matrix = np.zeros((4, 4))
    matrix[np.triu_indices(4, 1)] = entries
    matrix += matrix.T + np.eye(4)
    value, gradient = CorrelationLogDet().kernel()(matrix)
    least = np.linalg.eigvalsh(matrix)[0]
    if least < -1e-6:
        assert value == -np.inf
    elif least > 1e-6:
        assert value == pytest.approx(np.linalg.slogdet(matrix)[1])
        np.testing.assert_allclose(gradient @ matrix, np.eye(4), atol=1e-7)


@pytest.mark.parametrize(("degrees", "theta"), [((1, 1), 8.0), ((2, 3), 20.0), ((2, 1), -6.0)])
def test_an_edges_correlation_is_that_of_simulated_residuals(degrees, theta):
    rng, n_rows = np.random.default_rng(0), 200_000
    u, level = rng.random((2, n_rows))
    v = -np.log1p(level * np.expm1(-theta) / (level + (1 - level) * np.exp(-theta * u))) / theta
    ranks = [
        np.vstack([own, rng.random((degree - 1, n_rows))]).max(axis=0) ** degree
        for own, degree in zip((u, v), degrees, strict=True)
    ]
    expected = np.corrcoef(ndtri(ranks))[0, 1]
    assert residual_correlation(*degrees, theta) == pytest.approx(expected, abs=4 / n_rows**0.5)


@numba.njit
def elementary_values(x):
    return elementary.exp(-x), elementary.log(x), elementary.mills_ratio(x)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.floats(1e-300, 700) | st.floats(0.5, 8))
def test_the_elementary_functions_match_high_precision(x):
    with mpmath.workdps(40):
        expected = mpmath.exp(-x), mpmath.log(x), mpmath.ncdf(-x) / mpmath.npdf(x)
    np.testing.assert_allclose(elementary_values(x), np.array(expected, float), rtol=2e-14)


def test_their_ends():
    assert elementary_values(np.inf)[::2] == (0, 0) and elementary_values(0.0)[:2] == (1, -np.inf)
