"""Small priors of every kind, each beside the matrix of log weights that it should mean."""

import numpy as np
from scipy import sparse

import pm_shuffle as pms
from tests.permutation.reference import all_pairings, weigh

N = 6
_rng = np.random.default_rng(1)
DISTANCE = abs(np.arange(N)[:, None] - np.arange(N))
LABELS = np.array(["b", "a", "b", "b", "a", "b"])
SAME = LABELS[:, None] == LABELS
DENSE = _rng.normal(size=(N, N))
STORED = (DISTANCE == 0) | (_rng.random((N, N)) < 0.45)
TABLE = sparse.coo_array((DENSE[STORED], np.nonzero(STORED)), (N, N))
TWO_CYCLES = np.where(np.eye(N) + np.kron(np.eye(2), np.roll(np.eye(3), 1, 1)), DENSE / 3, -np.inf)
BY_ROW = np.array([0.2, 1.5, -0.4, 0.8, 2.0, 0.5])
LINKS = np.where(_rng.random((4, 3)) < 0.8, _rng.normal(size=(4, 3)), -np.inf)
IDENTITY = np.eye(N)
SAFE = np.arange(N) == 2


def band(scores, outside):
    return np.append(scores, [outside] * N)[DISTANCE]


def _matching(scores):
    return lambda: pms.Matching.dist(scores), np.pad(scores, [(0, 0), (0, 1)])


PRIORS = {
    "dense": (lambda: pms.Permutation.dist(DENSE, gamma=0.7), 0.7 * DENSE),
    "hard table": (
        lambda: pms.Permutation.dist(TABLE, gamma=-0.5),
        weigh(np.where(STORED, DENSE, -np.inf), -0.5),
    ),
    "soft table": (lambda: pms.Permutation.dist(TABLE, outside=-1), np.where(STORED, DENSE, -1)),
    "no swap connects": (lambda: pms.Permutation.dist(TWO_CYCLES), TWO_CYCLES),
    "hamming": (lambda: pms.HammingPermutation.dist(N, gamma=1.1), 1.1 * IDENTITY),
    "hamming, negative": (lambda: pms.HammingPermutation.dist(N, gamma=-0.8), -0.8 * IDENTITY),
    "hamming by block": (
        lambda: pms.HammingPermutation.dist(blocks=LABELS, gamma={"b": 0.9, "a": 0.1}),
        weigh(np.where(SAME, IDENTITY, -np.inf), np.where(LABELS == "b", 0.9, 0.1)),
    ),
    "hamming by row": (
        lambda: pms.HammingPermutation.dist(N, gamma=BY_ROW),
        weigh(IDENTITY, BY_ROW),
    ),
    "hamming, safe": (
        lambda: pms.HammingPermutation.dist(N, gamma=0.6, safe=SAFE),
        weigh(np.where(SAFE[:, None] == SAFE, IDENTITY, -np.inf), 0.6),
    ),
    "blocks": (lambda: pms.BlockPermutation.dist(LABELS), np.where(SAME, 0, -np.inf)),
    "one block": (lambda: pms.BlockPermutation.dist([0] * N), np.zeros((N, N))),
    "soft blocks": (lambda: pms.BlockPermutation.dist(LABELS, outside=0), SAME * 1.0),
    "band": (lambda: pms.BandedPermutation.dist(N, 2), band([1, 1, 1], -np.inf)),
    "graded band": (
        lambda: pms.BandedPermutation.dist(N, 3, scores=[0, -1, -np.inf, 1], gamma=0.5),
        weigh(band([0, -1, -np.inf, 1], -np.inf), 0.5),
    ),
    "soft band": (lambda: pms.BandedPermutation.dist(N, 1, outside=0), band([1, 1], 0)),
    "tall matching": _matching(LINKS),
    "wide matching": _matching(LINKS.T),
}


def pairings_of(name):
    n, columns = PRIORS[name][1].shape
    return all_pairings(n, columns - 1 if "matching" in name else None)
