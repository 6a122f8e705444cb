"""Each kind of model against its own `logp`, over all pairings of four rows."""

import logging

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pm_shuffle as pms
from pm_shuffle.permutation.core.likelihood import log_densities
from tests.permutation.reference import FALSE_ALARM, all_pairings, invariance_p_value

N = 4
_rng = np.random.default_rng(3)
X, Y = _rng.normal(size=(N, 2)), _rng.normal(size=(N, 2))
y, counts, group = Y[:, 0], np.array([0, 3, 1, 2]), np.array([0, 1, 1, 2])
times = np.array([0.5, 2.0, 1.2, 2.0])
PERSON, PERIOD = np.array([3, 0, 0, 1, 3, 3, 0]), np.array([0, 0, 1, 0, 1, 2, 2])
IDS, CUBE = 10**17 + np.arange(N), _rng.normal(size=(2, 3, N))
CUTS = np.array([-0.5, 0.2, 1.0])


def eta():
    return X @ pm.Normal("beta", shape=2)


def sigma():
    return pm.HalfNormal("sigma")


def effects():
    return pm.Normal("effects", 0, pm.HalfNormal("scale"), shape=3)


def joint_normal(p, **kwargs):
    return pm.logp(
        pm.MvNormal.dist(np.zeros(4), **kwargs), pt.concatenate([pt.constant(X)[p], Y], 1)
    )


def cholesky(size):
    return pm.LKJCholeskyCov("chol", n=size, eta=2, sd_dist=pm.Gamma.dist(4, 3))[0]


def precision():
    root = cholesky(4)
    return root @ root.T


def several_outcomes(p):
    mean = eta()[p]
    pm.Normal("y", mean, sigma(), observed=y)
    pm.Poisson("z", pt.exp(mean), observed=counts)


def two_permutations(p):
    other = pms.HammingPermutation("other", N, gamma=0.3, initval=[1, 2, 0, 3])
    pm.Normal("y", eta()[p] + pt.constant(X[:, 0])[other], observed=y)


def chained_permutations(p):
    other = pms.HammingPermutation("other", N, gamma=0.3, initval=[1, 2, 0, 3])
    pm.Normal("y", eta()[p][other], observed=y)


def mixture(p):
    parts = [pm.Normal.dist(eta()[p], 0.7), pm.StudentT.dist(nu=4, mu=0, sigma=2, shape=N)]
    pm.Mixture("y", pm.Dirichlet("w", [5, 1]), parts, observed=y)


def questionnaire(latent):
    graph = pms.ItemGraph({"f": ["a", "b", "c"]}, [("a", "c")])
    answers = np.array([[0, 1, 1], [1, 1, -1], [0, 0, 0], [1, 0, 1]])
    slope, theta = pm.Normal("slope", 1, 0.1, shape=3), pm.Normal("theta", 3, shape=1)
    pms.StructuredCCA(
        "y", graph, latent=latent, slope=slope, intercept=np.zeros(3), dependence=theta,
        observed=answers,
    )  # fmt: skip


def periods_and_persons(p):
    mean = eta()[p]
    pm.Normal("y", mean[PERSON][:, None] * CUTS, observed=np.outer(PERIOD, CUTS))
    pm.Normal("z", mean[group] + y, observed=times)
    pm.Normal("w", mean, observed=y)


def missing_outcome(p):
    with pytest.warns(pm.exceptions.ImputationWarning):
        pm.Normal("y", eta()[p], observed=np.where(group == 0, np.nan, y))


