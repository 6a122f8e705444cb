"""Checks on the parameters that both questionnaire distributions take."""

from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Constant
from pytensor.graph.utils import MissingInputError
from pytensor.tensor.variable import TensorVariable

from pm_shuffle.cca.encoding import MAX_CATEGORIES
from pm_shuffle.cca.graph import ItemGraph

# Shapes follow from rewrites alone, and need no compiler.
_SHAPE_MODE = Mode(linker="py", optimizer="fast_run").excluding("fusion", "inplace", "cxx_only")


def as_parameter(value: Any, name: str, *axes: list[Any] | None) -> TensorVariable:
    """Return a tensor with one axis for each list of labels, or for each None.

    A single number serves for a whole vector. Pandas objects are matched by their labels.
    """
    if isinstance(value, pd.Series | pd.DataFrame):
        for axis, labels in enumerate(axes[: value.ndim]):
            if labels is not None and set(labels) <= set(value.axes[axis]):
                value = value.reindex(labels, axis=axis)
        value = value.to_numpy(dtype=float)
    tensor = pt.as_tensor_variable(value)
    if isinstance(tensor, Constant):
        if np.isnan(tensor.data).any():
            raise ValueError(f"{name} holds NaN.")
        tensor = pt.constant(tensor.data.astype(float))
    shape = tuple(None if labels is None else len(labels) for labels in axes)
    if tensor.ndim == 0 and len(shape) == 1:
        tensor = pt.full(shape, tensor)
    found = known_shape(tensor)
    if len(found) != len(shape) or any(
        None not in (length, wanted) and length != wanted
        for length, wanted in zip(found, shape, strict=True)
    ):
        wanted = str(shape).replace("None", "any")
        raise ValueError(f"{name} must have the shape {wanted} for this graph, not {found}.")
    return pt.cast(tensor, "float64")


def known_shape(tensor: TensorVariable) -> tuple[int | None, ...]:
    """Return a tensor's present shape, also if it comes from a model's dims or data."""
    if None not in tensor.type.shape:
        return tensor.type.shape
    try:
        return tuple(map(int, tensor.shape.eval(mode=_SHAPE_MODE)))
    except MissingInputError:
        return tensor.type.shape


def as_cutpoints(graph: ItemGraph, intercept: Any, cutpoints: Any) -> TensorVariable:
    """Return the cutpoints of all items. A binary item's one cutpoint is minus its intercept."""
    if not isinstance(graph, ItemGraph):
        raise ValueError(f"graph must be an ItemGraph, not a {type(graph).__name__}.")
    if (intercept is None) == (cutpoints is None):
        raise ValueError(
            "Give either intercept, if all items are binary, or cutpoints. Among ordinal "
            "items, a binary item has one cutpoint, minus its intercept, and then inf."
        )
    if cutpoints is None:
        return -as_parameter(intercept, "intercept", graph.items)[:, None]
    cutpoints = as_parameter(cutpoints, "cutpoints", graph.items, None)
    if not 1 < (scale_size(cutpoints) or 2) <= MAX_CATEGORIES:
        raise ValueError(f"cutpoints must have from 1 to {MAX_CATEGORIES - 1} columns.")
    if isinstance(cutpoints, Constant):
        for item, row in zip(graph.items, cutpoints.data, strict=True):
            if (row[1:] < row[:-1]).any():
                raise ValueError(f"The cutpoints of item {item!r} must increase, but are {row}.")
    return cutpoints


def as_dependence(graph: ItemGraph, dependence: Any) -> TensorVariable:
    """Return one parameter for each edge. A graph without edges needs none."""
    if dependence is None and graph.edges:
        raise ValueError(f"dependence is needed for the graph's {len(graph.edges)} edges.")
    labels = graph.coords["edge"]
    if isinstance(dependence, pd.Series) and isinstance(dependence.index, pd.MultiIndex):
        labels = graph.edges
    return as_parameter(np.zeros(0) if dependence is None else dependence, "dependence", labels)


def scale_size(cutpoints: TensorVariable) -> int | None:
    """Return the number of levels of the longest scale, if it is known."""
    n_cutpoints = known_shape(cutpoints)[-1]
    return None if n_cutpoints is None else n_cutpoints + 1


def are_ordered(cutpoints: TensorVariable) -> TensorVariable:
    """Return whether each item's cutpoints increase."""
    return pt.all(cutpoints[:, 1:] >= cutpoints[:, :-1])


def without_row_axes(parameter: TensorVariable, ndim: int) -> TensorVariable:
    """Drop the leading axes that a random variable adds to a parameter shared by all rows."""
    return pt.squeeze(parameter, axis=tuple(range(parameter.ndim - ndim)))
