"""FalseLinks, and a Matching with stand-ins, against enumeration."""

from itertools import product

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import optimize, sparse, special, stats

import pm_shuffle as pms
from pm_shuffle.permutation.model.compiled import compile_model
from pm_shuffle.permutation.results.store import PairingStore
from tests.permutation.models import QUIET
from tests.permutation.reference import FALSE_ALARM, invariance_p_value, log_weights, p_value

FAST = "FAST_COMPILE"
BLOCKS, RATES = np.array(list("abaaba")), np.array([0.2, 0.5, 0.4, 0.3, 0.6, 0.1])
SCORES = np.array([[1.0, -1, 0, -np.inf], [0.5, -np.inf, 1, 0], [-np.inf, 0, -1, 0.3]])
X, Y = np.array([0.0, 1.0, -0.7, 0.6, 0.2, 1.4]), np.array([0.8, 0.1, -0.4, 0.0, 1.1, 0.5])


def false_weights(blocks, rates):
    others = (blocks[:, None] == blocks) & ~np.eye(len(blocks), dtype=bool)
    return np.diag(1 - rates) + others * (rates / others.sum(axis=1))[:, None]


def law(kind):
    """The prior's class and arguments, its values with their log probabilities, and m."""
    if kind == "false":
        rates = np.select([np.arange(6) == 0, np.arange(6) == 3], [0, 1], RATES)
        every = np.array(list(product(*(np.flatnonzero(b == BLOCKS) for b in BLOCKS))), np.int32)
        with np.errstate(divide="ignore"):
            logs = log_weights(every, np.log(false_weights(BLOCKS, rates)))
        options = {"mismatch_rate": RATES, "blocks": BLOCKS, "safe": [0], "wrong": [3]}
        return pms.FalseLinks, options, every, logs, 6
    every = np.array(list(product(range(-4, 4), repeat=3)), np.int32)
    logs = log_weights(every, np.hstack([SCORES, np.full((3, 4), -np.log(4))]))
    logs[[len(set(p[p >= 0])) < (p >= 0).sum() for p in every]] = -np.inf
    return pms.Matching, {"scores": SCORES, "stand_in": True}, every, special.log_softmax(logs), 4


def outcome_model(kind, spread=lambda link: 0.6):
    prior, options, every, logs, m = law(kind)
    n = every.shape[1]
    with pm.Model() as model:
        link = prior("link", **options)
        pm.Normal("y", pt.constant(X[:m])[link], spread(link), observed=Y[:n])
    return model, every, logs, stats.norm.logpdf(Y[:n], X[:m][every], 0.6)


@pytest.mark.parametrize("kind", ["false", "matching"])
def test_logp_and_draws(kind):
    prior, options, every, logs, m = law(kind)
    prior, bad = prior.dist(**options), np.tile(every[logs.argmax()], (3, 1))
    bad[:, 1] = m, -m - 1, 2 if kind == "false" else 1
    found = pm.logp(prior, np.vstack([every, bad])).eval(mode=FAST)
    np.testing.assert_allclose(found, [*logs, *[-np.inf] * 3])
    draws = prior.owner.op.rng_fn(np.random.default_rng(0), prior.owner.inputs[-1].data, [20_000])
    assert p_value(draws, every, logs) > FALSE_ALARM


@pytest.mark.parametrize("slow", [False, True])
@pytest.mark.parametrize("kind", ["false", "matching"])
def test_a_sweep_keeps_the_posterior(kind, slow):
    model, every, logs, densities = outcome_model(kind)
    conditional, rng = compile_model(model, FAST).conditionals["link"], np.random.default_rng(0)
    sweeper, scored = conditional.structure.sweeper(), conditional.scorer({})
    if slow:
        conditional.total = lambda p: (np.array(totals[p["link"].tobytes()]), scored[1])
        totals = dict(zip(map(np.ndarray.tobytes, every), densities.sum(axis=1), strict=True))
        conditional.scorer = None

    def move(link):
        return conditional.sweep({"link": link}, sweeper, rng, False, scored).pairing

    draws = 2000 if slow else 8000
    assert invariance_p_value(move, every, logs + densities.sum(axis=1), rng, draws) > FALSE_ALARM


def test_a_model_that_reads_the_sign_is_not_scored_by_column():
    model = outcome_model("matching", lambda link: pt.where(link < 0, 2.0, 0.6))[0]
    assert compile_model(model, FAST).conditionals["link"].why_slow


@pytest.mark.parametrize("kind", ["false", "matching"])
def test_results_take_no_stand_in_for_a_link(kind, tmp_path):
    model, every, logs, densities = outcome_model(kind)
    n, m = every.shape[1], law(kind)[-1]
    trace = pms.sample(3000, tune=20, chains=1, model=model, random_seed=1, **QUIET)
    trace.to_netcdf(str(tmp_path / "t.nc"))
    trace = az.from_netcdf(str(tmp_path / "t.nc"))
    joint = logs + densities.sum(axis=1)
    partners = np.where(every != np.arange(n) if kind == "false" else every < 0, m, every)
    table = np.tensordot(special.softmax(joint), partners[..., None] == np.arange(m + 1), 1)
    error = 4 * 0.5 / np.sqrt(1000)  # allowing three draws for each independent one
    np.testing.assert_allclose(pms.match_probabilities(trace).toarray(), table[:, :m], atol=error)
    np.testing.assert_allclose(pms.mismatch_probabilities(trace), table[:, m], atol=error)
    counted = trace["sample_stats"]["link_mismatches"].values.mean()
    assert counted == pytest.approx(pms.mismatch_probabilities(trace).sum())
    best = table[np.arange(n), partners[logs > -np.inf]].sum(axis=1).max()
    assert table[np.arange(n), pms.best_match(trace)].sum() > best - error
    pms.diagnose(trace), pms.plot_links(trace), pms.plot_mismatch_count(trace)

    found = pms.compute_log_likelihood(trace.isel(draw=[0]), model, progressbar=False)
    left_out = special.logsumexp(joint) - special.logsumexp(joint[:, None] - densities, axis=0)
    np.testing.assert_allclose(found["log_likelihood"]["y"].values[0, 0], left_out)
    with pytest.raises(ValueError, match="for a HammingPermutation"):
        pms.check_misfit(trace, model)


