"""Which parameters the pairs can tell apart.

An edge takes its pair's correlation for itself. So a graph is locally identified when the pairs
without an edge fix the loadings and the factor correlations, and one more edge breaks that
exactly when its pair has leverage 1 among them.
"""

from typing import Any

import numpy as np

from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.pairs.model import PairModel
from pm_shuffle.cca.pairs.statistics import PairStatistics

_RIDGE = 1e-10


def _inverse_gram(model: PairModel, slopes: np.ndarray) -> np.ndarray:
    free = model.tables.testable.copy()
    free[model.edge_pairs] = False
    jacobian = model.pattern.jacobian(slopes)[free]
    gram = (jacobian.T @ jacobian).toarray()
    return np.linalg.inv(gram + _RIDGE * np.eye(len(gram)))


def _generic(model: PairModel) -> np.ndarray:
    """Return parameters with no coincidence among them, where the rank is at its largest."""
    return 0.55 + 0.2 * np.sin(np.arange(model.n_shared) ** 2)


def spare_information(model: PairModel, vector: np.ndarray) -> np.ndarray:
    """Return one minus each pair's leverage among the pairs without an edge."""
    columns = model.pattern.terms[:, :3]
    slopes = model.pattern.correlations(vector)[1] * (columns >= 0)
    inverse = _inverse_gram(model, slopes)[columns[:, :, None], columns[:, None, :]]
    return 1 - np.einsum("pa,pab,pb->p", slopes, inverse, slopes)


def identified_additions(model: PairModel) -> np.ndarray:
    """Flag the pairs at which one more edge could be told from the factors."""
    # The ridge leaves rounding errors of up to 1e-6 where the factors are unidentified.
    flags = (spare_information(model, _generic(model)) > 1e-4) & model.tables.testable
    flags[model.edge_pairs] = False
    return flags


def unidentified_parameters(model: PairModel) -> np.ndarray:
    """Flag the loadings and factor correlations that no data of this design could fix."""
    return (
        _inverse_gram(model, model.pattern.correlations(_generic(model))[1]).diagonal() * _RIDGE
        > 1e-4
    )


def unidentified_edges(statistics: PairStatistics, graph: ItemGraph) -> list[tuple[Any, Any]]:
    """Return the edges that cannot be told from the factors, or whose pair cannot be tested."""
    model = PairModel(statistics, graph)
    lost = (1 - spare_information(model, _generic(model))[model.edge_pairs]) * _RIDGE > 1e-5
    lost |= ~statistics.tables.testable[model.edge_pairs]
    return [edge for edge, flag in zip(graph.edges, lost, strict=True) if flag]
