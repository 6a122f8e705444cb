"""Algorithm 2's distributions q_mn: what all the items of two factors say about their edges.

Given the two factors, the items fall into groups that no edge joins. Each group's law is
tabulated once for each of its own answer patterns, so a row costs a few products a node.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pm_shuffle.backend.jit import jit
from pm_shuffle.cca.data.answers import Answers, distinct_rows
from pm_shuffle.cca.families.penalties import Expansion
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.pairs.fit import minimise
from pm_shuffle.cca.pairs.model import PairModel
from pm_shuffle.cca.search.edge_integrals import LARGEST_THETA, PRIOR_SCALE, EdgeCurves
from pm_shuffle.cca.search.item_groups import ItemGroup, factor_grid
from pm_shuffle.cca.silva.penalised_score import Beliefs

# Gauss–Hermite's three-point rule.
_NODES, _WEIGHTS = np.sqrt(3) * np.array([-1, 0, 1]), np.array([1, 4, 1]) / 6
_NUDGE = 1e-5


@dataclass(frozen=True)
class _Posterior:
    """A normal law of the θ at some pairs, and the degrees and parameters that it assumes."""

    structure: list[list[int]]
    parameters: np.ndarray
    mean: np.ndarray
    sd: np.ndarray


class BlockPosteriors:
    """The q_mn of every two factors, each kept until a step changes what it rests on."""

    def __init__(self, model: PairModel) -> None:
        tables, factor = model.tables, model.graph.item_factor
        assert isinstance(tables.rows, Answers)
        self._answers, self._weight_scale = tables.rows, tables.weight_scale
        blocks: list[tuple[int, ...]] = list(combinations(range(factor.max() + 1), 2)) or [(0,)]
        self._items = {block: np.flatnonzero(np.isin(factor, block)) for block in blocks}
        self._patterns: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]] = {}
        self._known: dict[tuple[int, ...], _Posterior] = {}
        # About half a loading's standard error: a smaller move is no change.
        self._tolerance = 0.5 / np.sqrt(tables.n_rows)
        self.n_computed = 0

    def beliefs(self, model: PairModel, vector: np.ndarray) -> Beliefs:
        """Return each θ's law in Q: its q_mn or, inside a factor, the mean of that factor's."""
        curves, (loading, corr, _) = EdgeCurves.of_edges(model, vector), model.split(vector)
        start = curves.posterior_mean()
        laws: list[list[np.ndarray]] = [[] for _ in start]
        for block, items in self._items.items():
            edges = np.flatnonzero(np.isin(model.graph.edge_items, items).all(axis=1))
            if not len(edges):
                continue
            structure = curves.links[edges].tolist()
            parameters = np.append(loading[items], corr[block[0], block[-1]])
            known = self._known.get(block)
            if (
                known is None
                or known.structure != structure
                or np.abs(known.parameters - parameters).max() > self._tolerance
            ):
                mean, sd = self.laplace(model, vector, block, start[edges])
                known = self._known[block] = _Posterior(structure, parameters, mean, sd)
            for edge, mean, sd in zip(edges, known.mean, known.sd, strict=True):
                laws[edge].append(mean + sd * _NODES)
        theta, weights = np.zeros((2, len(laws), len(_NODES) * len(corr)))
        for row, law in enumerate(laws):
            used = slice(len(law) * len(_NODES))
            theta[row, used], weights[row, used] = np.ravel(law), np.tile(_WEIGHTS, len(law))
        return theta, weights / weights.sum(axis=1, keepdims=True)

    def _count(self, block: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        if block not in self._patterns:
            answers = self._answers
            patterns, which = distinct_rows(answers.codes.take(self._items[block], axis=1))
            self._patterns[block] = (
                patterns,
                np.bincount(which, answers.weight) * self._weight_scale,
            )
        return self._patterns[block]

    def laplace(
        self, model: PairModel, vector: np.ndarray, block: tuple[int, ...], start: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mode and standard deviations of the θ among the items of some factors."""
        self.n_computed += 1
        graph, items, (patterns, counts) = model.graph, self._items[block], self._count(block)
        corr, slope, cutpoints, _ = model.parameters(vector)
        nodes, weights = factor_grid(corr[np.ix_(block, block)], step=0.55)
        predictor = nodes[:, np.searchsorted(block, graph.item_factor[items])] * slope[items]
        edges = np.flatnonzero(np.isin(graph.edge_items, items).all(axis=1))
        members = _connected(graph, items)
        groups = [ItemGroup(graph, items[columns]) for columns in members]
        own = [np.searchsorted(edges, group.edges) for group in groups]
        codes, which = zip(*(distinct_rows(patterns[:, at]) for at in members), strict=True)

        def table(index: int, theta: np.ndarray) -> np.ndarray:
            at = predictor[:, members[index]]
            return groups[index].probabilities(codes[index], at, cutpoints, theta[own[index]])

        fixed = {index: table(index, start) for index, mine in enumerate(own) if not len(mine)}
        offsets = np.cumsum([0, *map(len, codes)])
        places = np.column_stack(which) + offsets[:-1]

        def loss(theta: np.ndarray) -> tuple[float, Callable[[], tuple[np.ndarray, np.ndarray]]]:
            tables = [fixed[k] if k in fixed else table(k, theta) for k in range(len(groups))]
            stacked = np.vstack(tables)
            mass = _integrate(stacked, places, weights)

            def expand() -> tuple[np.ndarray, np.ndarray]:
                by_row = np.empty((len(theta), len(mass)))
                for index, mine in enumerate(own):
                    rows = slice(*offsets[index : index + 2])
                    for edge in mine:
                        stacked[rows] = table(index, theta + _NUDGE * np.eye(len(theta))[edge])
                        by_row[edge] = (_integrate(stacked, places, weights) / mass - 1) / _NUDGE
                    stacked[rows] = tables[index]
                curvature[:] = (by_row * counts) @ by_row.T
                return -by_row @ counts, curvature

            return -counts @ np.log(mass), expand

        curvature = np.empty((len(edges),) * 2)
        mode = minimise(loss, _prior, start, tolerance=0.01).vector
        covariance = np.linalg.inv(curvature + np.eye(len(edges)) / PRIOR_SCALE**2)
        return mode, np.sqrt(covariance.diagonal())


def _prior(theta: np.ndarray) -> Expansion | None:
    if np.abs(theta).max() > LARGEST_THETA + 1:
        return None
    precision = np.eye(len(theta)) / PRIOR_SCALE**2
    return theta @ precision @ theta / 2, precision @ theta, precision


def _connected(graph: ItemGraph, items: np.ndarray) -> list[np.ndarray]:
    """Split some items into groups that no edge among them joins, as places in ``items``."""
    entries = np.ones(len(graph.edge_items)), tuple(graph.edge_items.T)
    joined = sparse.csr_array(entries, shape=(len(graph.degree),) * 2)[items][:, items]
    n_groups, label = connected_components(joined, directed=False)
    return [np.flatnonzero(label == index) for index in range(n_groups)]


@jit(fastmath={"contract", "reassoc"})
def _integrate(tables: np.ndarray, places: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return, for each row of ``places``, the weighted sum over nodes of its tables' product."""
    mass, product = np.empty(len(places)), np.empty(len(weights))
    for row in range(len(places)):
        for node in range(len(weights)):
            product[node] = weights[node]
        for place in places[row]:
            for node in range(len(weights)):
                product[node] *= tables[place, node]
        total = 1e-300
        for node in range(len(weights)):
            total += product[node]
        mass[row] = total
    return mass
