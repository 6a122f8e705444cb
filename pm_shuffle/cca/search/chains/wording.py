"""A wording factor: people lean toward one end of the scale, whichever way an item is keyed.

It correlates with no other factor, and moves all its items the same way in the user's coding. It
may hold all the items, as acquiescence does, or those of one keying.
"""

from itertools import count

import numpy as np
from scipy.linalg import block_diag

from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.pairs.fit import least_squares
from pm_shuffle.cca.search.chains.starts import Start, given
from pm_shuffle.cca.search.pooling import PooledModel
from pm_shuffle.cca.search.problem import Problem

# An item with a smaller loading has no keying.
_KEYED = 0.2
_START, _HELD = 0.25, 0.12
# A factor on fewer of one keying's items, or far stronger on some, is another trait.
_SHARE, _UNEVEN = 0.7, 1.6
_LEAST_ITEMS = 3


def _sides(problem: Problem) -> list[np.ndarray]:
    """Flag the items of each keying, 2 × items, for each factor that has both."""
    own, loading = problem.graph.item_factor, problem.plain.vector[: len(problem.graph.degree)]
    keyed = np.array([loading > _KEYED, loading < -_KEYED])
    sides = (keyed & (own == factor) for factor in np.unique(own))
    return [side for side in sides if side.any(axis=1).all()]


def candidates(problem: Problem) -> list[Start]:
    """Return a fit with the factor on every item.

    There is none unless enough items are keyed both ways, the user leaves room for the factor, and
    it holds most items of one keying about evenly.
    """
    plain, sides, n_items = problem.plain, _sides(problem), len(problem.graph.degree)
    has_room = problem.max_cross_loadings >= n_items and problem.graph.is_correlated.all()
    if not has_room or sum(side.sum(axis=1).min() for side in sides) < _LEAST_ITEMS:
        return []
    model = PooledModel(plain.model.statistics, _with_factor(problem.graph))
    start = np.insert(plain.vector, problem.n_required, np.full(n_items, _START))
    fit = least_squares(model, plain.precision, model.within_bounds(start), tolerance=0.01)
    loadings = model.pattern.matrices(fit.vector)[0]
    # The chains start from the plain fit's correlations, and so from its directions.
    _, before, corr = given(problem)
    loadings[:, :-1] *= np.copysign(1, (loadings[:, :-1] * before).sum(axis=0))
    held = loadings[:, -1] > _HELD
    shares = [((side & held).sum(axis=1) / side.sum(axis=1)).max() for side in sides]
    if held.sum() < _LEAST_ITEMS or np.mean(shares) < _SHARE:
        return []
    is_even = np.quantile(loadings[held, -1], 0.9) < _UNEVEN * np.median(loadings[held, -1])
    return [Start(model.graph, loadings, block_diag(corr, 1))] if is_even else []


def has_become_a_trait(problem: Problem, loadings: np.ndarray) -> bool:
    """Tell whether a fit's wording factor pulls items both ways, or outweighs their own."""
    own, wording = problem.graph.item_factor, loadings[:, len(problem.graph.factors) :].sum(axis=1)
    lead = np.bincount(own, loadings[np.arange(len(own)), own] ** 2 - wording**2)
    return bool(wording.min() < -_KEYED or lead.min() < 0)


def _with_factor(graph: ItemGraph) -> ItemGraph:
    names, old = ("wording" + "_" * tries for tries in count()), graph.arguments
    name = next(name for name in names if name not in [*graph.factors, *graph.items])
    return graph.replace(
        factors=old["factors"] | {name: []},
        cross_loadings=old["cross_loadings"] + [(name, item) for item in graph.items],
        uncorrelated=[name],
    )
