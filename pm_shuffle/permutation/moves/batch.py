"""Score many proposed swaps in one go.

One at a time, a proposal waits for memory and for branches that no processor can predict, which
takes several times as long as its likelihood. In a batch those waits overlap.
"""

from typing import NamedTuple

import numpy as np

from pm_shuffle.backend.jit import inline
from pm_shuffle.permutation.core.likelihood import Likelihood, score_pairs

BATCH = 128


class Batch(NamedTuple):
    """Each array has two entries for a swap: one for each pair that it would make."""

    rows: np.ndarray
    columns: np.ndarray
    density: np.ndarray
    uniforms: np.ndarray
    notes: np.ndarray  # for the move's own use


def new_batch() -> Batch:
    kinds = np.uint32, np.uint32, np.float64, np.float64, np.uint32
    return Batch(*(np.zeros(2 * BATCH, kind) for kind in kinds))


@inline
def add_swap(batch: Batch, t: int, row: int, column: int, other: int, other_column: int) -> None:
    """`row` and `other` would trade the columns that they hold."""
    batch.rows[2 * t], batch.columns[2 * t] = row, other_column
    batch.rows[2 * t + 1], batch.columns[2 * t + 1] = other, column


@inline
def score_swaps(batch: Batch, likelihood: Likelihood, count: int) -> None:
    score_pairs(likelihood, batch.rows, batch.columns, batch.density, 2 * count)
