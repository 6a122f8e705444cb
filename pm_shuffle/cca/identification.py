"""Which parameters the pairs can tell apart.

An edge takes its pair's correlation for itself. So a graph is locally identified when the pairs
without an edge fix the loadings and the factor correlations, and one more edge breaks that
exactly when its pair has leverage 1 among them.
"""

from typing import Any

import numpy as np

from pm_shuffle.cca.graph import ItemGraph
from pm_shuffle.cca.pair_model import PairModel
from pm_shuffle.cca.pair_statistics import PairStatistics

_RIDGE = 1e-10


def _inverse_gram(model: PairModel, vector: np.ndarray) -> tuple[Any, np.ndarray]:
    free = model.tables.testable.copy()
    free[model.edge_pairs] = False
    jacobian = model.scatter(model.common(vector)[1])
    gram = (jacobian[free].T @ jacobian[free]).toarray()
    return jacobian, np.linalg.inv(gram + _RIDGE * np.eye(len(gram)))


def _generic(model: PairModel) -> np.ndarray:
    """Return parameters with no coincidence among them, where the rank is at its largest."""
    return 0.55 + 0.2 * np.sin(np.arange(model.n_shared) ** 2)


def spare_information(model: PairModel, vector: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return one minus the leverage of pairs without an edge: at 0, an edge is unidentified."""
    jacobian, inverse = _inverse_gram(model, vector)
    rows = jacobian[pairs].toarray()
    return 1 - ((rows @ inverse) * rows).sum(axis=1)


def unidentified_parameters(model: PairModel) -> np.ndarray:
    """Flag the loadings and factor correlations that no data of this design could fix."""
    return _inverse_gram(model, _generic(model))[1].diagonal() * _RIDGE > 1e-4


def unidentified_edges(statistics: PairStatistics, graph: ItemGraph) -> list[tuple[Any, Any]]:
    """Return the edges that cannot be told from the factors, or whose pair cannot be tested."""
    model = PairModel(statistics, graph)
    lost = (1 - spare_information(model, _generic(model), model.edge_pairs)) * _RIDGE > 1e-5
    lost |= ~statistics.tables.testable[model.edge_pairs]
    return [edge for edge, flag in zip(graph.edges, lost, strict=True) if flag]