ROW_WISE = {
    "normal": lambda p: pm.Normal("y", eta()[p], sigma(), observed=y),
    "matrix": lambda p: pm.Normal("y", pm.Data("X", X)[p] @ pm.Normal("b", shape=2), observed=y),
    "deterministic": lambda p: pm.Normal("y", pm.Deterministic("mu", eta()[p]), observed=y),
    "spread": lambda p: pm.Normal("y", 0, pt.exp(eta()[p]), observed=pm.Data("data", y)),
    "student": lambda p: pm.StudentT("y", nu=pm.Gamma("nu", 4, 1), mu=eta()[p], observed=y),
    "poisson, offset": lambda p: pm.Poisson("y", times * pt.exp(eta()[p]), observed=counts),
    "logistic": lambda p: pm.Bernoulli("y", logit_p=eta()[p], observed=counts > 1),
    "binomial": lambda p: pm.Binomial("y", 3 + group, pm.math.invprobit(eta()[p]), observed=counts),
    "gamma": lambda p: pm.Gamma("y", 2, 2 * pt.exp(-eta()[p]), observed=times),
    "negative binomial": lambda p: pm.NegativeBinomial(
        "y", mu=pt.exp(eta()[p]), alpha=sigma(), observed=counts
    ),
    "zero inflated": lambda p: pm.ZeroInflatedPoisson("y", 0.8, pt.exp(eta()[p]), observed=counts),
    "ordered logit": lambda p: pm.OrderedLogistic("y", eta()[p], CUTS, observed=counts),
    "ordered probit": lambda p: pm.OrderedProbit("y", eta()[p] + y, CUTS, observed=counts),
    "categorical": lambda p: pm.Categorical(
        "y", logit_p=pt.constant(X)[p] @ pm.Normal("b", shape=(2, 3)), observed=group
    ),
    "two-way table": lambda p: pm.Categorical(
        "y", pm.Dirichlet("rows", np.ones((3, 4)))[pt.constant(group)[p]], observed=counts
    ),
    "censored": lambda p: pm.Censored(
        "y", pm.Weibull.dist(sigma(), pt.exp(eta()[p])), None, 2.0, observed=times
    ),
    "truncated": lambda p: pm.TruncatedNormal("y", eta()[p], sigma(), lower=0, observed=times),
    "moving support": lambda p: pm.Uniform("y", -3, pt.constant(y + 0.9)[p], observed=y),
    "mixture": mixture,
    "custom logp": lambda p: pm.CustomDist(
        "y", eta()[p], logp=lambda value, mu: -abs(value - mu), observed=y
    ),
    "custom dist": lambda p: pm.CustomDist(
        "y", eta()[p], dist=lambda mu, size: pt.exp(pm.Normal.dist(mu, size=size)), observed=times
    ),
    "groups of covariates": lambda p: pm.Normal("y", effects()[pt.constant(group)[p]], observed=y),
    "groups of outcomes": lambda p: pm.Normal("y", effects()[group] * eta()[p], observed=y),
    "crossed groups": lambda p: pm.Normal(
        "y", pm.Normal("cell", shape=(3, 4))[pt.constant(group)[p], counts], observed=y
    ),
    "matrix of outcomes": lambda p: pm.Normal(
        "y", (X @ pm.Normal("b", shape=(2, 2)))[p], pm.HalfNormal("s", shape=2), observed=Y
    ),
    "multivariate": lambda p: pm.MvNormal("y", pt.constant(X)[p], chol=cholesky(2), observed=Y),
    "joint normal": lambda p: pm.Potential("y", joint_normal(p, tau=precision())),
    "joint normal, summed": lambda p: pm.Potential("y", joint_normal(p, chol=cholesky(4)).sum()),
    "outcomes permuted": lambda p: pm.Potential(
        "y", pm.logp(pm.Normal.dist(eta(), sigma()), pt.constant(y)[p])
    ),
    "sum of squares": lambda p: pm.Potential("y", -((y - eta()[p]) ** 2).sum() / (1 + sigma())),
    "inner product": lambda p: pm.Potential("y", pt.dot(y, eta()[p])),
    "some rows": lambda p: pm.Normal("y", eta()[p][group > 0], observed=y[group > 0]),
    "missing outcome": missing_outcome,
    "several outcomes": several_outcomes,
    "two permutations": two_permutations,
    "chained permutations": chained_permutations,
    "person-periods": lambda p: pm.Bernoulli(
        "y", logit_p=eta()[p][PERSON] + pm.Normal("trend") * PERIOD, observed=PERIOD % 2
    ),
    "person-periods, some seen": lambda p: pm.Normal(
        "y", (eta()[p[PERSON]] * PERIOD)[PERIOD > 0], observed=PERSON[PERIOD > 0]
    ),
    "person-periods and persons": periods_and_persons,
    "long ids": lambda p: pm.Potential("y", 1.0 * pt.eq(pt.constant(IDS)[p], IDS[::-1])),
    "long ids in a table": lambda p: pm.Potential(
        "y", 1.0 * pt.eq(pt.constant(IDS)[(p + counts) % N], IDS)
    ),
    "an index apart from a number": lambda p: pm.Potential(
        "y", pt.sin((pt.constant(CUBE)[:, :, p] + CUBE)[0, :, [2, 0, 3]]) * CUBE[1, :, :3]
    ),
    "bytes that wrap": lambda p: pm.Potential(
        "y", (pt.constant(counts.astype("uint8"))[p] - group.astype("uint8")) / 200.0
    ),
    "sums of booleans": lambda p: pm.Potential("y", (pt.constant(y > 0)[p] + (group > 0)) * y),
    "questionnaire": lambda p: questionnaire(pm.Normal("latent", shape=(N, 1))[p]),
    "questionnaire on a register": lambda p: questionnaire(
        pt.constant(X)[p] @ pm.Normal("b", shape=(2, 1)) + pm.Normal("own", shape=(N, 1))
    ),
}
INTERACTING = {
    "autoregressive": lambda p: pm.Potential(
        "y", pm.logp(pm.AR.dist([0.6], init_dist=pm.Normal.dist(), shape=N), y - eta()[p])
    ),
    "correlated rows": lambda p: pm.MvNormal(
        "y", eta()[p], 0.5 ** abs(np.subtract.outer(range(N), range(N))), observed=y
    ),
    "cumulative": lambda p: pm.Normal("y", eta()[p].cumsum(), observed=y),
    "lagged": lambda p: pm.Normal("y", (mean := eta()[p])[1:] - mean[:-1], observed=y[1:]),
    "square of a sum": lambda p: pm.Potential("y", -(pt.dot(y, eta()[p]) ** 2)),
    "inverse": lambda p: pm.Normal("y", eta()[pt.argsort(p)], observed=y),
    "twice": lambda p: pm.Normal("y", eta()[p][p], observed=y),
}


