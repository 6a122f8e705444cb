"""How a group's answers follow from the parameters that all groups share.

A group's factors have their own means, variances and correlations. An item's response is
(slope + a) × factor + b + exp(c) × residual, where a, b and c are its *effects* in that group.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pm_shuffle.cca.data.groups import Grouping
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.laws.parameters import Parameters

KINDS = ("shift", "slope", "spread")
SHIFT, SLOPE, SPREAD = range(3)


class Departures(NamedTuple):
    """What sets each group apart. ``effects`` has the shape (groups, kinds, items)."""

    mean: np.ndarray
    variance: np.ndarray
    effects: np.ndarray


def on_standard_factors(
    graph: ItemGraph, slope: np.ndarray, cutpoints: np.ndarray, item: np.ndarray, own: Departures
) -> tuple[np.ndarray, np.ndarray]:
    """Return one group's slopes and cutpoints for factors and residuals of mean 0 and variance 1.

    ``cutpoints`` are the finite ones, of the items ``item``. Arrays may have leading axes.
    """
    (of_loading, factor), n_items = graph.loadings, len(graph.degree)
    shift, steeper, spread = np.moveaxis(own.effects, -2, 0)
    slope = slope + steeper[..., of_loading] * (np.arange(len(factor)) < n_items)
    centre = shift + (slope * own.mean[..., factor]) @ np.eye(n_items)[of_loading]
    shrink = np.exp(-spread)
    return (
        slope * np.sqrt(own.variance)[..., factor] * shrink[..., of_loading],
        (cutpoints - centre[..., item]) * shrink[..., item],
    )


@dataclass(frozen=True)
class GroupEstimates:
    """A fit's groups.

    Attributes
    ----------
    corr : ndarray, shape (groups, factors, factors)
    effect_probability : ndarray, shape (groups, kinds, items)
    item_probability : ndarray, shape (items,)
        Of any effect. NaN for an item that only one group answered.
    """

    grouping: Grouping
    estimates: Departures
    errors: Departures
    corr: np.ndarray
    effect_probability: np.ndarray
    item_probability: np.ndarray

    def parameters(self, place: int, graph: ItemGraph, shared: Parameters) -> Parameters:
        """Return the law of one group's answers, given its standardised factors."""
        finite, cutpoints = np.isfinite(shared.cutpoints), shared.cutpoints.copy()
        own = Departures._make(each[place] for each in self.estimates)
        slope, cutpoints[finite] = on_standard_factors(
            graph, shared.slope, cutpoints[finite], np.nonzero(finite)[0], own
        )
        return Parameters(self.corr[place], slope, cutpoints, shared.dependence)
