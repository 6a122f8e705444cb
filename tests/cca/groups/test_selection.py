from itertools import product

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import multivariate_normal

from pm_shuffle.cca.groups.selection import _jump, _Likelihood, select
from pm_shuffle.cca.search.spike_and_slab import MEANS, SPREAD, Groups

# Three effects whose common level is unknown: either the first is 0.3, or the others are −0.3.
ESTIMATE = np.array([0.2, -0.1, -0.12])
COVARIANCES = [4 + sd**2 * np.eye(3) for sd in (0.03, 0.1)]
PRIOR = Groups(np.zeros(3, int), np.ones(1), np.ones((1, 2)), np.ones((1, 4)), np.zeros(1, int))
STATES = np.array(list(product(range(len(MEANS)), repeat=3)))


def log_masses(covariance):
    laws = (multivariate_normal(MEANS[s], covariance + np.diag(s > 0) * SPREAD**2) for s in STATES)
    return np.add([law.logpdf(ESTIMATE) for law in laws], list(map(PRIOR.log_prior, STATES)))


def assert_near(batches, exact):
    error = np.std(batches, axis=0, ddof=1) / np.sqrt(len(batches))
    assert (abs(np.mean(batches, axis=0) - exact) < 4.5 * error).all() and (error < 0.04).all()


def test_jumps_alone_match_enumeration():
    rng, law, block = np.random.default_rng(0), _Likelihood(ESTIMATE, COVARIANCES[1]), np.arange(3)
    proposals, states = [(block, law.anchored(np.zeros(3), block))], [np.zeros(3, int)]
    for _ in range(4000):
        states.append(_jump(rng, law, PRIOR, states[-1], proposals))
    # A jump leaves one effect at zero, so compare where some is.
    kept = np.array([state > 0 for state in states if not state.all()])
    mass = softmax(np.where(STATES.all(axis=1), -np.inf, log_masses(COVARIANCES[1])))
    assert_near([part.mean(axis=0) for part in np.array_split(kept, 20)], mass @ (STATES > 0))


@pytest.mark.slow
def test_the_sampler_matches_enumeration():
    rng, odds = np.random.default_rng(0), np.array([3.0, 1.0])
    runs = [select(rng, ESTIMATE, COVARIANCES, odds, PRIOR, [np.arange(3)]) for _ in range(10)]
    mass = softmax(np.log(odds)[:, None] + list(map(log_masses, COVARIANCES)))
    assert_near([run.probability for run in runs], mass.sum(axis=0) @ (STATES > 0))
    assert_near([run.weights for run in runs], mass.sum(axis=1))
