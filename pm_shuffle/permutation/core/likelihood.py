"""The likelihood's score of a pair: a compiled function of one row's and one column's features."""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pm_shuffle.backend.compat import cgutils
from pm_shuffle.backend.elementary import exp
from pm_shuffle.backend.jit import inline, jit

_FLOATS, _INDICES = types.CPointer(types.float64), types.CPointer(types.uint32)
# (rows, columns, parameters, each pair's row, each pair's column, their scores, how many pairs)
SIGNATURE = types.void(_FLOATS, _FLOATS, _FLOATS, _INDICES, _INDICES, _FLOATS, types.int64)
_CHUNK = 256  # rows, whose scores stay in the processor's cache


class Likelihood(NamedTuple):
    """The log density of each row when paired with each column, at one parameter value."""

    address: int  # of a function with SIGNATURE; 0 for a flat likelihood
    rows: np.ndarray
    columns: np.ndarray
    parameters: np.ndarray
    # Scores below the knee fall only logarithmically. Only the search for a start sets it.
    knee: float = -np.inf
    stiffness: float = 1.0


FLAT = Likelihood(0, np.empty((0, 0)), np.empty((0, 0)), np.empty(0))


@intrinsic
def _call(typing: Any, address: Any, pointers: Any, count: Any) -> Any:
    """Call by address, so that one cached kernel serves every model."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = cgutils.unpack_tuple(builder, arguments[1])
        values = [*(builder.inttoptr(each, cgutils.voidptr_t) for each in values), arguments[2]]
        function = ir.FunctionType(ir.VoidType(), [each.type for each in values])
        builder.call(builder.inttoptr(arguments[0], function.as_pointer()), values)
        return context.get_dummy_value()

    return types.void(types.int64, pointers, types.int64), generate


@inline
def score_pairs(
    likelihood: Likelihood, rows: np.ndarray, columns: np.ndarray, found: np.ndarray, count: int
) -> None:
    """Score the first `count` pairs. The indices are contiguous, and of 32 bits."""
    if likelihood.address == 0:
        for t in range(count):
            found[t] = 0.0
        return
    pointers = (
        likelihood.rows.ctypes.data,
        likelihood.columns.ctypes.data,
        likelihood.parameters.ctypes.data,
        rows.ctypes.data,
        columns.ctypes.data,
        found.ctypes.data,
    )
    _call(likelihood.address, pointers, count)
    knee, stiffness = likelihood.knee, likelihood.stiffness
    for t in range(count if knee > -np.inf else 0):
        if found[t] < knee:
            found[t] = knee - stiffness * math.log(1 + (knee - found[t]) / stiffness)


@jit
def log_densities(likelihood: Likelihood, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    found = np.empty(len(rows))
    score_pairs(likelihood, rows.astype(np.int32), columns.astype(np.int32), found, len(rows))
    return found


@jit
def log_means(likelihood: Likelihood, columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The log of each row's weighted mean density over some layers of columns."""
    layers, n = columns.shape
    found, scores = np.empty(n), np.empty((layers, _CHUNK))
    rows, total, mass = np.empty(_CHUNK, np.int32), np.empty(_CHUNK), np.empty(_CHUNK)
    for start in range(0, n, _CHUNK):
        count, top = min(_CHUNK, n - start), found[start:]
        for t in range(count):
            rows[t], top[t], total[t], mass[t] = start + t, -1e300, 0.0, 0.0
        for k in range(layers):
            score, weight = scores[k], weights[k, start:]
            score_pairs(likelihood, rows, columns[k, start:], score, count)
            for t in range(count):
                top[t] = score[t] if (weight[t] > 0) & (score[t] > top[t]) else top[t]
        for k in range(layers):
            score, weight = scores[k], weights[k, start:]
            for t in range(count):
                total[t] += weight[t] * exp(min(score[t] - top[t], 0.0))
                mass[t] += weight[t]
        for t in range(count):
            top[t] += math.log(total[t] / mass[t])
    return found
