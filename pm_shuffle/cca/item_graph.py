"""The mixed graph of a questionnaire: factors, their items, and edges between items."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from pm_shuffle.cca.families.family import FAMILIES, EdgeFamily

MAX_ITEMS = 1000


class ItemGraph:
    """Factors, the items that measure them, and bi-directed edges between items.

    Items, factors and edges keep the order given. That is the order of every
    parameter vector, and of the columns of an array of answers.

    Parameters
    ----------
    factors : mapping
        Each factor's name, and the names of its items. An item has one factor.
    edges : iterable of pairs, optional
        Items that share a cause beyond their factors.
    reversed : iterable, optional
        Items that edges see with their categories in the opposite order. The
        margins of such an item stay in the user's coding.
    family : {"frank", "gaussian"}
        Whether the edges are Frank copulas, or correlations of normal residuals.

    Attributes
    ----------
    item_factor : ndarray of int, shape (items,)
        The position of each item's factor.
    edge_items : ndarray of int, shape (edges, 2)
        The positions of each edge's items.
    degree : ndarray of int, shape (items,)
        The number of edges at each item.
    is_reversed : ndarray of bool, shape (items,)

    Examples
    --------
    >>> graph = ItemGraph({"manager": ["a", "b"], "leaving": ["c", "d"]}, edges=[("b", "c")])
    >>> graph.coords["edge"]
    ['b ~~ c']
    """

    def __init__(
        self,
        factors: Mapping[Any, Iterable[Any]],
        edges: Iterable[Iterable[Any]] = (),
        reversed: Iterable[Any] = (),
        *,
        family: str | EdgeFamily = "frank",
    ) -> None:
        if family not in list(FAMILIES) and not isinstance(family, EdgeFamily):
            raise ValueError(f"family must be one of {tuple(FAMILIES)}, not {family!r}.")
        self.edge_family = family if isinstance(family, EdgeFamily) else FAMILIES[family]
        self.family = self.edge_family.name
        self._factors = _read_factors(factors)
        position = {item: index for index, item in enumerate(self.items)}
        self._edges = _read_edges(edges, position)
        flipped = _names(reversed, "reversed")
        for item in flipped:
            if item not in position:
                raise ValueError(f"reversed names {item!r}, which is in no factor.")

        sizes = [len(items) for items in self._factors.values()]
        self.item_factor = np.repeat(np.arange(len(sizes)), sizes)
        ends = [position[item] for edge in self._edges for item in edge]
        self.edge_items = np.array(ends, dtype=np.int64).reshape(-1, 2)
        self.degree = np.bincount(self.edge_items.ravel(), minlength=len(position))
        self.is_reversed = np.array([item in flipped for item in position])

    @property
    def factors(self) -> dict[Any, list[Any]]:
        """Each factor's name, and the names of its items."""
        return {factor: list(items) for factor, items in self._factors.items()}

    @property
    def items(self) -> list[Any]:
        """The items' names, factor by factor."""
        return [item for items in self._factors.values() for item in items]

    @property
    def edges(self) -> list[tuple[Any, Any]]:
        """The edges, as pairs of item names."""
        return list(self._edges)

    @property
    def reversed(self) -> list[Any]:
        """The items that edges see in the opposite order."""
        return [item for item, flag in zip(self.items, self.is_reversed, strict=True) if flag]

    @property
    def coords(self) -> dict[str, list[Any]]:
        """Coordinates for ``pm.Model``: item, factor, other_factor and edge."""
        return {
            "item": self.items,
            "factor": list(self._factors),
            "other_factor": list(self._factors),
            "edge": [f"{first} ~~ {second}" for first, second in self._edges],
        }

    def with_family(self, family: str | EdgeFamily | None) -> "ItemGraph":
        """Return the same graph with another family of edges. None keeps its own."""
        family = self.edge_family if family is None else family
        return ItemGraph(self._factors, self._edges, self.reversed, family=family)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(ItemGraph, family=self.family), (self._factors, self._edges, self.reversed)

    def _key(self) -> tuple[Any, ...]:
        return tuple(self._factors.items()), self._edges, tuple(self.reversed), self.family

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ItemGraph) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        options = f"edges={self.edges!r}, reversed={self.reversed!r}, family={self.family!r}"
        return f"ItemGraph({self.factors!r}, {options})"


def _names(names: Iterable[Any], argument: str) -> tuple[Any, ...]:
    # A bare string would be read letter by letter.
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise ValueError(f"{argument} must be a list of item names, not {names!r}.")
    return tuple(name.item() if isinstance(name, np.generic) else name for name in names)


def _read_factors(factors: Mapping[Any, Iterable[Any]]) -> dict[Any, tuple[Any, ...]]:
    if not isinstance(factors, Mapping) or not factors:
        raise ValueError("factors must map each factor's name to a list of its items' names.")
    result = {factor: _names(items, f"Factor {factor!r}") for factor, items in factors.items()}
    for factor, items in result.items():
        if not items:
            raise ValueError(f"Factor {factor!r} has no items.")
    counts = Counter(item for items in result.values() for item in items)
    if len(counts) > MAX_ITEMS:
        raise ValueError(f"factors lists {len(counts)} items; the limit is {MAX_ITEMS}.")
    for item, count in counts.items():
        if count > 1:
            owners = " and ".join(repr(factor) for factor in result if item in result[factor])
            raise ValueError(
                f"Item {item!r} is listed {count} times, under {owners}. An item has one factor."
            )
    return result


def _read_edges(
    edges: Iterable[Iterable[Any]], position: Mapping[Any, int]
) -> tuple[tuple[Any, Any], ...]:
    result: dict[frozenset[Any], tuple[Any, Any]] = {}
    for edge in edges:
        pair = _names(edge, "Each of edges")
        if len(pair) != 2 or pair[0] == pair[1]:
            raise ValueError(f"Edge {pair!r} must join two different items.")
        for item in pair:
            if item not in position:
                raise ValueError(f"Edge {pair!r} names {item!r}, which is in no factor.")
        if frozenset(pair) in result:
            raise ValueError(f"Edge {pair!r} is listed twice.")
        result[frozenset(pair)] = pair
    return tuple(result.values())
