"""Survey weights under `adjust`, against weighted least squares and a known population."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pm_shuffle as pms
from pm_shuffle.permutation.graph.weights import without_weights
from tests.permutation.models import displace

N = 1500


def survey(rng):
    """The slope is 1 in one half of the population and 3 in the other, which is seldom asked."""
    rare, x = rng.random(N) < 0.15, rng.normal(size=N)
    return x, (1 + 2 * rare) * x + rng.normal(size=N), np.where(rare, 850.0, 150.0)


def weighted(rate, prior=pms.HammingPermutation):
    with pm.Model() as model:
        x, y, w = (pm.Data(name, np.ones(N)) for name in "xyw")
        perm = prior("p", N, mismatch_rate=rate())
        law = pm.Normal.dist((pm.Flat("slope") * x)[perm], pm.HalfFlat("sigma"))
        pm.Potential("fit", w[perm] * pm.logp(law, y))
    return model


def adjust(model, x, y, w, seed=1):
    pm.set_data({"x": x, "y": y, "w": w}, model=model)
    return pms.adjust(model, random_seed=seed, progressbar=False)


def test_errors_are_the_designs_and_cover_the_populations_slope():
    rng, model = np.random.default_rng(0), weighted(lambda: pm.Data("rate", 0.0))
    x, y, w = survey(rng)
    fit, slope = adjust(model, x, y, w), (w * x) @ y / ((w * x) @ x)
    error = np.linalg.norm(w * x * (y - slope * x)) / ((w * x) @ x)
    assert fit.params["slope"] == pytest.approx(slope, abs=0.02 * error)
    assert fit.standard_errors["slope"] == pytest.approx(error, rel=0.01)
    assert "sampling weights" in str(fit)

    pm.set_data({"rate": 0.2}, model=model)
    found = []
    for seed in range(40):
        x, y, w = survey(rng)
        fit = adjust(model, x, y[displace(N, rng.binomial(N, 0.2) / N, rng)], w, seed)
        found.append((fit.params["slope"] - 2) / fit.standard_errors["slope"])
    assert abs(np.mean(found)) < 4.5 / np.sqrt(40)
    assert 1e-5 < stats.chi2.cdf(np.sum(np.square(found)), 40) < 1 - 1e-5


@pytest.mark.slow
def test_weights_do_not_pass_for_wrong_links_whatever_their_scale():
    rng, model = np.random.default_rng(1), weighted(lambda: pm.Beta("rate", 1, 4))
    x, w = rng.normal(size=N), rng.lognormal(0, 0.7, N) * (rng.random(N) < 0.9)
    y = (3 * x + rng.normal(size=N))[displace(N, 0.2, rng)]
    fit, raw, even = (adjust(model, x, y, each) for each in (w, 5000 * w, np.ones(N)))
    error = fit.standard_errors["slope"]
    assert abs(fit.params["slope"] - 3) < 3 * error < 0.6
    assert raw.params["slope"] == pytest.approx(fit.params["slope"], abs=0.1 * error)
    assert raw.standard_errors["slope"] == pytest.approx(error, rel=0.05)
    assert fit.params["rate"] == pytest.approx(even.params["rate"], abs=0.01)


@pytest.mark.parametrize(
    ("term", "plain"),
    [
        (lambda w, f: w * f, lambda f: f),
        (lambda w, f: -0.5 * (f * w).sum() + 1, lambda f: 1 - f.sum() / 2),
        (lambda w, f: pt.broadcast_to(w * f, (3,))[[0, 2]], lambda f: f[[0, 2]]),
        (lambda w, f: w @ f, lambda f: f.sum()),
        (lambda w, f: (w[:, None] * f[:, None]).mean(), lambda f: f.mean()),
        (lambda w, f: w * f - pt.exp(f), None),
        (lambda w, f: 2 * f + w, None),
    ],
)
def test_only_a_factor_of_whole_rows_is_a_weight(term, plain):
    slope, pairing, values = pt.dscalar(), pt.ivector(), np.array([1.0, 4.0, 9.0])
    given = term(pt.constant(values + 1), ((slope * values)[pairing]) ** 2)
    found = without_weights(given, pairing, [slope])
    if plain is None:
        assert found is given
    else:
        point = {slope: 1, pairing: np.arange(3, dtype=np.int32)}
        np.testing.assert_allclose(found.eval(point, mode="FAST_COMPILE"), plain(values**2))


@pytest.mark.usefixtures("uncompiled")
def test_weights_are_refused_where_the_fit_would_rest_on_the_rows_law():
    model = weighted(lambda: 0, lambda *_, **__: pms.BlockPermutation("p", np.arange(N) // 3))
    with pytest.raises(ValueError, match="weighted likelihood only where most links"):
        adjust(model, *survey(np.random.default_rng(0)))