def check(likelihood, prior, pairings, fast):
    rng = np.random.default_rng(4)
    with pm.Model() as model:
        likelihood(prior())
        step = pms.PermutationStep([model["p"]], start=False, rng=5, compile_kwargs=QUICK)
    point = model.initial_point()
    for value in model.continuous_value_vars:
        point[value.name] = np.asarray(
            point[value.name] + rng.normal(0, 0.4, point[value.name].shape)
        )
    logp = model.compile_logp(**QUICK)
    prior_logp = model.compile_fn(
        model.logp(model["p"]), inputs=model.value_vars, **UNUSED, **QUICK
    )
    logs = np.array([logp(point | {"p": each}) for each in pairings])

    scorer = step.compiled.conditionals["p"].scorer
    assert (scorer is not None) == fast, step.compiled.conditionals["p"].why_slow
    if fast:
        likelihood, rows = scorer(point)[0], np.arange(N, dtype=np.int32)
        found = np.array(
            [
                log_densities(likelihood, rows, p).sum() + prior_logp(point | {"p": p})
                for p in pairings
            ]
        )
        np.testing.assert_allclose(found - found.max(), logs - logs.max(), atol=1e-7)

    def move(pairing):
        return step.step(point | {"p": pairing})[0]["p"]

    step.stop_tuning()
    assert invariance_p_value(move, pairings, logs, rng, 600 if fast else 400) > FALSE_ALARM


QUICK = {"mode": "FAST_COMPILE"}
UNUSED = {"on_unused_input": "ignore"}


def hamming():
    return pms.HammingPermutation("p", N, mismatch_rate=pm.Beta("rate", 3, 2))


@pytest.mark.parametrize("name", ROW_WISE)
def test_sums_over_rows_take_the_fast_path(name):
    check(ROW_WISE[name], hamming, all_pairings(N), fast=True)


@pytest.mark.parametrize("name", INTERACTING)
def test_rows_that_interact_are_sampled_exactly_and_say_so_once(name, caplog):
    with caplog.at_level(logging.WARNING, "pymc"):
        check(INTERACTING[name], hamming, all_pairings(N), fast=False)
    assert caplog.text.count("slower route") == 1


@pytest.mark.parametrize("m", [2, 5])
@pytest.mark.parametrize("fast", [True, False])
def test_a_matching_scores_the_appended_entry(m, fast):
    scores = np.random.default_rng(m).normal(size=(N, m))

    def likelihood(match):
        mean = pt.concatenate([pm.Normal("b", 1) * np.linspace(-1, 1, m), [0.0]])[match]
        spread = pt.concatenate([pt.full(m, sigma()), [2.0]])[match]
        pm.Normal("y", mean if fast else mean.cumsum(), spread, observed=y)

    check(likelihood, lambda: pms.Matching("p", scores), all_pairings(N, m), fast)
