"""Where chains start: near the user's graph, or near an exploratory factor analysis.

A weak factor may fit better once cross-loadings have drawn it toward another trait. A chain
that starts without any seldom gets there, so the seed would pick the answer.
"""

from typing import NamedTuple

import numpy as np

from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.search.problem import Problem, directions

_SCALES, _SHAKEN = (0.4, 1.2), 0.3
# An exploratory loading of this size starts as a cross-loading.
_SALIENT = 0.12
_ROTATIONS, _LEAST_EIGENVALUE = 3, 0.05


class Start(NamedTuple):
    """A graph, its loadings as items × factors, and the factors' correlations."""

    graph: ItemGraph
    loadings: np.ndarray
    corr: np.ndarray

    def scaled(self, problem: Problem) -> "Start":
        """Scale each item's loadings at random."""
        rank = _rank(np.abs(self.loadings).sum(axis=1))
        scale = problem.rng.uniform(*_SCALES, len(rank))[rank, None]
        return self._replace(loadings=self.loadings * scale)

    def shaken(self, problem: Problem) -> "Start":
        """Add a little to a random share of the cross-loadings."""
        (rng, is_open), sizes = (problem.rng, problem.open_loadings), np.abs(self.loadings)
        noise = rng.normal(0, _SALIENT, is_open.shape) * (rng.random(is_open.shape) < _SHAKEN)
        given = slice(is_open.shape[1])
        noise = noise[np.ix_(_rank(sizes.sum(axis=1)), _rank(sizes.sum(axis=0)[given]))]
        loadings = self.loadings.copy()
        loadings[:, given] += noise * is_open * np.outer(*directions(*self))[:, given]
        return self._replace(loadings=loadings)


def _rank(sizes: np.ndarray) -> np.ndarray:
    """Random numbers go to items and factors in an order that ignores the user's."""
    return np.argsort(np.argsort(sizes.round(6), stable=True))


def given(problem: Problem) -> Start:
    """Return the fit of the user's graph."""
    return Start(problem.graph, *problem.plain.model.pattern.matrices(problem.plain.vector))


def exploratory(problem: Problem) -> list[Start]:
    """Return the principal axes, rotated toward the user's graph, if they can be."""
    plain, tables = given(problem), problem.tables
    if not problem.open_loadings.any() or not problem.graph.is_correlated.all():
        return []
    implied = plain.loadings @ plain.corr @ plain.loadings.T
    known = tables.square(tables.testable.astype(float)) > 0
    observed = np.where(known, tables.square(problem.plain.model.statistics.correlation), implied)
    values, vectors = np.linalg.eigh(observed)
    axes = (vectors * np.sqrt(values.clip(0)))[:, -len(plain.corr) :]
    loadings, is_required = plain.loadings, plain.loadings != 0
    for _ in range(_ROTATIONS):
        turn = np.linalg.lstsq(axes, loadings * is_required)[0]
        covariance = np.linalg.pinv(turn.T @ turn)
        scale = np.sqrt(covariance.diagonal().clip(1e-12))
        loadings, corr = axes @ turn * scale, covariance / np.outer(scale, scale)
    if np.linalg.eigvalsh(corr)[0] < _LEAST_EIGENVALUE:
        return []
    is_kept = is_required | (problem.open_loadings & (np.abs(loadings) > _SALIENT))
    return [Start(problem.graph, loadings * is_kept, corr)]
