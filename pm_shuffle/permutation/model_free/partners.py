"""The pairs that a wrong link could make: each row with the columns of its block."""

from typing import NamedTuple

import numpy as np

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
        features = analysis.scorer(analysis.point(np.zeros(analysis.size)))[0].columns
        order = np.lexsort((similarity_key(features, rng), block)).astype(np.int32)
        turn = np.argsort(np.lexsort((rng.random(structure.n), block))) - first
        used = np.minimum(sizes, count)
        self.columns = np.empty((1 + count, structure.n), np.int32)  # each row's own comes first
        self.columns[:], self.shares = structure.identity, np.empty((count, structure.n))
        edges = np.linspace(-1, 1, count + 1)
        edges, own = np.sign(edges) * abs(edges) ** _CROWDING / 2, np.argsort(order) - first + 0.5
        for k in range(count):
            place, share = (k % used * sizes + turn) // used, (k < used) * sizes / used
            if near:
                width = edges[k + 1] - edges[k]
                offset = np.floor(own + edges[k] * sizes + width * (turn + 0.5)).astype(int)
                place = np.where(sizes > count, offset % sizes, place)
                share = np.where(sizes > count, width * sizes, share)
            self.columns[1 + k] = np.where(k < used, order[first + place], structure.identity)
            self.shares[k] = share
        self.units = unit_numbers(np.where(self.is_small, -1 - block, structure.identity))

    def pairs(self, own: np.ndarray, others: np.ndarray) -> Pairs:
        return Pairs(self.columns[: 1 + len(others)], np.concatenate([own[None], others]))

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
