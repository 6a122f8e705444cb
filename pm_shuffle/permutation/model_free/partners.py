"""The pairs that a wrong link could make: each row with the columns of its block."""

import math
from typing import NamedTuple

import numpy as np

from pm_shuffle.backend.jit import jit
from pm_shuffle.permutation.model_free.analysis import Analysis, Pairs, unit_numbers
from pm_shuffle.permutation.moves.neighbours import similarity_key
from pm_shuffle.permutation.structures import Hamming, Structure

_CROWDING = 2.5
SMALL_BLOCK = 8  # rows: such a block is enumerated, and counts as one unit


class Chances(NamedTuple):
    """A link is redrawn inside its block with chance `redrawn`, in proportion to `draw`."""

    redrawn: np.ndarray
    draw: np.ndarray


def block_sums(structure: Structure, values: np.ndarray) -> np.ndarray:
    """For each row, the sum over its block."""
    block = structure.scores.block
    return np.bincount(block, values)[block]


def chances(structure: Structure, rates: np.ndarray) -> Chances:
    """From each row's chance of a wrong link. A redrawn link may come out right."""
    # In a permutation only the displaced rows' columns are free to take.
    draw = rates + 1e-300 if isinstance(structure, Hamming) else np.ones(structure.n)
    draw = draw / block_sums(structure, draw)
    return Chances(np.minimum(rates / np.maximum(1 - draw, 1e-9), 1 - 1e-9), draw)


class Partners:
    """Up to `count` columns for each row, whose `shares` add up to its block's size.

    They are evenly spread over the block's predictions, and every column is used equally often.
    """

    def __init__(
        self,
        analysis: Analysis,
        count: int,
        rng: np.random.Generator,
        near: bool = False,
        pooled: bool = False,
    ) -> None:
        """If `near`, they crowd round the row's own column instead, where a sharp likelihood needs
        them. If `pooled`, the whole file is one block.
        """
        self.structure = structure = analysis.structure
        block = structure.scores.block * (not pooled)
        counts = np.bincount(block)
        sizes, first = counts[block], (counts.cumsum() - counts)[block]
        self.is_small = (sizes <= SMALL_BLOCK) & (sizes > 1)
        count = min(max(count, sizes[self.is_small].max(initial=1)), sizes.max())
        features = analysis.likelihood(np.zeros(analysis.size)).columns
        order, own = _sorted_in_blocks(similarity_key(features, rng), block)
        turn = _sorted_in_blocks(rng.random(structure.n), block)[1] - first
        edges = np.linspace(-1, 1, count + 1)
        edges = np.sign(edges) * abs(edges) ** _CROWDING / 2
        self.columns, self.shares = _spread(order, own - first, turn, first, sizes, edges, near)
        self.units = unit_numbers(np.where(self.is_small, -1 - block, structure.identity))

    def pairs(self, own: np.ndarray, others: np.ndarray) -> Pairs:
        return Pairs(self.columns[: 1 + len(others)], np.concatenate([own[None], others]))

    def gradients(
        self, analysis: Analysis, u: np.ndarray, pairs: Pairs, axes: np.ndarray
    ) -> np.ndarray:
        """Each unit's weighted derivative, in a row for each column of `axes`."""
        slopes = analysis.row_gradients(u, pairs, axes)
        return np.array([self.by_unit(np.multiply(x, pairs.weights, out=x)) for x in slopes])

    def by_unit(self, terms: np.ndarray) -> np.ndarray:
        """Sum the pairs' terms. A pair from two units varies with both, so it counts in each."""
        count = self.units.max() + 1
        sums = np.bincount(self.units, terms.sum(axis=0), count)
        for columns, each in zip(self.columns[1:], terms[1:], strict=False):
            apart = ~self.is_small & (columns != self.structure.identity)
            sums += np.bincount(self.units[columns], each * apart, count)
            # Less its mean, so that units with more rows do not stand out.
            sums -= np.bincount(self.units, apart, count) * (each @ apart) / max(apart.sum(), 1)
        return sums


def _sorted_in_blocks(key: np.ndarray, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows by block and then by key, and each row's place among them."""
    order = np.argsort(key, kind="stable")
    order, places = order[np.argsort(block[order], kind="stable")], np.empty_like(order)
    places[order] = np.arange(len(order))
    return order.astype(np.int32), places


@jit
def _spread(
    order: np.ndarray,
    own: np.ndarray,
    turn: np.ndarray,
    first: np.ndarray,
    sizes: np.ndarray,
    edges: np.ndarray,
    near: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Layers of columns, after each row's own, and their shares."""
    count, n = len(edges) - 1, len(order)
    columns, shares = np.empty((1 + count, n), np.int32), np.empty((count, n), np.float32)
    for row in range(n):
        columns[0, row] = row
    for k in range(count):
        width = edges[k + 1] - edges[k]
        for row in range(n):
            size, used = sizes[row], min(sizes[row], count)
            if near and size > count:
                place = math.floor(own[row] + 0.5 + edges[k] * size + width * (turn[row] + 0.5))
                place, share = place + size * ((place < 0) - (place >= size)), width * size
            else:
                place, share = (k % used * size + turn[row]) // used, size / used
            columns[1 + k, row] = order[first[row] + place] if k < used else row
            shares[k, row] = share if k < used else 0.0
    return columns, shares
