"""Match a prior's labelled arguments with its blocks and rows, or refuse them."""

from collections.abc import Iterator, Mapping
from itertools import combinations
from operator import ne
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pymc import Model
from pytensor.graph import Variable
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import SpecifyShape


def coords_of(dim: Any) -> pd.Index | None:
    model = Model.get_context(error_if_none=False)
    coords = model.coords.get(dim) if model is not None else None
    return None if coords is None else pd.Index(coords)


def labels_of(value: Any, argument: str) -> pd.Index | None:
    """The labels of the first axis. A tensor has the coords of the variables it is made from."""
    if isinstance(value, pd.Series | pd.DataFrame):
        return value.index
    if isinstance(value, dict | list | tuple):  # of columns, perhaps
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        indexes = {f"{argument}[{k!r}]": x.index for k, x in parts if isinstance(x, pd.Series)}
        same_rows(indexes, {})
        return next(iter(indexes.values()), None)
    if isinstance(value, xr.DataArray) and value.ndim:
        return value.indexes.get(value.dims[0])
    model = Model.get_context(error_if_none=False)
    if not isinstance(value, Variable) or model is None:
        return None
    found = {dim: x for dim in _first_dims(value, model) if (x := coords_of(dim)) is not None}
    same_rows({f"{argument} by {dim}": x for dim, x in found.items()}, {})
    return next(iter(found.values()), None)


def _first_dims(value: Any, model: Model) -> Iterator[str]:
    dims = getattr(value, "dims", None)  # of pymc.dims
    if dims is None and model.named_vars.get(value.name) is value:
        dims = model.named_vars_to_dims.get(value.name)
    if value.ndim == 0 or value.type.shape[0] == 1:
        return
    if dims and dims[0] is not None:
        yield dims[0]
        return
    parents = []
    match value.owner and value.owner.op:
        case Elemwise():
            parents = value.owner.inputs
        case RandomVariable(ndim_supp=0) as op:
            parents = op.dist_params(value.owner)
        case DimShuffle(new_order=(0, *_)) | SpecifyShape():
            parents = value.owner.inputs[:1]
        case Dot() | Blockwise(core_op=Dot()) if value.owner.inputs[0].ndim == 2:
            parents = value.owner.inputs[:1]
    for parent in parents:
        yield from _first_dims(parent, model)


def _counts_rows(labels: pd.Index) -> bool:
    return labels.equals(pd.RangeIndex(len(labels)))


def same_rows(own: Mapping[str, pd.Index | None], others: Mapping[str, pd.Index | None]) -> None:
    """Entries go with rows by position, so refuse labels that say otherwise.

    The labels in `own` must be equal, or plain row numbers. Those in `others` may be of another
    kind altogether, but never the same ones in another order.
    """
    given = {name: x for name, x in {**own, **others}.items() if x is not None}
    for (one, first), (other, second) in combinations(given.items(), 2):
        if len(first) != len(second) or first.equals(second) or list(first) == list(second):
            continue
        strict = other in own and not (_counts_rows(first) or _counts_rows(second))
        if strict or set(first) == set(second):
            row, (a, b) = next(x for x in enumerate(zip(first, second, strict=True)) if ne(*x[1]))
            raise ValueError(
                f"Row {row} is labelled {a!r} in `{one}`, but {b!r} in `{other}`. Put both in the "
                "order of the model's rows or, if they are, drop the labels with .to_numpy()."
            )


def block_places(keys: pd.Index, blocks: pd.Index, argument: str) -> np.ndarray:
    """Where each block's entry is, among entries with these labels."""
    if keys.has_duplicates:
        raise ValueError(f"`{argument}` has {keys[keys.duplicated()].tolist()[0]!r} twice.")
    places = keys.to_flat_index().get_indexer(blocks.to_flat_index())
    if places.min() < 0:
        raise ValueError(
            f"`{argument}` has no entry for block {blocks.tolist()[places.argmin()]!r}. Its "
            f"labels begin {keys[:5].tolist()}."
        )
    return places
