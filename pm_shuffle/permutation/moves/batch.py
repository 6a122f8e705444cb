"""Score many proposed swaps in one go.

One at a time, a proposal waits for memory and for branches that no processor can predict, which
takes several times as long as its likelihood. In a batch those waits overlap.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pm_shuffle.backend.compat import cgutils
from pm_shuffle.permutation.core.kernels import inline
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


@intrinsic
def _prefetch(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        builder.call(function, [pointer, word(0), word(3), word(1)])  # data, to read and keep
        return context.get_dummy_value()

    return types.void(types.int64), generate


@inline
def prefetch(array: np.ndarray, index: int) -> None:
    _prefetch(np.int64(array.ctypes.data) + index * array.strides[0])


@inline
def add_swap(
    batch: Batch,
    likelihood: Likelihood,
    t: int,
    row: int,
    column: int,
    other: int,
    other_column: int,
) -> None:
    """`row` and `other` would trade the columns that they hold."""
    batch.rows[2 * t], batch.columns[2 * t] = row, other_column
    batch.rows[2 * t + 1], batch.columns[2 * t + 1] = other, column
    for k in range(2 * t, 2 * t + 2):
        prefetch(likelihood.rows, batch.rows[k])
        prefetch(likelihood.columns, batch.columns[k])


@inline
def score_swaps(batch: Batch, likelihood: Likelihood, count: int) -> None:
    score_pairs(likelihood, batch.rows, batch.columns, batch.density, 2 * count)
