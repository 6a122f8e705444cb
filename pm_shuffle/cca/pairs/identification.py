"""Which parameters the pairs can tell apart.

An edge takes its pair's correlation for itself. So a graph is locally identified when the pairs
without an edge fix the loadings and the factor correlations, and one more edge breaks that
exactly when its pair has leverage 1 among them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.pairs.model import PairModel
from pm_shuffle.cca.pairs.statistics import PairStatistics

_RIDGE = 1e-10


def _inverse_gram(model: PairModel, vector: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
    free = model.tables.testable.copy()
    free[model.edge_pairs] = False
    jacobian = model.pattern.jacobian(vector)[: len(free)]
    gram = (jacobian[free].T @ jacobian[free]).toarray()
    return jacobian, np.linalg.inv(gram + _RIDGE * np.eye(len(gram)))


def _generic(model: PairModel) -> np.ndarray:
    """Return parameters with no coincidence among them, where the rank is at its largest."""
    vector = 0.55 + 0.2 * np.sin(np.arange(model.n_shared) ** 2)
    crossed = slice(len(model.graph.degree), len(model.pattern.item))
    vector[crossed] = 2 * vector[crossed] - 0.9
    return vector


def spare_information(model: PairModel, vector: np.ndarray) -> np.ndarray:
    """Return one minus each pair's leverage among the pairs without an edge."""
    jacobian, inverse = _inverse_gram(model, vector)
    chunks = (jacobian[at : at + 4096] for at in range(0, jacobian.shape[0], 4096))
    return 1 - np.concatenate([(rows * (rows @ inverse)).sum(axis=1) for rows in chunks])


def identified_additions(model: PairModel) -> np.ndarray:
    """Flag the pairs at which one more edge could be told from the factors."""
    # The ridge leaves rounding errors of up to 1e-6 where the factors are unidentified.
    flags = (spare_information(model, _generic(model)) > 1e-4) & model.tables.testable
    flags[model.edge_pairs] = False
    return flags


def _lost_shares(model: PairModel) -> np.ndarray:
    return _inverse_gram(model, _generic(model))[1].diagonal() * _RIDGE


def unidentified_parameters(model: PairModel) -> np.ndarray:
    """Flag the loadings and factor correlations that no data of this design could fix."""
    return _lost_shares(model) > 1e-4


def _n_unidentified(model: PairModel) -> int:
    """Count the directions among the parameters that no data of this design could fix."""
    return round(_lost_shares(model).sum()) + int((~model.tables.testable[model.edge_pairs]).sum())


def identified_run(model: Callable[[list[Any]], PairModel], additions: list[Any]) -> list[Any]:
    """Take additions in turn, but none that would leave more unidentified in ``model(taken)``."""
    taken: list[Any] = []
    lost, runs = _n_unidentified(model(taken)), [additions]
    while runs:
        run = runs.pop()
        if (now := _n_unidentified(model(taken + run))) <= lost:
            taken, lost = taken + run, now
        elif len(run) > 1:
            runs += [run[len(run) // 2 :], run[: len(run) // 2]]
    return taken


def unidentified_edges(statistics: PairStatistics, graph: ItemGraph) -> list[tuple[Any, Any]]:
    """Return the edges that cannot be told from the factors, or whose pair cannot be tested."""
    model = PairModel(statistics, graph)
    lost = (1 - spare_information(model, _generic(model))[model.edge_pairs]) * _RIDGE > 1e-5
    lost |= ~statistics.tables.testable[model.edge_pairs]
    return [edge for edge, flag in zip(graph.edges, lost, strict=True) if flag]
