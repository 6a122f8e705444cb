"""The exact law of a few items' answers, on a grid of their factors."""

from collections.abc import Sequence

import numpy as np

from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.laws.elimination import plan_circuit
from pm_shuffle.cca.laws.exact import exact_logp

_RADIUS = 4.2
_CHUNK_ROWS = 100_000


def factor_grid(corr: np.ndarray, step: float) -> tuple[np.ndarray, np.ndarray]:
    """Return nodes and weights for normal factors. Their order and signs leave it unchanged."""
    axis = step * np.arange(-int(_RADIUS / step), int(_RADIUS / step) + 1)
    nodes = np.stack(np.meshgrid(*[axis] * len(corr)), axis=-1).reshape(-1, len(corr))
    nodes = nodes[np.linalg.norm(nodes, axis=1) <= _RADIUS]
    weights = np.exp(-(nodes**2).sum(axis=1) / 2)
    values, vectors = np.linalg.eigh(corr)
    return nodes @ (vectors * np.sqrt(values.clip(0))) @ vectors.T, weights / weights.sum()


class ItemGroup:
    """Some items of a graph with Frank edges, with all others summed out.

    Attributes
    ----------
    edges : ndarray of int
        The positions in the graph of the edges among the items.
    """

    def __init__(self, graph: ItemGraph, items: Sequence[int] | np.ndarray) -> None:
        self.items = np.asarray(items)
        self.edges = np.flatnonzero(np.isin(graph.edge_items, items).all(axis=1))
        inner, names = graph.edge_items[self.edges], self.items.tolist()
        # An edge that leaves the group still counts in its item's degree. It gets an end
        # outside, which never has an answer.
        n_leaving = graph.degree - np.bincount(inner.ravel(), minlength=len(graph.degree))
        ends = np.repeat(self.items, n_leaving[self.items]).tolist() if len(inner) else []
        leaving = [(item, -1 - index) for index, item in enumerate(ends)]
        factors = {name: [name] for name in names + [outside for _, outside in leaving]}
        turned = self.items[graph.is_reversed[self.items]]
        self._circuit = plan_circuit(ItemGraph(factors, inner.tolist() + leaving, turned))
        self._n_leaving = len(leaving)

    def probabilities(
        self, codes: np.ndarray, predictor: np.ndarray, cutpoints: np.ndarray, theta: np.ndarray
    ) -> np.ndarray:
        """Return the probability of each row of the group's codes, at each row of slope × factor.

        ``cutpoints`` has a row for each item of the graph, and ``theta`` an entry for each of
        the group's edges.
        """
        extra = (0, self._n_leaving)
        codes = np.pad(codes, [(0, 0), extra], constant_values=-1).astype(np.int8)
        predictor = np.pad(predictor, [(0, 0), extra])
        slope, cutpoints = np.ones(codes.shape[1]), np.pad(cutpoints[self.items], [extra, (0, 0)])
        parameters = slope, cutpoints, np.pad(theta, extra), np.empty(0), self._circuit
        logp = [
            exact_logp(
                chunk.repeat(len(predictor), axis=0),
                np.tile(predictor, (len(chunk), 1)),
                *parameters,
            )[0]
            for chunk in np.array_split(codes, 1 + len(codes) * len(predictor) // _CHUNK_ROWS)
        ]
        return np.exp(np.concatenate(logp)).reshape(len(codes), len(predictor))
