from itertools import product

import numpy as np
from scipy.special import softmax
from scipy.stats import multivariate_normal

from pm_shuffle.cca.search.spike_and_slab import MEANS, SPREAD, _condition, _sweep


def test_the_sampler_matches_enumeration():
    precision = 40 * np.array([[1, 0.7, -0.3], [0.7, 1, 0], [-0.3, 0, 0.8]])
    observed = np.array([0.25, 0.2, -0.3])
    log_odds = np.log([1, 0.1, 0.05, 0.03, 0.02, 0.05, 0.02, 0.02, 0.01])
    states = np.array(list(product(range(len(MEANS)), repeat=3)))
    noise = np.linalg.inv(precision)
    laws = (multivariate_normal(MEANS[s], noise + np.diag(s > 0) * SPREAD**2) for s in states)
    mass = softmax([law.logpdf(observed) for law in laws] + log_odds[states].sum(axis=1))

    rng, kinds, totals = np.random.default_rng(0), np.zeros(3, dtype=int), np.zeros((20, 2, 3))
    state = _condition(precision, precision @ observed, kinds, 3)
    for total in totals:
        _sweep(precision, *state, kinds, np.tile(log_odds, (3, 1)), rng.random((2000, 12)), total)
    batches = totals[:, 0] / 2000
    error = batches.std(axis=0, ddof=1) / np.sqrt(len(batches))
    assert (abs(batches.mean(axis=0) - mass @ (states > 0)) < 4.5 * error).all()