def test_negative_values_are_stored():
    store = PairingStore(np.array([0, -1, 2], np.int32))
    store.append(np.array([-3, 1, 2]))
    assert store[0].tolist() == [-3, 1, 2]


def test_random_rates_go_by_label():
    with pm.Model(coords={"region": ["b", "a"]}) as model:
        rate = pm.Uniform("rate", dims="region", default_transform=None)
        link = pms.FalseLinks("link", blocks=BLOCKS, mismatch_rate=rate)
    value = np.array([2, 4, 2, 3, 1, 5], np.int32)
    weights = false_weights(BLOCKS, np.where(BLOCKS == "a", 0.1, 0.7))
    found = model.compile_logp([link], mode=FAST)({"rate": [0.7, 0.1], "link": value})
    assert found == pytest.approx(np.log(weights[np.arange(6), value]).sum())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blocks": list("aab"), "wrong": [2]}, "no other row"),
        ({"n": 3, "wrong": [2], "safe": [2]}, "both mark"),
        ({"n": 3, "wrong": [5]}, "`wrong` must be"),
        ({"n": 3, "wrong": [2], "initval": [0, 1, 2]}, "forbidden"),
        ({"n": 3, "safe": [2], "initval": [0, 1, 1]}, "forbidden"),
        ({"blocks": list("aab"), "initval": [2, 1, 2]}, "forbidden"),
        ({"blocks": pd.Series([1, 1], [*"uv"]), "wrong": pd.Series([True, False], [*"vu"])}, "Row"),
    ],
)
def test_bad_input(options, message):
    with pm.Model(), pytest.raises(ValueError, match=message):
        pms.FalseLinks("link", mismatch_rate=0.1, **options)


def test_the_length_error_advises_stand_ins():
    with pm.Model() as model:
        pm.Normal("y", pt.constant(X[:4])[pms.Matching("match", SCORES)], observed=Y[:3])
    with pytest.raises(ValueError, match="stand_in=True"):
        compile_model(model, FAST)


@pytest.mark.parametrize("size", [3, 900])
def test_mcem_finds_the_maximum_with_links_to_outsiders(size):
    rng, blocks = np.random.default_rng(0), np.arange(900) // size
    x = rng.normal(size=900)
    y = 2 * np.where(rng.random(900) < 0.1, rng.normal(size=900), x) + 0.5 * rng.normal(size=900)
    with pm.Model():
        link = pms.FalseLinks("link", blocks=blocks, mismatch_rate=pm.Uniform("rate"))
        pm.Normal("y", (pm.Flat("slope") * x)[link], pm.HalfFlat("sigma"), observed=y)
        fit = pms.mcem(random_seed=1, tolerance=0.05, progressbar=False)
        with pytest.raises(ValueError, match="stand-ins"):
            pms.mcem(method="joint", progressbar=False)

    def loss(p):
        densities = stats.norm.pdf(y[:, None], p[0] * x, p[1])
        return -np.log((false_weights(blocks, np.full(900, p[2])) * densities).sum(axis=1)).sum()

    exact = optimize.minimize(loss, [2, 0.6, 0.1], bounds=[(1, 3), (0.3, 2), (0.01, 0.5)]).x
    assert fit.converged
    for name, value in zip(["slope", "sigma", "rate"], exact, strict=True):
        assert abs(fit.params[name] - value) < 4 * 0.05 * fit.standard_errors[name]
    assert abs(fit.params["slope"] - 2) < 4 * fit.standard_errors["slope"]


@pytest.mark.slow
def test_stand_ins_give_the_noise_of_a_file_with_unmatched_rows():
    rng, n = np.random.default_rng(0), 600
    x, inside = rng.normal(size=n), rng.random(n) < 0.8
    y = 3 * np.where(inside, x, rng.normal(size=n)) + rng.normal(size=n)
    scores = sparse.diags_array(np.where(inside, 4.0, -4.0) + rng.normal(0, 8**0.5, n)).tocsr()
    with pm.Model():
        match = pms.Matching("match", scores, stand_in=True)
        pm.Normal("y", (pm.Flat("slope") * x)[match], pm.HalfFlat("sigma"), observed=y)
        fit = pms.mcem(random_seed=1, tolerance=0.05, progressbar=False)
        trace = pm.sample(500, tune=300, chains=1, random_seed=1, **QUIET)

    def loss(p):
        densities = stats.norm.pdf(y[:, None], p[0] * x, p[1])
        return -np.log(np.exp(scores.diagonal()) * np.diag(densities) + densities.mean(1)).sum()

    exact = optimize.minimize(loss, [3, 1], bounds=[(1, 4), (0.5, 2)]).x
    for name, value, truth in zip(["slope", "sigma"], exact, [3, 1], strict=True):
        error = fit.standard_errors[name]
        assert abs(fit.params[name] - value) < 4 * 0.05 * error
        assert abs(trace["posterior"][name].mean() - value) < 0.5 * error
        assert abs(value - truth) < 4 * error
