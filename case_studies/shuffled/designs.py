"""The simulation design of Wang, Ben-David and Slawski (AISTATS 2023), and its PyMC models."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pm_shuffle as pms

BLOCK = 50
COVARIANCE = 0.8 + 0.2 * np.eye(10)


class Setting(NamedTuple):
    shuffle: str  # sparse, block or band
    model: str  # linear, poisson or normal
    level: float  # the displaced share, or the bandwidth
    n: int = 1000

    @property
    def blocks(self):
        return np.arange(self.n) // (BLOCK if self.shuffle == "block" else self.n)

    @property
    def columns(self):
        return 5 if self.model == "normal" else 11 if self[:2] == ("sparse", "poisson") else 20


class Data(NamedTuple):
    X: np.ndarray
    y: np.ndarray  # y[i] belongs with X[pairing[i]]
    pairing: np.ndarray
    truth: np.ndarray  # coefficients, or a covariance


SETTINGS = [
    Setting(shuffle, model, level)
    for shuffle in ("sparse", "block", "band")
    for model in ("linear", "poisson", "normal")
    for level in ((3, 10) if shuffle == "band" else (0.2, 0.5))
]


def displace(blocks, share, rng):
    """Exactly this share of each block's rows change places among themselves."""
    pairing = np.arange(len(blocks))
    for label in np.unique(blocks):
        rows = np.flatnonzero(blocks == label)
        rows = rng.choice(rows, round(share * len(rows)), replace=False)
        moved = rows
        while (moved == rows).any():
            moved = rng.permutation(rows)
        pairing[rows] = moved
    return pairing


def simulate(setting, rng):
    n = setting.n
    if setting.shuffle == "band":
        band = pms.BandedPermutation.dist(n, int(setting.level))
        pairing = pm.draw(band, random_seed=rng, mode="FAST_COMPILE")
    else:
        pairing = displace(setting.blocks, setting.level, rng)
    if setting.model == "normal":
        both = rng.multivariate_normal(np.zeros(10), COVARIANCE, n)
        return Data(both[:, :5], both[pairing, 5:], pairing, COVARIANCE)
    X = np.column_stack([np.ones(n), rng.normal(size=(n, setting.columns - 1))])
    beta = rng.normal(size=setting.columns)
    beta *= (1 if setting[:2] == ("sparse", "poisson") else 3) / np.linalg.norm(beta)
    mean = (X @ beta)[pairing]
    y = mean + rng.normal(size=n) if setting.model == "linear" else rng.poisson(np.exp(mean))
    return Data(X, y, pairing, beta)


@cache
def build_model(setting, learn_rate):
    """With wide priors. Each replication sets new data, so that the model is compiled once."""
    n = setting.n
    with pm.Model() as model:
        if setting.shuffle == "band":
            perm = pms.BandedPermutation("perm", n, int(setting.level))
        else:
            rate = pm.Uniform("rate") if learn_rate else setting.level
            perm = pms.HammingPermutation("perm", blocks=setting.blocks, mismatch_rate=rate)
        X = pm.Data("X", np.zeros((n, setting.columns)))
        if setting.model == "normal":
            y = pm.Data("y", np.zeros((n, 5)))
            # Flat in the precision's root. An LKJ prior would shrink this covariance by 5%.
            diagonal = pm.HalfFlat("diagonal", shape=10)
            root = pt.diag(diagonal)[np.tril_indices(10, -1)].set(pm.Flat("lower", shape=45))
            pm.Deterministic("estimate", pt.linalg.inv(root @ root.T))
            whitened = (X @ root[:5])[perm] + y @ root[5:]
            pm.Potential("joint", pt.log(diagonal).sum() - (whitened**2).sum(axis=1) / 2)
            return model
        linear = X @ pm.Normal("estimate", 0, 10, shape=setting.columns)
        if setting.model == "linear":
            y = pm.Data("y", np.zeros(n))
            pm.Normal("outcome", linear[perm], pm.HalfNormal("sigma", 10), observed=y)
        else:
            pm.Poisson("outcome", pt.exp(linear)[perm], observed=pm.Data("y", np.zeros(n, int)))
    return model


def with_data(setting, data, learn_rate=False):
    model = build_model(setting, learn_rate)
    pm.set_data({"X": data.X, "y": data.y}, model=model)
    return model


def relative_error(estimate, truth):
    return float(np.linalg.norm(estimate - truth) / np.linalg.norm(truth))
