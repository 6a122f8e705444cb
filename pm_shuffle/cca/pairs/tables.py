"""The two-way table of every pair of items, from one pass over the rows."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy.special import entr

from pm_shuffle.cca.data.rows import Rows
from pm_shuffle.cca.item_graph import ItemGraph

MAX_PAIRWISE_ITEMS = 300
MAX_FACTORS = 40
MAX_PAIR_CELLS = 5_000_000

# Two items are copies if they never disagree over this many nats of answers.
_COPY_EVIDENCE = 15.0
# A level that nobody chose counts as this many answers, so that thresholds increase.
_EMPTY_LEVEL = 0.5


class NoRowsError(ValueError):
    """There is nothing to count."""


def check_graph_size(graph: ItemGraph) -> None:
    """Refuse too many items or factors, before any data are read."""
    check_size(len(graph.items))
    if len(graph.factors) > MAX_FACTORS:
        raise ValueError(f"There are {len(graph.factors)} factors; the limit is {MAX_FACTORS}.")


def check_size(n_items: int, n_categories: int = 2) -> None:
    """Refuse a questionnaire whose pair tables would be too large."""
    if n_items > MAX_PAIRWISE_ITEMS:
        raise ValueError(
            f"factors lists {n_items} items; the limit for pair statistics is {MAX_PAIRWISE_ITEMS}."
        )
    n_cells = n_items * (n_items - 1) // 2 * (n_categories + 1) ** 2
    if n_cells > MAX_PAIR_CELLS:
        raise ValueError(
            f"{n_items} items of up to {n_categories} levels make {n_cells:,} cells of pair "
            f"tables; the limit is {MAX_PAIR_CELLS:,}. Merge levels of the longest scale."
        )
    if n_items < 2:
        raise ValueError("factors lists one item; pair statistics need at least two.")


def pair_position(n_items: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the position among the pairs of each item with a later one."""
    return first * (2 * n_items - first - 3) // 2 + second - 1


