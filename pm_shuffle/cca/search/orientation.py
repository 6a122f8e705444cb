"""Which items the Frank edges see in the opposite order.

At an item with several edges, Frank edges can be strongly positive but not strongly negative.
So the items of a connected group are first turned to agree. That leaves two choices, which the
pairs can hardly tell apart. Triples can: an item is the largest of its edges' draws, so a low
answer speaks of all its neighbours and a high answer of only one.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from pm_shuffle.cca.families.family import FRANK
from pm_shuffle.cca.laws.pair_grids import SMALLEST_CELL
from pm_shuffle.cca.search.edge_integrals import EdgeCurves
from pm_shuffle.cca.search.item_groups import ItemGroup, factor_grid
from pm_shuffle.cca.search.problem import Problem, directions


def edge_orientation(
    problem: Problem, pairs: Sequence[int], vector: np.ndarray, effect: np.ndarray
) -> np.ndarray:
    """Return a sign for each item, given each edge's residual correlation in the user's coding."""
    graph = problem.model(pairs).graph
    loading = vector[: len(graph.degree)]
    signs, group = np.ones(len(loading), dtype=int), np.arange(len(loading))
    for edge in np.argsort(-np.abs(effect)):
        first, second = graph.edge_items[edge]
        if group[first] != group[second]:
            joining = group == group[second]
            signs[joining] *= 1 if signs[first] * signs[second] * effect[edge] >= 0 else -1
            group[joining] = group[first]
    # A lone edge is the same either way. Turn its stronger item with its factor.
    for label in np.unique(group):
        anchor = np.argmax(np.abs(loading) * (group == label))
        signs[group == label] *= signs[anchor] * (1 if loading[anchor] >= 0 else -1)
    evidence = np.bincount(group, _triple_evidence(problem, pairs, vector, effect, signs))
    return np.where(graph.degree == 0, 1, np.where(evidence[group] < 0, -signs, signs))


def search_orientation(problem: Problem) -> np.ndarray:
    """Return signs for a search that has no edges yet, whichever way the items are keyed."""
    model, vector = problem.plain.model, problem.plain.vector
    signs, (first, second) = (
        directions(model.graph, *model.pattern.matrices(vector))[0],
        problem.tables.pairs,
    )
    misfit = model.statistics.correlation - model.pattern.correlations(vector)
    misfit *= signs[first] * signs[second] / np.sqrt(model.statistics.variance)
    pairs = np.argsort(-misfit)[: min(len(signs) * 3 // 4, (misfit > 0).sum())]
    evidence = _triple_evidence(problem, pairs.tolist(), vector, misfit[pairs], signs).sum()
    # Without a triple, any statistic that changes sign with the keying will do.
    thresholds = model.statistics.thresholds
    skew = signs @ np.where(np.isfinite(thresholds), thresholds, 0).sum(axis=1)
    return signs if (evidence or skew) >= 0 else -signs


def _triple_evidence(
    problem: Problem, pairs: Sequence[int], vector: np.ndarray, size: np.ndarray, signs: np.ndarray
) -> np.ndarray:
    """Return the log odds for ``signs`` from each item's table with its two closest neighbours."""
    models = [problem.model(pairs, FRANK, turn * signs) for turn in (1, -1)]
    graph, evidence = models[0].graph, np.zeros(len(signs))
    ends = graph.edge_items[np.argsort(-np.abs(size))]
    centres = np.flatnonzero(graph.degree > 1)
    if not len(centres):
        return evidence
    triples = np.array([np.unique(ends[(ends == item).any(axis=1)][:2]) for item in centres])
    shape = (problem.tables.counts.shape[1],) * 3
    counts = problem.tables.rows.total(partial(_count_triples, triples, shape), len(signs))
    (total, shared), cutpoints = models[0].totals(vector), models[0].parameters(vector).cutpoints
    slope = total / np.sqrt(1 - total**2)
    for turn, model in zip((1, -1), models, strict=True):
        theta = EdgeCurves.of_edges(model, vector).posterior_mean()
        for centre, items, count in zip(centres, triples, counts, strict=True):
            seen = np.flatnonzero(count)
            nodes, weights = factor_grid(shared[np.ix_(items, items)], step=1.1)
            group = ItemGroup(model.graph, items)
            codes = np.transpose(np.unravel_index(seen, shape)) - 1
            mass = group.probabilities(codes, nodes * slope[items], cutpoints, theta[group.edges])
            evidence[centre] += turn * count[seen] @ np.log(mass @ weights + SMALLEST_CELL)
    return evidence


def _count_triples(
    triples: np.ndarray, shape: tuple[int, ...], codes: np.ndarray, weight: np.ndarray, _: Any
) -> np.ndarray:
    places = (np.ravel_multi_index(tuple(codes[:, items].T + 1), shape) for items in triples)
    return np.array([np.bincount(place, weight, np.prod(shape)) for place in places], dtype=float)
