"""The benchmarks' model (five covariates, noise 1, |beta| = 3, 20% displaced) and its variants."""

from itertools import permutations

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import sparse

import pm_shuffle as pms


def prior_and_truth(case, n, rng):
    """A function that makes the prior, and a true pairing."""
    truth = np.arange(n)
    if case in ("blocks of 4", "24 orders"):
        truth = rng.permuted(truth.reshape(-1, 4), axis=1).ravel()
        return lambda: pms.BlockPermutation("perm", np.arange(n) // 4), truth
    if case == "band":
        truth = pm.draw(pms.BandedPermutation.dist(n, 3), random_seed=rng, mode="FAST_COMPILE")
        return lambda: pms.BandedPermutation("perm", n, 3), truth
    rows = rng.choice(n, n // 5, replace=False)
    truth[rows] = np.roll(rows, 1)
    if case in ("sparse scores", "matching"):  # the true partner scores well, and has four rivals
        columns = np.column_stack([truth, rng.integers(n, size=(n, 4))])
        values = rng.normal([2, 0, 0, 0, 0], 1.5, (n, 5))
        scores = sparse.csr_array(
            (values.ravel(), (np.arange(5 * n) // 5, columns.ravel())), (n, n)
        )
        return lambda: (pms.Matching if case == "matching" else pms.Permutation)(
            "perm", scores
        ), truth

    def hamming():
        rate = pm.Beta("rate", 1, 4) if "rate" in case else 0.2
        rate = rate * np.linspace(0.5, 1, n) if case == "rate by row" else rate
        return pms.HammingPermutation("perm", n, mismatch_rate=rate)

    return hamming, truth


def mixture(case, law, margin, y):
    """The usual approximation: a wrong link's outcome is drawn from the outcomes' margin."""
    rate = pm.Beta("rate", 1, 4) if "rate" in case else 0.2
    wrong = pt.log(rate) + pm.logp(margin, y).eval()
    pm.Potential("y", pt.logaddexp(pt.log1p(-rate) + pm.logp(law, y), wrong))


def build(case, n, seed):
    """The model of a case. Those without a pairing are the peers, as in "logistic, mixture"."""
    rng = np.random.default_rng(seed)
    shape = (5, 5) if case == "5 outcomes" else (5,)
    X, beta = rng.normal(size=(n, 5)), rng.normal(size=shape)
    beta *= (1 if "Poisson" in case else 3) / np.linalg.norm(beta, axis=0)
    prior, truth = prior_and_truth(case, n, rng)
    mean = (X @ beta)[truth]
    noise = rng.standard_t(4, n) if case == "StudentT" else rng.normal(size=mean.shape)
    y = mean + noise * (0.1 if case == "noise 0.1" else np.sqrt(21) if "R² 0.3" in case else 1)
    with pm.Model() as model:
        model.truth, model.covariates = beta, X
        slopes = pm.Normal("beta", 0, 5, shape=shape)
        if "Poisson" in case:
            pm.Poisson("y", pt.exp(X @ slopes)[prior()], observed=rng.poisson(np.exp(mean)))
            return model
        if "logistic" in case:
            y = (mean > rng.logistic(size=n)).astype(int)
            if "mixture" in case:
                mixture(case, pm.Bernoulli.dist(logit_p=X @ slopes), pm.Bernoulli.dist(y.mean()), y)
            else:
                pm.Bernoulli("y", logit_p=(X @ slopes)[prior()], observed=y)
            return model
        sigma = pm.HalfNormal("sigma", 5)
        if case == "pairing known":
            pm.Normal("y", X[truth] @ slopes, sigma, observed=y)
        elif "mixture" in case:
            mixture(case, pm.Normal.dist(X @ slopes, sigma), pm.Normal.dist(y.mean(), y.std()), y)
        elif case == "24 orders":
            outcomes = y.reshape(-1, 4)[:, list(permutations(range(4)))]
            law = pm.Normal.dist((X @ slopes).reshape((-1, 1, 4)), sigma)
            pm.Potential("y", pt.logsumexp(pm.logp(law, outcomes).sum(axis=2), axis=1))
        elif case == "X[perm] @ beta":
            pm.Normal("y", pm.Data("X", X)[prior()] @ slopes, sigma, observed=y)
        elif case == "StudentT":
            pm.StudentT("y", nu=4, mu=(X @ slopes)[prior()], sigma=sigma, observed=y)
        elif case == "matching":
            match = prior()
            spread = pt.concatenate([pt.full(n, sigma), [y.std()]])[match]
            pm.Normal("y", pt.concatenate([X @ slopes, [y.mean()]])[match], spread, observed=y)
        else:
            pm.Normal("y", (X @ slopes)[prior()], sigma, observed=y)
    return model
