"""The likelihood's score of a pair: a compiled function of one row's and one column's features."""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pm_shuffle.permutation.arrays.kernels import compiled, inline

SIGNATURE = types.float64(*[types.CPointer(types.float64)] * 3)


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
def _call(typing: Any, address: Any, row: Any, column: Any, parameters: Any) -> Any:
    """Call by address, so that one cached kernel serves every model."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = ir.DoubleType().as_pointer()
        function = ir.FunctionType(ir.DoubleType(), [pointer] * 3).as_pointer()
        return builder.call(
            builder.inttoptr(arguments[0], function),
            [builder.inttoptr(argument, pointer) for argument in arguments[1:]],
        )

    return types.float64(types.int64, types.int64, types.int64, types.int64), generate


@inline
def log_density(likelihood: Likelihood, row: int, column: int) -> float:
    if likelihood.address == 0:
        return 0.0
    score = _call(
        likelihood.address,
        np.int64(likelihood.rows.ctypes.data) + row * likelihood.rows.strides[0],
        np.int64(likelihood.columns.ctypes.data) + column * likelihood.columns.strides[0],
        np.int64(likelihood.parameters.ctypes.data),
    )
    if score < likelihood.knee:
        shortfall = (likelihood.knee - score) / likelihood.stiffness
        return likelihood.knee - likelihood.stiffness * math.log(1 + shortfall)
    return score


@compiled
def log_densities(likelihood: Likelihood, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    found = np.empty(len(rows))
    for t in range(len(rows)):
        found[t] = log_density(likelihood, rows[t], columns[t])
    return found
