"""The columns of data that an outcome model reads, as fingerprints that a trace can carry."""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any

import numpy as np
import pandas as pd
from pymc import Model
from pytensor.compile import Mode, SharedVariable
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorType
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import Subtensor

from pm_shuffle.backend.compat import GATHERS
from pm_shuffle.permutation.graph.gathers import pairing_gathers
from pm_shuffle.permutation.graph.indexing import indices_of
from pm_shuffle.permutation.graph.ops import pairing_op
from pm_shuffle.permutation.graph.scorer import without_dims
from pm_shuffle.permutation.inputs import is_random

_RANKED = 2000  # rows whose ranks count; of the others, only each step's direction


def column_fingerprint(values: np.ndarray, side: str) -> int:
    """The same for any increasing transform, such as a log or a change of units. It has 52 bits."""
    values = values[values == values]
    ranks = np.unique(values[:: 1 + len(values) // _RANKED], return_inverse=True)[1]
    steps = np.packbits([values[1:] > values[:-1], values[1:] < values[:-1]])
    digest = sha256(side.encode() + ranks.astype("<i4").tobytes() + steps.tobytes())
    return int(digest.hexdigest()[:13], 16)


def columns_of(array: np.ndarray, rows: int, appended: bool = False) -> list[np.ndarray]:
    """Along the axis of length `rows`, or else the first. An `appended` last entry is cut off."""
    if array.size < 2 or array.dtype.kind not in "biuf":
        return []
    axis = next((k for k, size in enumerate(array.shape) if size in (rows, rows + appended)), 0)
    table = np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)
    return list(table[:rows].T if appended and len(table) == rows + 1 else table.T)


def data_fingerprints(model: Model, name: str, most: float = np.inf) -> list[int] | None:
    """Of the columns read through the pairing `name` ("right"), and beside it ("left").

    None if there are more than `most`.
    """
    structure = model[name].owner.op.structure
    m = structure.scores.unmatched
    shapes = {"left": (structure.n, False), "right": (m, True) if m >= 0 else (structure.n, False)}
    columns = [
        (column, side)
        for variable, side in _data(model, name)
        for column in columns_of(_value(variable), *shapes[side])
    ]
    return None if len(columns) > most else [column_fingerprint(*each) for each in columns]


def _value(variable: Variable) -> np.ndarray:
    if isinstance(variable, SharedVariable):
        return np.asarray(variable.get_value(borrow=True))
    constant = isinstance(variable, Constant)
    return np.asarray(variable.data if constant else variable.eval(mode=Mode("py", None)))


def _data(model: Model, name: str) -> Iterator[tuple[Variable, str]]:
    """Walk from the outcomes to their data. What lies under the pairing is the right file's."""
    linked = [x for x in model.observed_RVs + model.potentials if model[name] in ancestors([x])]
    observed = [model.rvs_to_values[x] for x in linked if x in model.observed_RVs]
    todo, seen = [(each, "left") for each in without_dims(linked + observed)], set()
    while todo:
        variable, side = each = todo.pop()
        node = variable.owner
        if each in seen or pairing_op(variable) or (node and isinstance(node.op, Shape | Shape_i)):
            continue
        seen.add(each)
        if node is None:
            dense = isinstance(variable.type, TensorType) or hasattr(variable.type, "dims")
            if dense and variable.ndim:
                yield each
        elif _is_index(variable) and (picked := _picked_columns(variable, name)):
            yield picked[0], "right" if picked[1] else side
        else:
            first = "right" if _is_paired(variable, name) else side
            todo += [(x, side if k else first) for k, x in enumerate(node.inputs)]


def _is_index(variable: Variable) -> bool:
    return bool(variable.owner) and isinstance(variable.owner.op, (Subtensor, *GATHERS))


def _is_paired(variable: Variable, name: str) -> bool:
    return any(each.pairing.name == name for each in pairing_gathers(variable.owner))


def _picked_columns(variable: Any, name: str) -> tuple[Any, bool] | None:
    """In `X[perm][:, 0]`, the column `X[:, 0]`, and whether the pairing indexes its rows."""
    if not _is_index(variable) or variable.owner.inputs[0].ndim != 2:
        return None if is_random(variable) else (variable, False)
    source, *inputs = variable.owner.inputs
    rows, *rest = indices_of(variable.owner.op, inputs)
    if not is_random(variable) and not isinstance(rows, slice) and getattr(rows, "ndim", 1) == 0:
        return variable, False
    paired = _is_paired(variable, name)
    if isinstance(rows, Variable):
        plain = rows.ndim == 1 and (paired or not is_random(rows))
        plain &= all(isinstance(x, slice) or getattr(x, "ndim", 1) == 0 for x in rest)
    else:
        plain = isinstance(rows, slice)
    if not plain or not (inner := _picked_columns(source, name)):
        return None
    picked = inner[0][(slice(None), *rest)] if rest else inner[0]
    return None if is_random(picked) else (picked, paired or inner[1])


def is_among(column: pd.Series, fingerprints: set[int], side: str) -> bool:
    """Whether a file's column is there: by its values' order, as codes, or as dummies."""
    column = column.dropna()

    def found(values: np.ndarray) -> bool:
        return any(column_fingerprint(x, side) in fingerprints for x in (values, -values))

    if column.dtype.kind in "biufmM":
        values = column.astype("int64" if column.dtype.kind in "mM" else float).to_numpy(float)
        with np.errstate(over="ignore"):
            if found(values) or found(values.astype("float32")):
                return True
    codes, labels = pd.factorize(column)
    if len(labels) == len(column):
        return False
    in_order = pd.factorize(column, sort=True)[0]
    if found(codes) or found(in_order):
        return True
    missing = 0
    for level in range(len(labels)):
        missing += not found((codes == level).astype("int8"))
        if missing > 1:  # one level may be the reference
            return False
    return missing < len(labels)
