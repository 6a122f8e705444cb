"""Checks on the parameters that both questionnaire distributions take."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.dist_math import check_parameters
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import walk
from pytensor.graph.utils import MissingInputError
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.variable import TensorVariable

from pm_shuffle.backend.compat import LKJCorrRV
from pm_shuffle.backend.frames import to_pandas
from pm_shuffle.cca.data.answers import by_label
from pm_shuffle.cca.data.encoding import MAX_CATEGORIES
from pm_shuffle.cca.families.correlation import is_correlation
from pm_shuffle.cca.item_graph import ItemGraph

# A shape or a single draw is not worth a compiler.
_PYTHON_MODE = Mode(linker="py", optimizer="fast_run").excluding("fusion", "inplace", "cxx_only")


def as_graph(graph: Any, family: str | None = None) -> ItemGraph:
    """Return the graph, with another family if one is named. Refuse anything else."""
    if not isinstance(graph, ItemGraph):
        raise ValueError(f"graph must be an ItemGraph, not a {type(graph).__name__}.")
    return graph.with_family(family)


def as_parameter(value: Any, name: str, *axes: list[Any] | None) -> TensorVariable:
    """Return a tensor with one axis for each list of labels, or for each None.

    A single number serves for a whole vector. Whatever has labels is matched by them.
    """
    value = labelled(value)
    if isinstance(value, pd.Series | pd.DataFrame):
        for axis, labels in enumerate(axes[-value.ndim :]):
            value = value if labels is None else by_label(value, labels, name, axis)
        value = value.to_numpy(dtype=float)
    tensor = pt.as_tensor_variable(value)
    _check_coords(tensor, name, axes)
    if isinstance(tensor, Constant):
        if np.isnan(tensor.data).any():
            raise ValueError(f"{name} holds NaN.")
        tensor = pt.constant(tensor.data.astype(float))
    shape = tuple(None if labels is None else len(labels) for labels in axes)
    if tensor.ndim == 0 and len(shape) == 1:
        size = len(axes[0] or ())
        is_constant = isinstance(tensor, Constant)
        tensor = pt.constant(np.full(size, tensor.data)) if is_constant else pt.full(shape, tensor)
    found = known_shape(tensor)
    if len(found) != len(shape) or any(
        None not in (length, wanted) and length != wanted
        for length, wanted in zip(found, shape, strict=True)
    ):
        wanted = str(shape).replace("None", "any")
        raise ValueError(f"{name} must have the shape {wanted} for this graph, not {found}.")
    return pt.cast(tensor, "float64")


def labelled(value: Any) -> Any:
    """Return anything that has labels as a pandas object, and anything else as it is."""
    if isinstance(value, xr.DataArray) and value.ndim in (1, 2) and value.indexes:
        return value.to_pandas()
    return pd.Series(value) if isinstance(value, Mapping) else to_pandas(value)


def _check_coords(tensor: TensorVariable, name: str, axes: tuple[list[Any] | None, ...]) -> None:
    """Refuse a model's variable whose dims have the graph's labels in another order."""
    model = pm.Model.get_context(error_if_none=False)
    if model is None:
        return

    def same_order(variable: Any) -> list[Any]:
        node = variable.owner
        return node.inputs if node and isinstance(node.op, Elemwise | DimShuffle) else []

    for source in walk([tensor], same_order):
        for dim in model.named_vars_to_dims.get(source.name) or ():
            coords = list(model.coords.get(dim) or ())
            if coords not in axes and any(labels and {*labels} == {*coords} for labels in axes):
                raise ValueError(
                    f"{name} comes from {source.name!r}, whose dimension {dim!r} is in another "
                    "order than the graph's. Build the model with coords=graph.coords."
                )


def known_shape(tensor: TensorVariable) -> tuple[int | None, ...]:
    """Return a tensor's present shape, also if it comes from a model's dims or data."""
    if None not in tensor.type.shape:
        return tensor.type.shape
    try:
        return tuple(map(int, tensor.shape.eval(mode=_PYTHON_MODE)))
    except MissingInputError:
        return tensor.type.shape


def as_cutpoints(graph: ItemGraph, intercept: Any, cutpoints: Any) -> TensorVariable:
    """Return the cutpoints of all items. A binary item's one cutpoint is minus its intercept."""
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


