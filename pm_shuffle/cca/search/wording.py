"""A wording factor: people lean toward one end of the scale, whichever way an item is keyed.

It correlates with no other factor, and moves all its items the same way in the user's coding. It
may hold all the items, as acquiescence does, or those of one keying.
"""

from itertools import count

import numpy as np

from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.search.chain import Round
from pm_shuffle.cca.search.problem import Problem

# An item with a smaller loading has no keying.
_KEYED = 0.2
_START = 0.25
# A factor on fewer of one keying's items is some other trait.
_SHARE = 0.7
_LEAST_ITEMS = 3


def _sides(problem: Problem) -> list[np.ndarray]:
    """Flag the items of each keying, 2 × items, for each factor that has both."""
    own, loading = problem.graph.item_factor, problem.plain.vector[: len(problem.graph.degree)]
    keyed = np.array([loading > _KEYED, loading < -_KEYED])
    sides = (keyed & (own == factor) for factor in np.unique(own))
    return [side for side in sides if side.any(axis=1).all()]


def is_possible(problem: Problem) -> bool:
    """Tell whether enough items are keyed both ways, and the user leaves room for the factor."""
    graph = problem.graph
    has_room = problem.max_cross_loadings >= len(graph.degree) and graph.is_correlated.all()
    n_against = sum(side.sum(axis=1).min() for side in _sides(problem))
    return bool(has_room and n_against >= _LEAST_ITEMS)


def start(problem: Problem, loadings: np.ndarray) -> tuple[ItemGraph, np.ndarray]:
    """Return the graph and the loadings, with the factor on every item."""
    graph, given = problem.graph, problem.graph.arguments
    names = ("wording" + "_" * tries for tries in count())
    name = next(name for name in names if name not in [*graph.factors, *graph.items])
    graph = graph.replace(
        factors=given["factors"] | {name: []},
        cross_loadings=given["cross_loadings"] + [(name, item) for item in graph.items],
        uncorrelated=[name],
    )
    return graph, np.column_stack([loadings, np.full(len(loadings), _START)])


def is_wording(problem: Problem, found: Round) -> bool:
    """Tell whether a chain's last factor holds most items of one keying, factor by factor."""
    held = (found.loading_probability[:, -1] > 0.5) & (found.loadings[:, -1] > problem.min_effect)
    shares = [((side & held).sum(axis=1) / side.sum(axis=1)).max() for side in _sides(problem)]
    return bool(held.sum() >= _LEAST_ITEMS and np.mean(shares) >= _SHARE)
