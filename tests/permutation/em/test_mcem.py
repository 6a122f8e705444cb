import pickle

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import optimize, special

import pm_shuffle as pms
from pm_shuffle.permutation.em import agreement, expectation
from pm_shuffle.permutation.em import fit as em_fit
from pm_shuffle.permutation.em.expectation import TWO_LANES
from tests.permutation.models import QUIET, block_terms, line_model, shuffled_line
from tests.permutation.reference import all_pairings


def fit(model=None, **options):
    return pms.mcem(model, random_seed=1, progressbar=False, **options)


def exact_maximum(function, start):
    """The maximum, and standard errors from second differences."""
    best = optimize.minimize(lambda x: -function(x), start, method="Nelder-Mead", tol=1e-8).x
    steps = 1e-3 * np.eye(len(best))
    hessian = [
        [
            sum(a * b * function(best + a * u + b * v) for a in (1, -1) for b in (1, -1))
            for u in steps
        ]
        for v in steps
    ]
    return best, np.sqrt(np.diag(np.linalg.inv(-np.array(hessian) / 4e-6)))


@pytest.mark.parametrize(("blocks", "tolerance"), [(40, 0.05), (TWO_LANES // 4, 0.2)])
def test_estimates_and_errors_match_the_exact_likelihood(blocks, tolerance):
    rng, labels = np.random.default_rng(0), np.arange(4 * blocks) // 4
    x = rng.normal(size=4 * blocks)
    pairing = pm.draw(pms.HammingPermutation.dist(blocks=labels, gamma=1.0), random_seed=rng)
    y = 1.5 * x[pairing] + rng.normal(size=len(x))
    with pm.Model():
        perm = pms.HammingPermutation("perm", blocks=labels, gamma=pm.Flat("gamma"))
        pm.Normal("y", (pm.Flat("slope") * x)[perm], pm.HalfFlat("sigma"), observed=y)
        found = fit(tolerance=tolerance)
    best, errors = exact_maximum(
        lambda each: special.logsumexp(block_terms(x, y, 4, *each), axis=1).sum(), [1.5, 1, 1]
    )
    assert found.converged
    for name, value, error in zip(("slope", "sigma", "gamma"), best, errors, strict=True):
        assert found.params[name] == pytest.approx(value, abs=4 * tolerance * error)
        assert found.standard_errors[name] == pytest.approx(error, rel=0.15)


@pytest.mark.slow
def test_few_draws_of_a_large_file_do_not_shrink_the_standard_errors():
    rng, n, orders = np.random.default_rng(0), 20_000, all_pairings(4)
    X = rng.normal(size=(n // 4, 4, 8))
    y = rng.permuted(X.sum(axis=2), axis=1) / 2 + rng.normal(size=(n // 4, 4))
    with pm.Model():
        perm = pms.BlockPermutation("perm", np.arange(n) // 4)
        mean = X.reshape(n, 8) @ pm.Flat("beta", shape=8)
        pm.Normal("y", mean[perm], 1, observed=y.ravel())
        fits = [pms.mcem(random_seed=seed, progressbar=False) for seed in range(20)]
    # The exact information, by Louis's identity over each block's 24 orders.
    residuals = y[:, None] - (X @ fits[0].params["beta"])[:, orders]
    chances = special.softmax(-(residuals**2).sum(axis=2) / 2, axis=1)[..., None]
    gradients = np.einsum("bor,bork->bok", residuals, X[:, orders])
    spread = np.sqrt(chances) * (gradients - (chances * gradients).sum(axis=1, keepdims=True))
    information = np.einsum("brk,brl->kl", X, X) - np.einsum("bok,bol->kl", spread, spread)
    exact = np.sqrt(np.diag(np.linalg.inv(information))).mean()
    ratios = [  # a fit's errors also allow for its own Monte Carlo error
        x.standard_errors["beta"].mean() / np.hypot(1, x.history["monte_carlo_error"].iloc[-1])
        for x in fits
    ] / exact
    assert abs(ratios.mean() - 1) < 4 * ratios.std(ddof=1) / np.sqrt(20) < 0.03


def test_a_matching_is_fitted_to_its_exact_maximum():
    rng = np.random.default_rng(1)
    x, y, scores = (
        np.array([-1, 0.2, 1.4]),
        np.array([2.2, -2.5, 0.3, 0.9]),
        rng.normal(1, 1, (4, 3)),
    )
    with pm.Model():
        match = pms.Matching("match", scores)
        pm.Normal("y", pt.concatenate([pm.Normal("slope", 1.5, 0.5) * x, [0.0]])[match], observed=y)
        found = fit()
    pairings = all_pairings(4, 3)
    prior = np.pad(scores, [(0, 0), (0, 1)])[range(4), pairings].sum(axis=1)

    def posterior(slope):
        errors = y - slope * np.append(x, 0)[pairings]
        return special.logsumexp(prior - (errors**2).sum(axis=1) / 2) - 2 * (slope[0] - 1.5) ** 2

    best, error = exact_maximum(posterior, [1.5])
    assert found.params["slope"] == pytest.approx(best[0], abs=0.1 * error[0])
    assert pms.match_probabilities(found).shape == (4, 3)


def test_a_fit_feeds_the_results_the_sampler_and_arviz(line):
    found, posterior = pickle.loads(pickle.dumps(fit(line["model"]))), line["trace"]["posterior"]
    assert found.converged
    assert found.params["slope"] == fit(line["model"]).params["slope"]
    assert found.history["slope"].iloc[-1] == found.params["slope"]
    assert found.standard_errors["slope"] == pytest.approx(float(posterior["slope"].std()), rel=0.2)
    gaps = pms.mismatch_probabilities(found) - pms.mismatch_probabilities(line["trace"])
    assert abs(gaps).max() < 0.15
    assert sorted(pms.best_match(found)) == list(range(200))
    summary = az.summary(found.to_inference_data(), var_names=["slope"], round_to=4)
    assert summary["sd"].item() == pytest.approx(found.standard_errors["slope"], rel=0.15)
    trace = pm.sample(20, tune=20, chains=1, model=line["model"], initvals=found.initvals, **QUIET)
    assert abs(trace["posterior"]["slope"] - found.params["slope"]).max() < 0.7


def test_two_threads_agree_with_one_and_repeat_for_a_seed(monkeypatch):
    x, y, _ = shuffled_line(2000, rate=0.6)  # so much is missing that both lanes probe
    model = line_model(x, y)
    alone = fit(model, tolerance=0.1)
    monkeypatch.setattr(expectation, "TWO_LANES", 2000)
    found = fit(model, tolerance=0.1)
    assert found.history.equals(fit(model, tolerance=0.1).history)
    for name, error in alone.standard_errors.items():
        assert 0 < abs(found.params[name] - alone.params[name]) < 4 * np.sqrt(2) * 0.1 * error
        assert found.standard_errors[name] == pytest.approx(error, rel=0.25)


def test_a_parameter_does_not_overwrite_a_column_of_the_history():
    x, y, _ = shuffled_line(50)
    with pm.Model():
        perm = pms.HammingPermutation("perm", 50, mismatch_rate=0.2)
        pm.Normal("y", (pm.Flat("step") * x)[perm], observed=y)
        found = fit()
    assert found.history["step_"].iloc[-1] == found.params["step"] > 2
    assert found.history["step"].iloc[-1] < 1


def test_it_says_when_it_has_not_converged(line, caplog):
    assert not fit(line["model"], max_iterations=1, tolerance=1e-3).converged
    assert "did not converge" in caplog.text


def test_the_baselines_overfit_as_the_talk_says():
    x, y, _ = shuffled_line(100)
    model = line_model(x, y, lambda: pms.HammingPermutation("perm", 100, mismatch_rate=0.2))
    joint, uniform, talk, ours = (
        fit(model, method=x) for x in ("joint", "uniform", "talk", "mcem")
    )
    sorted_slope = np.sort(x) @ np.sort(y) / (x @ x)
    assert joint.params["slope"] == pytest.approx(sorted_slope, rel=1e-3)
    assert joint.params["sigma"] < 0.5 * ours.params["sigma"]
    assert pms.mismatch_probabilities(uniform).mean() > 0.9
    assert talk.params["slope"] == pytest.approx(ours.params["slope"], abs=0.2)


@pytest.mark.slow
def test_a_clean_file_gives_the_plain_fit():
    x, y, _ = shuffled_line(500, rate=0, noise=0.3)
    found = fit(line_model(x, y))
    assert found.converged
    assert found.params["rate"] < 0.005
    assert found.params["slope"] == pytest.approx(x @ y / (x @ x), abs=0.003)


GROUP = np.arange(12) % 3


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        (lambda: pm.Normal("a", 0, pm.HalfNormal("s"), shape=3)[GROUP], "`a`.*`s`.*pm.sample"),
        (lambda: (pm.Normal("z", shape=3) * pm.HalfNormal("s"))[GROUP], "`z`.*`s`.*pm.sample"),
        (lambda: pm.HalfNormal("s") * pm.Normal("z", shape=3)[GROUP], "`z`.*`s`.*pm.sample"),
        (lambda: (pm.Normal("z", shape=3) / pt.sqrt(pm.Gamma("t", 2, 2)))[GROUP], "`z`.*`t`"),
        (
            lambda: pt.exp(pm.Normal("s")) * (GROUP - 0.5) * pm.Normal("z", shape=3)[GROUP],
            "`z`.*`s`",
        ),
        (lambda: (np.eye(3)[GROUP] @ pm.Normal("z", shape=3)) * pm.HalfNormal("s"), "`z`.*`s`"),
        (lambda: pm.Normal("z", shape=12).cumsum() * pm.HalfNormal("s"), "`z`.*`s`"),
        (lambda: pm.Normal("a", pm.Normal("m"), tau=pm.Gamma("t", 2, 2), shape=12), "`a`.*`t`"),
        (lambda: pm.Poisson("k", 3) * GROUP, "discrete.*`k`"),
        (lambda: pm.Normal("b", shape=2000)[GROUP], "1,000 parameters"),
    ],
)
def test_models_without_a_useful_maximum_are_refused(mean, message):
    with pm.Model(), pytest.raises(ValueError, match=message):
        pm.Normal("y", mean()[pms.HammingPermutation("p", 12, gamma=2)], observed=np.ones(12))
        fit(compile_kwargs={"mode": "FAST_COMPILE"})


@pytest.mark.parametrize(
    "outcome",
    [
        lambda p, y: pm.Normal("y", pm.Normal("a", pm.Normal("m"), shape=3)[GROUP][p], observed=y),
        lambda p, y: pm.StudentT(
            "y", 4, mu=pm.StudentT("a", 4, mu=pm.Normal("m"), shape=3)[GROUP][p], observed=y
        ),
        lambda p, y: pm.Beta(
            "y", mu=pm.Beta("a", 2, 2, shape=3)[GROUP][p], nu=pm.Gamma("nu", 5, 1), observed=y
        ),
    ],
)
def test_effects_whose_scale_is_fixed_are_accepted(outcome):
    with pm.Model():
        outcome(pms.HammingPermutation("p", 12, gamma=4), np.linspace(0.2, 0.8, 12))
        assert fit(
            compile_kwargs={"mode": "FAST_COMPILE"}, max_iterations=1, method="joint"
        ).params["a"].shape == (3,)


@pytest.mark.parametrize("counts", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_covariates_units_and_origin_do_not_matter(counts):
    x, y, pairing = shuffled_line(500)
    with pm.Model():
        X, beta = pm.Data("X", np.ones((500, 3))), pm.Flat("beta", shape=3)
        mean = (X @ beta)[pms.HammingPermutation("perm", 500, mismatch_rate=pm.Beta("rate", 1, 4))]
        if counts:
            y = np.random.default_rng(1).poisson(np.exp(1 + x[pairing]))
            pm.Poisson("y", pt.exp(mean), observed=y)
        else:
            pm.Normal("y", mean, pm.HalfFlat("sigma"), observed=y)
        found = []
        for unit, origin in [(1, 0), (1e-9, 0), (1e12, 0), (5, 2000), (1e7, 1.7e9), (1, 1e8)]:
            square = (unit * x + origin) ** 2 if origin == 2000 else x**2
            pm.set_data({"X": np.column_stack([x**0, unit * x + origin, square])})
            result = fit(tolerance=0.05)
            assert result.converged
            k, unit = (2, unit**2) if origin == 2000 else (1, unit)
            if not found:
                found = [result.params["beta"], result.standard_errors["beta"]]
            gap = result.params["beta"][k] * unit - found[0][k]
            assert abs(gap) < 4 * np.sqrt(2) * 0.05 * found[1][k]
            assert result.standard_errors["beta"][k] * unit == pytest.approx(found[1][k], rel=0.2)
        pm.set_data({"X": np.column_stack([x**0, x, 3 * x + 1])})
        collinear = fit(tolerance=0.3)
    assert not collinear.converged
    with pytest.raises(ValueError, match="no standard errors"):
        collinear.to_inference_data()


@pytest.mark.slow
def test_seeds_agree_on_a_weak_match_predictor_or_do_not_converge():
    x, y, _ = shuffled_line(150, rate=0.08, noise=2.0, seed=1)
    quality = np.random.default_rng(2).normal(size=150)
    with pm.Model():
        rate = pm.math.sigmoid(pm.Flat("level") + pm.Flat("effect") * quality)
        perm = pms.HammingPermutation("perm", 150, mismatch_rate=rate)
        pm.Normal("y", (pm.Flat("slope") * x)[perm], 2.0, observed=y)
        options = {"tolerance": 0.1, "max_iterations": 10, "progressbar": False}
        fits = [pms.mcem(random_seed=seed, **options) for seed in range(3)]
    done = [
        (each.params["effect"], each.standard_errors["effect"]) for each in fits if each.converged
    ]
    assert all(abs(a - b) < min(error, 1) for (a, error) in done for b, _ in done)


def test_a_second_run_that_ends_elsewhere_denies_convergence(monkeypatch, caplog):
    x, y, _ = shuffled_line(100, noise=0.3)
    with pm.Model():
        perm = pms.HammingPermutation("perm", 100, mismatch_rate=0.2)
        pm.Normal("y", (abs(pm.Flat("slope", initval=3)) * x)[perm], 0.3, observed=y)
        monkeypatch.setattr(agreement, "_MOSTLY_MISSING", 0)  # so that the slope is in doubt
        assert fit().converged
        signs, start = iter([1, -1]), em_fit.find_start
        monkeypatch.setattr(
            em_fit,
            "find_start",
            lambda *args: start(*args) | {"slope": np.array(3.0 * next(signs))},
        )
        assert not fit().converged
    assert "`slope` came out as 3" in caplog.text.replace("2.9", "3")


@pytest.mark.slow
def test_a_rate_far_above_its_prior_is_found():
    x, y, _ = shuffled_line(1000, rate=0.8, noise=0.2)
    found = fit(line_model(x, y))
    assert found.params["rate"] == pytest.approx(0.8, abs=0.05)
    assert found.params["sigma"] == pytest.approx(0.2, abs=0.08)