def as_corr(graph: ItemGraph, corr: Any) -> TensorVariable:
    """Return the factors' correlation matrix. Uncorrelated factors need none."""
    factors = list(graph.factors)
    if corr is None and graph.is_correlated.sum() > 1:
        raise ValueError(f"corr is needed for the graph's {len(factors)} factors.")
    # PyMC 6 gives a Cholesky factor here, which passes for a correlation matrix at the start.
    if isinstance(corr, TensorVariable) and corr.owner and isinstance(corr.owner.op, LKJCorrRV):
        raise ValueError(
            "corr must be a correlation matrix, which pm.LKJCorr does not return. "
            "Use pm_shuffle.correlation_prior."
        )
    corr = as_parameter(np.eye(len(factors)) if corr is None else corr, "corr", factors, factors)
    if isinstance(corr, Constant) and not is_correlation(corr.data):
        raise ValueError(
            f"corr must be symmetric and positive definite, with ones on its diagonal: {corr.data}."
        )
    free = np.outer(graph.is_correlated, graph.is_correlated) | np.eye(len(factors), dtype=bool)
    if isinstance(corr, Constant) and corr.data[~free].any():
        raise ValueError(f"corr must be 0 for the uncorrelated factors {graph.uncorrelated}.")
    return corr if free.all() or isinstance(corr, Constant) else corr * free


def as_dependence(graph: ItemGraph, dependence: Any) -> TensorVariable:
    """Return one parameter for each edge. A graph without edges needs none."""
    if dependence is None and graph.edges:
        raise ValueError(f"dependence is needed for the graph's {len(graph.edges)} edges.")
    labels, dependence = graph.coords["edge"], labelled(dependence)
    if isinstance(dependence, pd.Series) and isinstance(dependence.index, pd.MultiIndex):
        labels = graph.edges
    tensor = as_parameter(np.zeros(0) if dependence is None else dependence, "dependence", labels)
    family, edges = graph.edge_family, graph.edge_items
    if isinstance(tensor, Constant) and not (
        family.is_copula or family.penalty(edges, tensor.data.copy())
    ):
        raise ValueError(f"With {family.name.title()} edges, {family.rule}, unlike {tensor.data}.")
    return tensor


def as_slopes(graph: ItemGraph, slope: Any, cross_slope: Any) -> TensorVariable:
    """Return a slope for each loading, from two vectors or from a matrix of items × factors."""
    slope, crossed = labelled(slope), graph.coords["cross_loading"]
    if np.ndim(slope) == 2 and cross_slope is None:
        matrix = as_parameter(slope, "slope", graph.items, list(graph.factors))
        if isinstance(matrix, Constant):
            spare = matrix.data.copy()
            spare[*graph.loadings] = 0
            for item, factor in np.argwhere(spare)[:1]:
                raise ValueError(
                    f"slope is not 0 for {graph.items[item]!r} on {list(graph.factors)[factor]!r}, "
                    "but the graph has no such loading."
                )
        return matrix[*graph.loadings]
    if (cross_slope is None) == bool(crossed):
        raise ValueError(
            f"cross_slope needs an entry for each of the graph's cross-loadings, {crossed}."
            + " learn_structure(max_cross_loadings=0) adds none." * bool(crossed)
        )
    own = as_parameter(slope, "slope", graph.items)
    if not crossed:
        return own
    return pt.concatenate([own, as_parameter(cross_slope, "cross_slope", crossed)])


def as_shared(
    graph: ItemGraph, slope: Any, cross_slope: Any, intercept: Any, cutpoints: Any, dependence: Any
) -> list[TensorVariable]:
    """Return the slopes, cutpoints and dependence, which all rows share."""
    cutpoints = as_cutpoints(graph, intercept, cutpoints)
    return [as_slopes(graph, slope, cross_slope), cutpoints, as_dependence(graph, dependence)]


def scale_size(cutpoints: TensorVariable) -> int | None:
    """Return the number of levels of the longest scale, if it is known."""
    n_cutpoints = known_shape(cutpoints)[-1]
    return None if n_cutpoints is None else n_cutpoints + 1


def level_counts(cutpoints: TensorVariable, in_data: np.ndarray) -> np.ndarray:
    """Return each item's number of levels, which the padding of its cutpoints shows.

    The data alone cannot tell a short scale from one whose top level nobody chose.
    """
    longest = scale_size(cutpoints) or in_data.max()
    if longest == 2:
        return np.full_like(in_data, 2)
    try:
        example = pm.draw(cutpoints, random_seed=0, mode=_PYTHON_MODE)
    except (MissingInputError, NotImplementedError):
        # Flat priors give no draw. Take the longest scales in the data to be the full ones.
        return np.where(in_data == in_data.max(), longest, in_data)
    return 1 + (example != np.inf).sum(axis=1)


def checked_logp(
    logp: TensorVariable, graph: ItemGraph, cutpoints: TensorVariable, dependence: TensorVariable
) -> TensorVariable:
    """Return the log probability, which is −inf outside the parameters' bounds."""
    family, ordered = graph.edge_family, pt.all(cutpoints[:, 1:] >= cutpoints[:, :-1])
    admitted = family.admits(graph.edge_items, dependence)
    return check_parameters(logp, ordered, admitted, msg=f"cutpoints increase, and {family.rule}")


def without_row_axes(parameter: TensorVariable, ndim: int) -> TensorVariable:
    """Drop the leading axes that a random variable adds to a parameter shared by all rows."""
    return pt.squeeze(parameter, axis=tuple(range(parameter.ndim - ndim)))
