"""Simulated files, and a model with blocks whose marginal likelihood is a short sum."""

import numpy as np
import pymc as pm
import xarray as xr
from scipy import special, stats

import pm_shuffle as pms
from pm_shuffle.backend.compat import from_groups
from tests.permutation.reference import all_pairings

QUIET = {"progressbar": False, "compute_convergence_checks": False, "cores": 1}


def displace(n, rate, rng):
    pairing, rows = np.arange(n), rng.choice(n, round(rate * n), replace=False)
    pairing[rows] = np.roll(rows, 1)
    return pairing


def shuffled_line(n, rate=0.2, noise=1.0, seed=0):
    rng = np.random.default_rng(seed)
    x, pairing = rng.normal(size=n), displace(n, rate, rng)
    return x, 3 * x[pairing] + noise * rng.normal(size=n), pairing


def line_model(x, y, prior=None):
    with pm.Model(coords={"row": [f"r{k}" for k in range(len(y))]}) as model:
        slope, sigma = pm.Normal("slope", 0, 5), pm.HalfNormal("sigma", 5)
        if prior is None:
            rate = pm.Beta("rate", 1, 4)
            perm = pms.HammingPermutation("perm", len(y), mismatch_rate=rate, dims="row")
        else:
            perm = prior()
        mean = slope * pm.Data("x", x, dims="row")[perm]
        pm.Normal("y", mean, sigma, observed=pm.Data("data", y, dims="row"), dims="row")
    return model


def block_terms(x, y, size, slope, sigma, gamma=0.0):
    """Each block's log joint density under each of its orders, for a Hamming prior in blocks."""
    orders = all_pairings(size)
    prior = special.log_softmax(gamma * (orders == np.arange(size)).sum(axis=1))
    means = slope * x.reshape(-1, size)[:, orders]
    return prior + stats.norm.logpdf(y.reshape(-1, 1, size), means, sigma).sum(axis=2)


def as_trace(draws, **stats):
    """A trace of one chain with the given pairings."""
    shape = (1, len(draws))
    facts = {f"p_{key}": (("chain", "draw"), np.full(shape, x)) for key, x in stats.items()}
    posterior = xr.Dataset({"p": (("chain", "draw", "row"), np.asarray(draws)[None])})
    return from_groups({"posterior": posterior, "sample_stats": xr.Dataset(facts)})


def sample_line(draws):
    x, y, _ = shuffled_line(200)
    return pm.sample(draws, tune=300, chains=2, model=line_model(x, y), random_seed=1, **QUIET)
