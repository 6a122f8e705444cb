"""What every search starts from and hands back, and the rules that every edge must pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pm_shuffle.cca.families.family import GAUSSIAN, EdgeFamily
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.pairs.fit import PairFit
from pm_shuffle.cca.pairs.identification import identified_additions, identified_run
from pm_shuffle.cca.pairs.model import PairModel
from pm_shuffle.cca.pairs.tables import PairTables

# Why a pair that the search favoured has no edge.
UNIDENTIFIED, BELOW_FLOOR, OVER_BUDGET = "unidentified", "below min_effect", "over max_edges"
FORBIDDEN = "forbidden"


@dataclass
class Outcome:
    """The state of a search. Pairs are named by their position in the pair tables.

    Attributes
    ----------
    vector : ndarray
        The search's own loadings and factor correlations.
    graph : ItemGraph
        The loadings of that vector, if the search added any.
    loading_probability : ndarray, shape (items, factors)
    rivals : tuple
        Draws of Λ above Σ over the graphs that the search finds plausible, and their weights.
    path : list
        The action, pair, score and resulting number of edges of each step.
    """

    vector: np.ndarray
    pairs: list[int] = field(default_factory=list)
    path: list[tuple[str, int, float, int]] = field(default_factory=list)
    left_out: dict[int, str] = field(default_factory=dict)
    stopped: str = ""
    probability: np.ndarray | None = None
    converged: bool = True
    graph: ItemGraph | None = None
    loading_probability: np.ndarray | None = None
    rivals: tuple[np.ndarray, np.ndarray] | None = None
    notes: list[str] = field(default_factory=list)

    def toggle(self, pair: int, score: float) -> None:
        """Add an edge, or remove it if it is there."""
        action = "remove" if pair in self.pairs else "add"
        self.pairs = sorted({*self.pairs} ^ {int(pair)})
        self.left_out.pop(pair, None)
        self.path.append((action, int(pair), float(score), len(self.pairs)))


@dataclass(frozen=True)
class Problem:
    """The fit of the graph that the user gave, and the user's settings.

    Attributes
    ----------
    graph : ItemGraph
        Whose loadings `model` takes: the user's, until a search has added to them.
    open_pairs, open_loadings : ndarray of bool, shapes (pairs,) and (items, factors)
        Where a search may add an edge, and a cross-loading.
    """

    plain: PairFit
    graph: ItemGraph
    open_pairs: np.ndarray
    open_loadings: np.ndarray
    max_edges: float
    max_cross_loadings: float
    min_effect: float
    rng: np.random.Generator
    report: Callable[[str], object]

    @property
    def tables(self) -> PairTables:
        """The pair tables."""
        return self.plain.model.tables

    @property
    def n_required(self) -> int:
        """The number of the user's loadings, which lead every vector."""
        return len(self.plain.model.pattern.item)

    @property
    def required_pairs(self) -> list[int]:
        """The pairs of the user's edges."""
        return self.plain.model.edge_pairs.tolist()

    def with_graph(self, graph: ItemGraph) -> "Problem":
        """Return the problem with another graph's loadings."""
        return replace(self, graph=graph)

    def graph_with(self, graph: ItemGraph, places: np.ndarray) -> ItemGraph:
        """Return a graph with the user's loadings, and more at some items and factors."""
        items, factors = graph.items, list(graph.factors)
        added = self.plain.model.graph.arguments["cross_loadings"]
        added += [(factors[factor], items[item]) for item, factor in places.T]
        return graph.replace(cross_loadings=added)

    def model(
        self, pairs: Sequence[int], family: EdgeFamily = GAUSSIAN, signs: np.ndarray | None = None
    ) -> PairModel:
        """Return the model with edges at some pairs, and the items of sign −1 reversed."""
        items, (first, second) = self.graph.items, self.tables.pairs
        given = dict(zip(self.required_pairs, self.plain.model.graph.edges, strict=True))
        edges = [given.get(pair) or (items[first[pair]], items[second[pair]]) for pair in pairs]
        turned = [] if signs is None else [items[item] for item in np.flatnonzero(signs < 0)]
        graph = self.graph.replace(edges=edges, reversed=turned, family=family)
        return PairModel(self.plain.model.statistics, graph)

    def refusals(self, outcome: Outcome, effect: np.ndarray) -> np.ndarray:
        """Return, for each pair, why it cannot be the next edge; or an empty string."""
        reasons = {
            UNIDENTIFIED: ~identified_additions(self.model(outcome.pairs)),
            FORBIDDEN: ~self.open_pairs,
            BELOW_FLOOR: np.abs(effect) < self.min_effect,
            OVER_BUDGET: np.full(len(effect), self._is_full(outcome)),
        }
        return np.select(list(reasons.values()), list(reasons), "")

    def _is_full(self, outcome: Outcome) -> bool:
        return len(outcome.pairs) - len(self.required_pairs) >= self.max_edges

    def admit(
        self, outcome: Outcome, ranked: np.ndarray, score: np.ndarray, effect: np.ndarray
    ) -> None:
        """Add edges in the order given, and note each one that is left out."""
        large = [pair for pair in ranked.tolist() if abs(effect[pair]) >= self.min_effect]
        identified = identified_run(lambda pairs: self.model(outcome.pairs + pairs), large)
        for pair in ranked.tolist():
            if pair not in identified:
                self.leave_out(outcome, pair, UNIDENTIFIED if pair in large else BELOW_FLOOR)
            elif self._is_full(outcome):
                self.leave_out(outcome, pair, OVER_BUDGET)
            else:
                outcome.toggle(pair, score[pair])

    def leave_out(self, outcome: Outcome, pair: int, reason: str) -> None:
        """Note why a favoured pair has no edge."""
        outcome.left_out[int(pair)] = str(reason)
        if reason == OVER_BUDGET:
            outcome.stopped = f"the budget of max_edges={self.max_edges} was reached"


def directions(graph: ItemGraph, loadings: np.ndarray, corr: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return a sign for each item, and each factor, toward what the factors have in common.

    Up to one sign for all, the turned items are the same however they were keyed.
    """
    by_factor, free = np.ones(len(corr)), graph.is_correlated
    if free.any():
        by_factor[free] = np.copysign(1, np.linalg.eigh(corr[np.ix_(free, free)])[1][:, -1])
    own = np.take_along_axis(loadings * by_factor, graph.item_factor[:, None], axis=1)[:, 0]
    return np.where(own < 0, -1, 1), by_factor
