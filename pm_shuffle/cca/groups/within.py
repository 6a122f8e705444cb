"""Each group's pair statistics, and their average, on which the graph is searched.

Every group has thresholds of its own, so no gap and no shifted item adds to a correlation.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pm_shuffle.cca.data.groups import Grouping, check_column, split_rows
from pm_shuffle.cca.data.rows import Rows
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.pairs.statistics import (
    NormalPairs,
    PairStatistics,
    ideal_statistics,
    level_shares,
    read_tables,
)
from pm_shuffle.cca.pairs.tables import NoRowsError, PairTables

LEAST_ROWS, MAX_GROUP_ITEMS = 50, 1500

_STRONGEST = 0.99


@dataclass(frozen=True, kw_only=True)
class WithinGroups(PairStatistics):
    """The groups' average statistics, with the tables of one population that would show them.

    Attributes
    ----------
    parts : list of PairStatistics
    shares, item_shares : ndarray, shapes (groups, pairs) and (groups, items)
        Each group's weight in a correlation, and in an item's thresholds.
    """

    grouping: Grouping
    parts: list[PairStatistics]
    shares: np.ndarray
    item_shares: np.ndarray

    def conventional(self) -> "WithinGroups":
        """Return the statistics with the variances on which fit indices rest."""
        parts = [part.conventional() for part in self.parts]
        return replace(self, parts=parts, variance=_variance(parts, self.shares))

    def sandwich(self, projection: Any, bread: np.ndarray) -> np.ndarray:
        """Return the covariance of the finite thresholds, then of some estimates."""
        item = np.nonzero(np.isfinite(self.thresholds))[0]
        total = np.zeros((len(item) + len(bread),) * 2)
        for part, shares, of_items in zip(self.parts, self.shares, self.item_shares, strict=True):
            scale = np.append(of_items[item], np.ones(len(bread)))
            own = part.sandwich(projection @ sparse.diags_array(shares, format="csr"), bread)
            total += own * np.outer(scale, scale)
        return total


def read_groups(data: Any, graph: ItemGraph, column: Any, **options: Any) -> WithinGroups:
    """Read a table as `PairStatistics.read` does, and estimate within each group."""
    check_column(data, column, graph.items)
    whole = read_tables(data, graph, **options)
    grouping, rows = split_rows(data, whole.rows, column)
    if len(rows) * len(graph.items) > MAX_GROUP_ITEMS:
        raise ValueError(
            f"{column!r} has {len(rows)} groups, and there are {len(graph.items)} items; the limit "
            f"for their product is {MAX_GROUP_ITEMS:,}. Merge groups, or fit fewer factors."
        )
    tables = [_count(*each, whole) for each in zip(rows, grouping.labels, strict=True)]
    answers = np.array([each.margins.sum(axis=1) for each in tables])
    _check_links(answers > 0, graph, grouping)
    parts = [PairStatistics.estimate(each).allowing_for_blanks(graph) for each in tables]

    # A group's own estimate must have no say in its weight, or chance would bias the average.
    observed = np.array([part.correlation for part in parts])
    seen = np.array([part.tables.testable for part in parts])
    counts = seen * [part.tables.together for part in parts]
    rough = (_shares(counts) * observed).sum(axis=0)
    rough = rough.clip(-_STRONGEST, _STRONGEST)
    told = [NormalPairs(part.tables, part.thresholds, rough).expand()[1] for part in parts]
    shares, item_shares = _shares(seen * told), _shares(answers)
    correlation = (shares * observed).sum(axis=0).clip(-_STRONGEST, _STRONGEST)
    finite = np.isfinite(parts[0].thresholds)
    thresholds = np.where(finite, [part.thresholds for part in parts], 0)
    thresholds = np.where(finite, np.einsum("gi,gik->ik", item_shares, thresholds), np.inf)

    variance = _variance(parts, shares)
    together = counts.sum(axis=0)
    expected = ideal_statistics(whole, thresholds, correlation).expected_influence
    mass = NormalPairs(whole, thresholds, correlation).mass
    completed = whole.completed(together.clip(None, whole.n_rows)[:, None, None] * mass)
    return WithinGroups(
        replace(completed, margins=level_shares(thresholds) * answers.sum(axis=0)[:, None]),
        thresholds,
        correlation,
        variance,
        np.sum(seen * told, axis=0).clip(1),
        expected,
        grouping=grouping,
        parts=parts,
        shares=shares,
        item_shares=item_shares,
    )


def _shares(amounts: np.ndarray) -> np.ndarray:
    return amounts / amounts.sum(axis=0).clip(1e-300)


def _variance(parts: list[PairStatistics], shares: np.ndarray) -> np.ndarray:
    terms = shares**2 * np.where(shares > 0, [part.variance for part in parts], 0)
    return np.where(shares.any(axis=0), terms.sum(axis=0), np.inf)


def _count(rows: Rows, label: Any, whole: PairTables) -> PairTables:
    """Count one group's answers, and refuse too few rows or a scale that may be another."""
    try:
        tables = PairTables.count(rows)
    except NoRowsError:
        size = 0.0
    else:
        size = tables.margins.sum(axis=1).max()
    if round(size) < LEAST_ROWS:
        raise ValueError(
            f"Group {label!r} has too few rows: {size:.0f} answer an item, and {LEAST_ROWS} are "
            "needed. Merge it with another group, or leave it out."
        )
    encoding = rows.encoding
    unchosen = (tables.margins == 0) & (whole.margins > 0) & tables.margins.any(axis=1)[:, None]
    for item, level in np.argwhere(unchosen & ~encoding.is_continuous[:, None]):
        if (name := encoding.items[item]) not in encoding.declared:
            scale = encoding.levels[name]
            raise ValueError(
                f"Nobody in group {label!r} chose the level {scale[level]!r} of item {name!r}, so "
                f"its scale may be another. If all groups had {scale}, say so in levels=. "
                "Otherwise recode the item."
            )
    return tables


def _check_links(asked: np.ndarray, graph: ItemGraph, grouping: Grouping) -> None:
    """Refuse a group that no chain of common items ties to the first, on some factor."""
    for index, factor in enumerate(graph.factors):
        own = asked[:, graph.loadings[0, graph.loadings[1] == index]]
        component = connected_components(own @ own.T)[1]
        for place in np.flatnonzero(component != component[0])[:1]:
            raise ValueError(
                f"Groups {grouping.labels[0]!r} and {grouping.labels[place]!r} answered no item of "
                f"{factor!r} in common, so they cannot be compared on it."
            )
