import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import stats

from pm_shuffle import correlation_prior, cutpoints_prior, residual_prior
from pm_shuffle.cca.models import priors
from pm_shuffle.cca.models.transforms import Rescaled
from tests.cca.reference import numbered_graph

pytestmark = pytest.mark.usefixtures("uncompiled")


def test_every_correlation_has_the_lkj_margin():
    graph = numbered_graph(4, [], n_factors=4)
    with pm.Model():
        corr = correlation_prior("corr", graph, eta=1.5)
    draws = pm.draw(corr, 1500, random_seed=0)
    assert (np.linalg.eigvalsh(draws) > 0).all()
    for first, second in zip(*np.triu_indices(4, 1), strict=True):
        assert stats.kstest(draws[:, first, second], stats.beta(2.5, 2.5, -1, 2).cdf).pvalue > 2e-4
    root = priors.correlation_root(pt.constant(priors.partial_shares(draws[0])), graph).eval()
    np.testing.assert_allclose(root @ root.T, draws[0], atol=1e-12)


def test_cutpoints_give_dirichlet_shares():
    slope = np.array([0.5, -2.0, 1.0])
    with pm.Model():
        cutpoints = cutpoints_prior("cutpoints", numbered_graph(3, []), [4, 2, 3], slope)
    thresholds = pm.draw(cutpoints, 1500, random_seed=0) / np.sqrt(1 + slope[:, None] ** 2)
    shares = np.diff(stats.norm.cdf(thresholds), prepend=0, append=1)
    for item, size in enumerate([4, 2, 3]):
        assert (shares[:, item, size:] == 0).all()
        for share in shares[:, item, :size].T:
            assert stats.kstest(share, stats.beta(1, size - 1).cdf).pvalue > 1e-4
    start = pt.constant(priors.level_shares(thresholds[0]))
    again = priors.cutpoints_from_shares(start, np.array([4, 2, 3]), pt.zeros(3))
    np.testing.assert_allclose(again.eval(), thresholds[0])


def test_residual_draws_and_density_on_a_complete_graph_are_lkj():
    with pm.Model():
        dependence = residual_prior("r", numbered_graph(3, [(0, 1), (2, 1), (0, 2)]), eta=2)
    for column in pm.draw(dependence, 300, random_seed=0).T:
        assert stats.kstest(column, stats.beta(2.5, 2.5, -1, 2).cdf).pvalue > 3e-4
    determinant = 1 + 2 * 0.5 * 0.2 * -0.3 - 0.25 - 0.04 - 0.09
    assert pm.logp(dependence, [0.5, 0.2, -0.3]).eval() == pytest.approx(np.log(determinant))
    assert pm.logp(dependence, [0.9, 0.9, -0.9]).eval() == -np.inf


@pytest.mark.parametrize(
    ("link", "sign"), [("logistic", None), ("tanh", None), ("stretch", np.array([0, 1, -1]))]
)
@pytest.mark.parametrize("mixing", [1, np.array([[1, 0.3, -0.2], [0.5, 1, 0], [0.1, -0.4, 1]])])
def test_a_transform_has_its_inverse_and_jacobian(link, sign, mixing):
    transform, free = Rescaled(mixing * np.array([0.1, 0.5, 0.7]), link, 3.0, sign), pt.dvector()
    value = transform.backward(free)
    outputs = [transform.forward(value), transform.log_jac_det(free), pt.jacobian(value, free)]
    point = np.array([2.0, -1.5, 0.4])
    again, log_jacobian, jacobian = pytensor.function([free], outputs)(point)
    np.testing.assert_allclose(again, point)
    np.testing.assert_allclose(log_jacobian, np.linalg.slogdet(jacobian)[1])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda graph: correlation_prior("x", graph, eta=0), "eta"),
        (lambda graph: residual_prior("x", graph, eta=0.5), "eta"),
        (lambda graph: cutpoints_prior("x", graph, 1, 1.0), "n_levels"),
        (lambda graph: cutpoints_prior("x", graph, [2, 3], 1.0), "n_levels"),
    ],
)
def test_bad_arguments(build, message):
    with pm.Model(), pytest.raises(ValueError, match=message):
        build(numbered_graph(4, [(0, 1)]))
