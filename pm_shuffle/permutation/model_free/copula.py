"""The share of links that look wrong, from the ranks of the outcomes and of the predictions.

Right links follow a Gaussian copula, and wrong ones are random pairs of a block. Both margins are
taken as they are, so neither skew nor heavy tails pass for wrong links.
"""

from typing import NamedTuple

import numpy as np
from scipy import special, stats

from pm_shuffle.permutation.core.likelihood import log_densities
from pm_shuffle.permutation.graph.scorer import without_dims
from pm_shuffle.permutation.model_free.analysis import Analysis
from pm_shuffle.permutation.model_free.partners import Partners, chances

_BINS, _PROBES, _SCALINGS = 24, 12, 80
_CORRELATIONS = np.tanh(np.linspace(0.02, 3.2, 80))
_DOUBT = 0.02  # what a copula of the wrong shape may add to the error of the share
SHARES = np.linspace(0, 0.95, 191)


class Apparent(NamedTuple):
    """Along SHARES of rows that look redrawn: the log likelihood, and the best correlation."""

    logs: np.ndarray
    correlations: np.ndarray
    is_binary: bool


def apparent_shares(
    analysis: Analysis, partners: Partners, rates: np.ndarray, u: np.ndarray
) -> Apparent:
    rows = np.flatnonzero((rates > 0) & (rates < 1))
    (outcome, left), (prediction, right) = (_bin(x, rows) for x in _strengths(analysis, u))
    shape, draw = (len(left), len(right)), chances(analysis.structure, rates).draw

    def table(columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
        cells = outcome[rows] * shape[1] + prediction[columns[rows]]
        return np.bincount(cells, weights[rows], shape[0] * shape[1]).reshape(shape)

    seen = table(partners.columns[0], np.ones(len(rates)))
    layers = zip(partners.columns[1:], partners.shares, strict=True)
    redrawn = sum(table(columns, shares * draw[columns]) for columns, shares in layers)
    independent = np.outer(seen.sum(axis=1), seen.sum(axis=0)) / len(rows) ** 2
    # A large block's few partners would give a noisy table of what is near independence.
    noise = shape[0] * shape[1] / (len(rows) * len(partners.shares))
    departure = ((redrawn / len(rows) - independent) ** 2 / independent).sum()
    trust = max(1 - noise / (departure + 1e-300), 0)
    redrawn = trust * redrawn / len(rows) + (1 - trust) * independent

    logs = []
    for copula in _copulas(left, right, independent):
        cells = copula[seen > 0] + np.outer(SHARES, (redrawn - copula)[seen > 0])
        logs.append(np.log(cells + 1e-12) @ seen[seen > 0])
    best = _CORRELATIONS[np.argmax(logs, axis=0)]
    observed = [x.eval(mode="FAST_COMPILE") for x in without_dims(analysis.compiled.outcomes)]
    is_binary = shape[0] <= 2 or [len(np.unique(each)) for each in observed] == [2]
    blur = -(((SHARES - SHARES[:, None]) / _DOUBT) ** 2) / 2
    blurred = special.logsumexp(special.logsumexp(logs, axis=0) + blur, axis=1)
    return Apparent(blurred, best, is_binary)


def _strengths(analysis: Analysis, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How high each outcome and each prediction is, read from the likelihood alone.

    Less what a row or a column has to itself, a pair's log density is near a product of the two.
    """
    scorer = analysis.compiled.unweighted.get(analysis.name) or analysis.scorer
    likelihood, n = scorer(analysis.point(u))[0], analysis.structure.n
    everyone, rng = analysis.structure.identity, np.random.default_rng(0)
    rows, columns = (rng.integers(n, size=20 * _PROBES) for _ in range(2))

    def densities(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        rows, columns = np.broadcast_arrays(rows, columns)
        found = log_densities(likelihood, rows.ravel(), columns.ravel()).reshape(rows.shape)
        return found.clip(-1e100)

    block = densities(rows[:, None], columns)
    block = block - block.mean(axis=0) - block.mean(axis=1)[:, None] + block.mean()
    left, _, right = np.linalg.svd(block)
    probes = np.linspace(0, len(rows) - 1, _PROBES).astype(int)
    left_probes, right_probes = np.argsort(left[:, 0])[probes], np.argsort(right[0])[probes]
    left, right = (x - x.mean() for x in (left[left_probes, 0], right[0, right_probes]))
    outcomes = [
        w * densities(everyone, j) for j, w in zip(columns[right_probes], right, strict=True)
    ]
    predictions = [w * densities(i, everyone) for i, w in zip(rows[left_probes], left, strict=True)]
    return np.sum(outcomes, axis=0), np.sum(predictions, axis=0)


def _bin(values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each value's bin, and each bin's normal score. Ties stay together."""
    values = np.round(values / (values[rows].std() + 1e-300), 6)
    distinct = np.unique(values[rows])
    cuts = np.quantile(values[rows], np.arange(1, _BINS) / _BINS, method="inverted_cdf")
    cuts = distinct[:-1] if len(distinct) <= _BINS else np.unique(cuts[cuts < distinct[-1]])
    bins = np.searchsorted(cuts, values)
    edges = np.append(0, np.bincount(bins[rows]).cumsum()) / len(rows)
    return bins, -np.diff(stats.norm.pdf(stats.norm.ppf(edges))) / np.diff(edges)


def _copulas(left: np.ndarray, right: np.ndarray, independent: np.ndarray) -> np.ndarray:
    """A table with the file's margins for each correlation, by Sinkhorn's scaling."""
    strength = (_CORRELATIONS / (1 - _CORRELATIONS**2))[:, None, None]
    tables = np.exp(-strength * (left[:, None] - right) ** 2 / 2).clip(1e-200) * independent
    for _ in range(_SCALINGS):
        tables *= independent.sum(axis=0) / tables.sum(axis=1, keepdims=True)
        tables *= independent.sum(axis=1, keepdims=True) / tables.sum(axis=2, keepdims=True)
    return tables
