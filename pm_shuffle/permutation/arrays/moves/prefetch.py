"""Ask for the memory of the next proposals all at once. In a large file, waiting dominates."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pm_shuffle.permutation.arrays.kernels import inline
from pm_shuffle.permutation.arrays.likelihood import Likelihood
from pm_shuffle.permutation.arrays.moves.state import State

LEAST_ROWS, AHEAD = 40_000, 32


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
def _entry(array: np.ndarray, index: int) -> None:
    _prefetch(np.int64(array.ctypes.data) + index * array.strides[0])


@inline
def prefetch_pair(state: State, likelihood: Likelihood, row: int, column: int) -> None:
    _entry(state.pairing, row)
    _entry(state.density, row)
    _entry(likelihood.rows, row)
    _entry(likelihood.columns, column)
