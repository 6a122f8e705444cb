"""The mixed graph of a questionnaire: factors, their items, and edges between items."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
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
        Each factor's name, and the names of its items. The first factor to list an item is its
        *own*. Under any later one, the item has a *cross-loading*.
    edges : iterable of pairs, optional
        Items that share a cause beyond their factors.
    reversed : iterable, optional
        Items that edges see with their categories in the opposite order. The
        margins of such an item stay in the user's coding.
    family : {"frank", "gaussian"}
        Whether the edges are Frank copulas, or correlations of normal residuals.
    uncorrelated : iterable, optional
        Factors that correlate with no other: wording, method, or those of a bifactor model.
    cross_loadings : iterable of (factor, item), optional
        More loadings, which leave each item's place and own factor as they are.
    anchors : mapping, optional
        For some factors, the item that a fit gives a positive loading.
    continuous : iterable, optional
        Items such as sliders, sums and test scores. A value counts as the nearest of its item's
        levels, which are up to 20 quantiles unless they are given.
    levels, missing : mapping, optional
        For some items, what fits and models of this graph take for these arguments by default.

    Attributes
    ----------
    item_factor : ndarray of int, shape (items,)
        The position of each item's own factor.
    loadings : ndarray of int, shape (2, items + cross-loadings)
        The positions of each loading's item and factor. The items' own come first.
    edge_items : ndarray of int, shape (edges, 2)
        The positions of each edge's items.
    degree : ndarray of int, shape (items,)
        The number of edges at each item.
    is_reversed : ndarray of bool, shape (items,)
    is_correlated : ndarray of bool, shape (factors,)

    Examples
    --------
    >>> graph = ItemGraph({"manager": ["a", "b"], "leaving": ["c", "d", "a"]}, edges=[("b", "c")])
    >>> graph.coords["edge"], graph.coords["cross_loading"]
    (['b ~~ c'], ['leaving =~ a'])
    """

    def __init__(
        self,
        factors: Mapping[Any, Iterable[Any]],
        edges: Iterable[Iterable[Any]] = (),
        reversed: Iterable[Any] = (),
        *,
        family: str | EdgeFamily = "frank",
        uncorrelated: Iterable[Any] = (),
        cross_loadings: Iterable[Iterable[Any]] = (),
        anchors: Mapping[Any, Any] | None = None,
        continuous: Iterable[Any] = (),
        levels: Mapping[Any, Iterable[Any]] | None = None,
        missing: Mapping[Any, Iterable[Any]] | None = None,
    ) -> None:
        if family not in list(FAMILIES) and not isinstance(family, EdgeFamily):
            raise ValueError(f"family must be one of {tuple(FAMILIES)}, not {family!r}.")
        self.edge_family = family if isinstance(family, EdgeFamily) else FAMILIES[family]
        self.family = self.edge_family.name
        self._listed = _read_factors(factors)
        own: dict[Any, Any] = {}
        listed = [(factor, item) for factor, items in self._listed.items() for item in items]
        again = [pair for pair in listed if own.setdefault(pair[1], pair[0]) != pair[0]]
        if len(own) > MAX_ITEMS:
            raise ValueError(f"factors lists {len(own)} items; the limit is {MAX_ITEMS}.")
        self._items = tuple(own)
        self._added = _read_cross_loadings(cross_loadings, self._listed, own)
        self._crossed = (*again, *self._added)
        _check_loadings(self.factors)
        self._edges = _read_edges(edges, own)
        flipped = _known(reversed, own, "reversed", "in no factor")
        apart = _known(uncorrelated, self._listed, "uncorrelated", "no factor")
        self.anchors = _read_anchors(anchors, self.factors)
        measured = _known(continuous, own, "continuous", "in no factor")
        self.continuous = [item for item in own if item in measured]
        self.levels = _read_codes(levels, own, "levels")
        self.missing = _read_codes(missing, own, "missing")

        position, place = ({name: k for k, name in enumerate(x)} for x in (own, self._listed))
        pairs = [*zip(own.values(), own, strict=True), *self._crossed]
        self.loadings = np.array([(position[item], place[f]) for f, item in pairs]).T.copy()
        self.item_factor = self.loadings[1, : len(own)].copy()
        ends = [position[item] for edge in self._edges for item in edge]
        self.edge_items = np.array(ends, dtype=np.int64).reshape(-1, 2)
        self.degree = np.bincount(self.edge_items.ravel(), minlength=len(position))
        self.is_reversed = np.array([item in flipped for item in position])
        self.is_correlated = np.array([factor not in apart for factor in place])

    @property
    def factors(self) -> dict[Any, list[Any]]:
        """Each factor's name, and the names of all the items that load on it."""
        factors = {factor: list(items) for factor, items in self._listed.items()}
        for factor, item in self._added:
            factors[factor].append(item)
        return factors

    @property
    def items(self) -> list[Any]:
        """The items' names, in the order of their own factors."""
        return list(self._items)

    @property
    def cross_loadings(self) -> list[tuple[Any, Any]]:
        """The factor and the item of each loading but the items' own."""
        return list(self._crossed)

    @property
    def edges(self) -> list[tuple[Any, Any]]:
        """The edges, as pairs of item names."""
        return list(self._edges)

    @property
    def reversed(self) -> list[Any]:
        """The items that edges see in the opposite order."""
        return [item for item, flag in zip(self.items, self.is_reversed, strict=True) if flag]

    @property
    def uncorrelated(self) -> list[Any]:
        """The factors that correlate with no other."""
        return [f for f, flag in zip(self._listed, self.is_correlated, strict=True) if not flag]

    @property
    def coords(self) -> dict[str, list[Any]]:
        """Coordinates for ``pm.Model``: item, factor, other_factor, edge and cross_loading."""
        return {
            "item": self.items,
            "factor": list(self._listed),
            "other_factor": list(self._listed),
            "edge": [f"{first} ~~ {second}" for first, second in self._edges],
            "cross_loading": [f"{factor} =~ {item}" for factor, item in self._crossed],
        }

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments that build this graph."""
        return {
            "factors": {factor: list(items) for factor, items in self._listed.items()},
            "edges": self.edges,
            "reversed": self.reversed,
            "family": self.family,
            "uncorrelated": self.uncorrelated,
            "cross_loadings": list(self._added),
            "anchors": self.anchors,
            "continuous": self.continuous,
            "levels": self.levels,
            "missing": self.missing,
        }

    def replace(self, **changes: Any) -> "ItemGraph":
        """Return a copy with some other arguments, such as ``edges=[]``."""
        return ItemGraph(**self.arguments | changes)

    def with_family(self, family: str | EdgeFamily | None) -> "ItemGraph":
        """Return the same graph with another family of edges. None keeps its own."""
        return self if family is None else self.replace(family=family)

    def with_continuous(self, items: Iterable[Any]) -> "ItemGraph":
        """Return the same graph, in which some more items are continuous."""
        return self.replace(continuous=[*self.continuous, *_names(items, "continuous")])

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(ItemGraph, **self.arguments), ()

    def _key(self) -> tuple[Any, ...]:
        names = self._items, tuple(self._listed), tuple(self.reversed), tuple(self.uncorrelated)
        return *names, self.loadings.tobytes(), self._edges, self.family

    def __eq__(self, other: object) -> bool:
        """Graphs are equal if they give answers the same law."""
        return isinstance(other, ItemGraph) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        (_, factors), *rest = self.arguments.items()
        options = ", ".join(f"{name}={value!r}" for name, value in rest if value)
        return f"ItemGraph({factors!r}, {options})"


def _names(names: Iterable[Any], argument: str) -> tuple[Any, ...]:
    # A bare string would be read letter by letter.
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise ValueError(f"{argument} must be a list of item names, not {names!r}.")
    return tuple(name.item() if isinstance(name, np.generic) else name for name in names)


def _known(names: Iterable[Any], known: Collection[Any], argument: str, what: str) -> tuple:
    for name in (names := _names(names, argument)):
        if name not in known:
            raise ValueError(f"{argument} names {name!r}, which is {what}.")
    return names


def _read_factors(factors: Mapping[Any, Iterable[Any]]) -> dict[Any, tuple[Any, ...]]:
    if not isinstance(factors, Mapping) or not factors:
        raise ValueError("factors must map each factor's name to a list of its items' names.")
    return {factor: _names(items, f"Factor {factor!r}") for factor, items in factors.items()}


def _read_cross_loadings(
    pairs: Iterable[Iterable[Any]], factors: Collection[Any], items: Collection[Any]
) -> tuple[tuple[Any, ...], ...]:
    result = tuple(_names(pair, "Each of cross_loadings") for pair in pairs)
    for pair in result:
        if len(pair) != 2 or pair[0] not in factors or pair[1] not in items:
            raise ValueError(f"The cross-loading {pair!r} must name a factor, and then an item.")
    return result


def _check_loadings(factors: dict[Any, list[Any]]) -> None:
    for factor, items in factors.items():
        if not items:
            raise ValueError(f"Factor {factor!r} has no items.")
        [(item, count)] = Counter(items).most_common(1)
        if count > 1:
            raise ValueError(f"Item {item!r} is listed {count} times under {factor!r}.")


def _read_anchors(anchors: Any, factors: dict[Any, list[Any]]) -> dict[Any, Any]:
    if not isinstance(anchors, Mapping | None):
        raise ValueError(f"anchors must map a factor's name to one of its items, not {anchors!r}.")
    anchors = dict(anchors or {})
    for factor in _known(anchors, factors, "anchors", "no factor"):
        _known([anchors[factor]], factors[factor], "anchors", f"no item of {factor!r}")
    return anchors


def _read_codes(codes: Any, items: Collection[Any], argument: str) -> dict[Any, list[Any]]:
    if not isinstance(codes, Mapping | None):
        raise ValueError(f"A graph's {argument} must map items to lists, not {codes!r}.")
    codes = dict(codes or {})
    named = _known(codes, items, argument, "in no factor")
    return {item: list(_names(codes[item], f"{argument}[{item!r}]")) for item in named}


def _read_edges(
    edges: Iterable[Iterable[Any]], items: Collection[Any]
) -> tuple[tuple[Any, Any], ...]:
    result: dict[frozenset[Any], tuple[Any, Any]] = {}
    for edge in edges:
        pair = _names(edge, "Each of edges")
        if len(pair) != 2 or pair[0] == pair[1]:
            raise ValueError(f"Edge {pair!r} must join two different items.")
        _known(pair, items, f"Edge {pair!r}", "in no factor")
        if frozenset(pair) in result:
            raise ValueError(f"Edge {pair!r} is listed twice.")
        result[frozenset(pair)] = pair
    return tuple(result.values())
