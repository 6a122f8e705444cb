"""Where chains start: near the user's graph, or near an exploratory factor analysis.

A weak factor may fit better once cross-loadings have drawn it toward another trait. A chain
that starts without any seldom gets there, so the seed would pick the answer.
"""

from typing import NamedTuple

import numpy as np

from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.search.problem import Problem

_SCALES = 0.4, 1.2
# An exploratory loading of this size starts as a cross-loading.
_SALIENT = 0.12
_ROTATIONS, _LEAST_EIGENVALUE = 3, 0.05


class Start(NamedTuple):
    """A graph, its loadings as items × factors, and the factors' correlations."""

    graph: ItemGraph
    loadings: np.ndarray
    corr: np.ndarray

    def shaken(self, rng: np.random.Generator) -> "Start":
        """Scale each item's loadings at random, in an order that ignores the user's."""
        rank = np.argsort(np.argsort(np.abs(self.loadings).sum(axis=1).round(6), stable=True))
        return self._replace(loadings=self.loadings * rng.uniform(*_SCALES, len(rank))[rank, None])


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