@dataclass(frozen=True)
class PairTables:
    """Weighted counts for each pair of items, in the order of ``np.triu_indices``.

    Attributes
    ----------
    rows : Rows
        The answers that were counted.
    counts, squares : ndarray, shape (pairs, K + 1, K + 1)
        Sums of the weights and of their squares. The last row and column are "no answer".
    margins : ndarray, shape (items, K)
        Sums of the weights for each item alone.
    weight_scale : float
        The factor on the sampling weights that makes them sum to Kish's effective sample size.
    observed : PairTables, optional
        If these tables are `completed`, those that were counted.
    """

    rows: Rows
    counts: np.ndarray
    squares: np.ndarray
    margins: np.ndarray
    weight_scale: float
    observed: "PairTables | None" = None

    @classmethod
    def count(cls, rows: Rows) -> "PairTables":
        """Count the answers."""
        sizes = np.asarray(rows.encoding.n_categories)
        check_size(len(sizes), sizes.max())
        ends = np.cumsum(sizes + 1)
        products = rows.total(partial(_cross_products, ends), ends[-1])
        total, total_square = np.trace(products[:, : ends[0], : ends[0]], axis1=1, axis2=2)
        if not total_square > 0:
            raise NoRowsError("The data have no row with a weight above zero.")
        scale = total / total_square

        # Each item's columns: its levels, an empty column as padding, and no answer.
        levels = np.arange(sizes.max() + 1)
        columns = np.where(levels < sizes[:, None], (ends - sizes)[:, None] + levels, ends[-1])
        columns[:, -1] = ends - sizes - 1
        first, second = np.triu_indices(len(sizes), 1)
        counts, squares = products[:, columns[first, :, None], columns[second, None, :]]
        margins = products[0].diagonal()[columns[:, :-1]]
        return cls(rows, counts * scale, squares * scale**2, margins * scale, scale)

    @property
    def n_rows(self) -> float:
        """The effective number of respondents."""
        return float(self.counts[0].sum())

    @cached_property
    def pairs(self) -> tuple[np.ndarray, ...]:
        """The positions of each pair's first and second item."""
        return np.triu_indices(len(self.margins), 1)

    @property
    def joint(self) -> np.ndarray:
        """The counts of rows that answer both items, shape (pairs, K, K)."""
        return self.counts[:, :-1, :-1]

    @cached_property
    def together(self) -> np.ndarray:
        """The number of rows that answer both items of each pair."""
        return self.joint.sum(axis=(1, 2))

    @property
    def smoothed_margins(self) -> np.ndarray:
        """The margins, with a fraction of an answer at each level that nobody chose."""
        sizes = np.asarray(self.rows.encoding.n_categories)
        exists = np.arange(sizes.max()) < sizes[:, None]
        return np.where(exists & (self.margins == 0), _EMPTY_LEVEL, self.margins)

    def completed(self, joint: np.ndarray) -> "PairTables":
        """Return the tables of as many rows, of which those in ``joint`` answer each pair."""
        counts = np.pad(joint, [(0, 0), (0, 1), (0, 1)])
        counts[:, -1, -1] = self.n_rows - joint.sum(axis=(1, 2))
        return replace(self, counts=counts, squares=counts, observed=self)

    @cached_property
    def testable(self) -> np.ndarray:
        """Whether both items of a pair vary among the rows that answer both."""
        seen = self.joint > 0
        return (seen.any(axis=1).sum(axis=1) > 1) & (seen.any(axis=2).sum(axis=1) > 1)

    def edge_pairs(self, graph: ItemGraph) -> np.ndarray:
        """Return the position among the pairs of each of a graph's edges."""
        return pair_position(len(self.margins), *np.sort(graph.edge_items, axis=1).T)

    def square(self, values: np.ndarray, diagonal: float = 0.0) -> np.ndarray:
        """Arrange a value for each pair, on the last axis, as a symmetric matrix."""
        n_items, (first, second) = len(self.margins), self.pairs
        matrix = np.full((*values.shape[:-1], n_items, n_items), diagonal)
        matrix[..., first, second] = matrix[..., second, first] = values
        return matrix

    def block(self, values: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Arrange the pairs' tables among some items by item, other item, and their levels."""
        first, second = np.triu_indices(len(items), 1)
        own = values[pair_position(len(self.margins), items[first], items[second]), :-1, :-1]
        block = np.zeros((len(items), len(items), *own.shape[1:]))
        block[first, second], block[second, first] = own, own.mT
        return block

    def check_items(self) -> None:
        """Refuse constant and duplicated items by name."""
        items = self.rows.encoding.items
        for item, margin in zip(items, self.margins, strict=True):
            chosen = np.flatnonzero(margin)
            if len(chosen) == 0:
                raise ValueError(f"Nobody answered item {item!r}. Leave it out of factors.")
            if len(chosen) == 1:
                value = self.rows.encoding.levels[item][chosen[0]]
                raise ValueError(
                    f"Item {item!r} is constant: every answer is {value!r}. "
                    "Leave it out of factors."
                )
        seen = self.joint > 0
        one_to_one = (seen.sum(axis=1).max(axis=1) == 1) & (seen.sum(axis=2).max(axis=1) == 1)
        for pair in np.flatnonzero(one_to_one):
            table = self.joint[pair]
            if entr(table / table.sum()).sum() * table.sum() > _COPY_EVIDENCE:
                first, second = (items[side[pair]] for side in self.pairs)
                raise ValueError(
                    f"Items {first!r} and {second!r} are duplicates: each answer to one fixes "
                    "the answer to the other. Leave one of them out of factors."
                )


def _cross_products(
    ends: np.ndarray, codes: np.ndarray, weight: np.ndarray, square: np.ndarray
) -> np.ndarray:
    indicators = np.zeros((len(codes), ends[-1] + 1))
    np.put_along_axis(indicators, codes + np.append(0, ends[:-1]) + 1, 1.0, axis=1)
    if (weight == 1).all() and (square == 1).all():
        return np.stack([indicators.T @ indicators] * 2)
    return np.stack([(indicators.T * each) @ indicators for each in (weight, square)])
