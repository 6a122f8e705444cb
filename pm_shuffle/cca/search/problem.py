"""What every search starts from and hands back, and the rules that every edge must pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from pm_shuffle.cca.families.family import FREE, EdgeFamily
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.pairs.fit import PairFit
from pm_shuffle.cca.pairs.identification import identified_additions
from pm_shuffle.cca.pairs.model import PairModel
from pm_shuffle.cca.pairs.tables import PairTables

# Why a pair that the search favoured has no edge.
UNIDENTIFIED, BELOW_FLOOR, OVER_BUDGET = "unidentified", "below min_effect", "over max_edges"


@dataclass
class Outcome:
    """The state of a search. Pairs are named by their position in the pair tables.

    Attributes
    ----------
    vector : ndarray
        The search's own loadings and factor correlations.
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
    notes: list[str] = field(default_factory=list)

    def toggle(self, pair: int, score: float) -> None:
        """Add an edge, or remove it if it is there."""
        action = "remove" if pair in self.pairs else "add"
        self.pairs = sorted({*self.pairs} ^ {int(pair)})
        self.left_out.pop(pair, None)
        self.path.append((action, int(pair), float(score), len(self.pairs)))


@dataclass(frozen=True)
class Problem:
    """The fit without edges, and the user's settings."""

    plain: PairFit
    max_edges: float
    min_effect: float
    rng: np.random.Generator
    report: Callable[[str], None]

    @property
    def tables(self) -> PairTables:
        """The pair tables."""
        return self.plain.model.tables

    def model(
        self, pairs: Sequence[int], family: EdgeFamily = FREE, signs: np.ndarray | None = None
    ) -> PairModel:
        """Return the model with edges at some pairs, and the items of sign −1 reversed."""
        items, (first, second) = self.plain.model.graph.items, self.tables.pairs
        edges = [(items[first[pair]], items[second[pair]]) for pair in pairs]
        turned = [] if signs is None else [items[item] for item in np.flatnonzero(signs < 0)]
        graph = ItemGraph(self.plain.model.graph.factors, edges, turned, family=family)
        return PairModel(self.plain.model.statistics, graph)

    def refusals(self, outcome: Outcome, effect: np.ndarray) -> np.ndarray:
        """Return, for each pair, why it cannot be the next edge; or an empty string."""
        reasons = {
            UNIDENTIFIED: ~identified_additions(self.model(outcome.pairs)),
            BELOW_FLOOR: np.abs(effect) < self.min_effect,
            OVER_BUDGET: np.full(len(effect), len(outcome.pairs) >= self.max_edges),
        }
        return np.select(list(reasons.values()), list(reasons), "")

    def admit(
        self, outcome: Outcome, ranked: np.ndarray, score: np.ndarray, effect: np.ndarray
    ) -> None:
        """Add edges in the order given, and note each one that is left out."""
        refusals = self.refusals(outcome, effect)
        for pair in ranked:
            if refusals[pair]:
                self.leave_out(outcome, pair, refusals[pair])
            else:
                outcome.toggle(pair, score[pair])
                refusals = self.refusals(outcome, effect)

    def leave_out(self, outcome: Outcome, pair: int, reason: str) -> None:
        """Note why a favoured pair has no edge."""
        outcome.left_out[int(pair)] = str(reason)
        if reason == OVER_BUDGET:
            outcome.stopped = f"the budget of max_edges={self.max_edges} was reached"


def item_directions(model: PairModel, vector: np.ndarray) -> np.ndarray:
    """Return a sign for each item that turns it toward what the factors have in common.

    Up to one sign for all, the turned items are the same however they were keyed.
    """
    loading, corr, _ = model.split(vector)
    general = np.linalg.eigh(corr)[1][:, -1]
    return np.where(loading * general[model.graph.item_factor] < 0, -1, 1)
