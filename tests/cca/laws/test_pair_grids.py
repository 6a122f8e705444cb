import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import ndtr
from scipy.stats import norm

from pm_shuffle.cca.laws.pair_grids import VALUE, cells, pair_cdfs


def frank_table(slope, cuts, rho, theta, degree, sign):
    """The table of a Frank edge from its definition, on a fine grid of independent normals."""
    nodes = np.linspace(-7, 7, 281)
    mass = np.outer(*[norm.pdf(nodes) * 0.05] * 2)
    factors = nodes[:, None] + 0 * nodes, rho * nodes[:, None] + np.sqrt(1 - rho**2) * nodes
    levels = []
    for x, a, cut, s in zip(factors, slope, cuts, sign, strict=True):
        ends = np.concatenate([[-np.inf], cut, [np.inf]])[::s]
        levels.append(ndtr(s * (ends[:, None, None] - a * x)))
    u, v = levels[0][:, None], levels[1][None, :]
    a, b = u ** (1 / degree[0]), v ** (1 / degree[1])
    inside = np.exp(-theta * a) * -np.expm1(-theta * b) + np.exp(-theta * b) - np.exp(-theta)
    copula = -np.log(inside / -np.expm1(-theta)) / theta
    joint = copula * u ** (1 - 1 / degree[0]) * v ** (1 - 1 / degree[1])
    return cells((joint * mass).sum(axis=(2, 3)))[:: sign[0], :: sign[1]]


CUTS = np.array([[-0.9, 0.4], [0.3, np.inf]])


def grids(slope, cuts, rho, theta, degree, sign):
    links = np.array([[0, 1, *degree, *sign]])
    return pair_cdfs(links, np.array([rho]), np.array([theta]), np.array(slope), cuts)[0]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    slope=st.tuples(st.floats(-3, 3), st.floats(-3, 3)),
    rho=st.floats(-0.98, 0.98) | st.just(1.0),
    theta=st.floats(0.01, 35) | st.floats(-35, -0.01),
    degree=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    sign=st.tuples(*[st.sampled_from([1, -1])] * 2),
)
def test_frank_pair_matches_its_definition(slope, rho, theta, degree, sign):
    table = cells(grids(slope, CUTS, rho, theta, degree, sign)[VALUE])
    expected = frank_table(slope, [CUTS[0], CUTS[1, :1]], rho, theta, degree, sign)
    np.testing.assert_allclose(table[:, :2], expected, atol=1e-5)
    np.testing.assert_allclose(table[:, 2], 0, atol=1e-15)


@pytest.mark.parametrize(
    ("degree", "theta"), [((0, 0), 0.4), ((1, 1), 12.0), ((3, 2), -6.0), ((2, 4), 0.0)]
)
@pytest.mark.parametrize("rho", [0.6, 1.0])
def test_derivatives_match_differences(degree, theta, rho):
    def at(shift):
        slope, cuts = np.array([1.2, -0.7]) + shift[:2], CUTS + shift[2:4, None]
        return grids(slope, cuts, rho + shift[4], theta + shift[5], degree, (1, -1))

    exact = at(np.zeros(6))
    for index, shift in enumerate(np.eye(6) * 1e-3):
        if index != 4 or rho < 1:
            difference = (at(shift)[VALUE] - at(-shift)[VALUE]) / 2e-3
            np.testing.assert_allclose(exact[index + 1], difference, atol=5e-5)


@pytest.mark.parametrize("slope", [0.0, 1e6])
def test_extreme_parameters_stay_finite(slope):
    for theta in -300.0, 1e-12, 300.0:
        assert np.isfinite(grids([slope, 1.0], CUTS, 0.99999, theta, (2, 1), (1, 1))).all()
