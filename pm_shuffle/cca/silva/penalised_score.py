"""The talk's scores: the penalised composite likelihood (PCL), and its bound Q.

PCL sums each pair table's log likelihood, with an edge's θ integrated over its prior, and adds
the log prior of the graph. Q averages over given distributions of θ instead.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.special import xlogy

from pm_shuffle.cca.laws.pair_grids import SMALLEST_CELL, make_links
from pm_shuffle.cca.pairs.fit import minimise
from pm_shuffle.cca.pairs.model import PairModel
from pm_shuffle.cca.pairs.statistics import NormalPairs
from pm_shuffle.cca.search.edge_integrals import PRIOR_SCALE, EdgeCurves

# A row of nodes for each edge's θ, and their weights.
Beliefs = tuple[np.ndarray, np.ndarray]

# Pairs are integrated this many at a time, which bounds the memory.
_BATCH = 16


@dataclass(frozen=True)
class PenalisedScore:
    """The score of one graph at given loadings and factor correlations, and of its neighbours."""

    model: PairModel
    vector: np.ndarray
    converged: bool = True

    @property
    def edge_log_odds(self) -> float:
        """The prior on graphs: independent edges, about two for each item."""
        return float(np.log(2 / len(self.model.graph.degree)))

    @cached_property
    def _normal(self) -> NormalPairs:
        implied = self.model.pattern.correlations(self.vector)
        return NormalPairs(self.model.tables, self.model.statistics.thresholds, implied)

    @cached_property
    def _plain(self) -> np.ndarray:
        """Each table's log likelihood without an edge."""
        return self._normal.loglik()

    @cached_property
    def curves(self) -> EdgeCurves:
        """The graph's edges."""
        return EdgeCurves.of_edges(self.model, self.vector)

    @cached_property
    def _integrals(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.curves.integrate()

    def value(self, beliefs: Beliefs | None = None) -> float:
        """Return PCL or, with beliefs about θ, Q plus the same prior on the graph."""
        pairs = self.model.edge_pairs
        own = self._integrals[0] if beliefs is None else self.curves.loglik(beliefs[0]) * beliefs[1]
        others = self._plain.sum() - self._plain[pairs].sum()
        return others + own.sum() + len(pairs) * self.edge_log_odds

    def expand(self, beliefs: Beliefs | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient of minus `value`, and the expected information."""
        model, pairs = self.model, self.model.edge_pairs
        score, information = (
            np.pad(x, (0, len(model.graph.degree))) for x in self._normal.expand()
        )
        score[pairs] = information[pairs] = 0

        theta, weights = beliefs or self._integrals[1:]
        mass, counts = self.curves.mass(theta), self.curves.counts
        relative = self.curves.slopes(theta) * (mass > SMALLEST_CELL) / mass
        places = model.edge_products(self.curves.links)
        np.add.at(
            score, places, np.einsum("aetc,etc->ea", relative[:3], counts * weights[..., None])
        )
        expected = mass * counts.sum(axis=2, keepdims=True) * weights[:, :, None]
        own = np.einsum("aetc,betc->eab", relative * expected, relative)
        if beliefs is None:
            # θ follows the loadings, and takes up most of what its table says about them.
            own -= own[:, :, 3:] * own[:, 3:, :] / (own[:, 3:, 3:] + PRIOR_SCALE**-2)
        rows, columns = np.broadcast_arrays(places[:, :, None], places[:, None, :])
        entries = own[:, :3, :3].ravel(), (rows.ravel(), columns.ravel())
        bend = sparse.diags_array(information) + sparse.csr_array(entries, (len(score),) * 2)
        jacobian = model.pattern.jacobian(self.vector)
        return -score @ jacobian, (jacobian.T @ bend @ jacobian).toarray()

    def _evidence(self, pairs: np.ndarray, links: np.ndarray) -> np.ndarray:
        return EdgeCurves(self.model, self.vector, pairs, links).integrate()[0]

    def _rescored(self, change: int) -> tuple[np.ndarray, np.ndarray]:
        """Return what each edge gains if one end changes its degree, and each item's total."""
        edge, end = np.nonzero(self.curves.links[:, 2:4] + change > 0)
        links = self.curves.links[edge]
        links[np.arange(len(edge)), 2 + end] += change
        gains = np.zeros((len(self.curves.pairs), 2))
        gains[edge, end] = self._evidence(self.curves.pairs[edge], links) - self._integrals[0][edge]
        ends = self.curves.links[:, :2].ravel()
        return gains, np.bincount(ends, gains.ravel(), len(self.model.graph.degree))

    def removal_gains(self) -> np.ndarray:
        """Return the change in PCL from removing each edge."""
        gains, by_item = self._rescored(-1)
        others = (by_item[self.curves.links[:, :2]] - gains).sum(axis=1)
        return self._plain[self.curves.pairs] - self._integrals[0] + others - self.edge_log_odds

    @cached_property
    def _side_gains(self) -> np.ndarray:
        """The change in PCL from adding an edge, but for its table's new marginal likelihood."""
        by_item, (first, second) = self._rescored(1)[1], self.model.tables.pairs
        return by_item[first] + by_item[second] - self._plain + self.edge_log_odds

    def addition_gains(self, allowed: np.ndarray) -> np.ndarray:
        """Return the change in PCL from adding an edge at each allowed pair.

        No edge fits a table better than the table's own shares do. A pair that cannot gain even
        so is not worked out and gets −inf.
        """
        graph, tables = self.model.graph, self.model.tables
        joint, (first, second) = tables.joint, tables.pairs
        total = joint.sum(axis=(1, 2))
        bound = self._side_gains + xlogy(joint, joint).sum(axis=(1, 2)) - xlogy(total, total)
        bound[self.model.edge_pairs] = -np.inf
        gains, hopeful = np.full(len(bound), -np.inf), np.flatnonzero(allowed & (bound > 0))
        for at in range(0, len(hopeful), _BATCH):
            pairs = hopeful[at : at + _BATCH]
            links = make_links(first[pairs], second[pairs], graph.degree + 1, graph.is_reversed)
            gains[pairs] = self._side_gains[pairs] + self._evidence(pairs, links)
        return gains


def maximise(model: PairModel, start: np.ndarray, beliefs: Beliefs | None = None) -> PenalisedScore:
    """Maximise PCL, or Q, over the loadings and factor correlations."""

    def loss(vector: np.ndarray) -> tuple[float, Callable[[], tuple[np.ndarray, np.ndarray]]]:
        score = PenalisedScore(model, vector)
        return -score.value(beliefs), lambda: score.expand(beliefs)

    return PenalisedScore(model, *minimise(loss, model.penalty, start, tolerance=0.01))
