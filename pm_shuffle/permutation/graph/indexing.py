"""How indexing treats the row axis: gathers, picks within a row, and subsets of rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply, Constant, Op, Variable
from pytensor.tensor import TensorVariable, subtensor
from pytensor.tensor.type_other import NoneTypeT, SliceType

from pm_shuffle.backend.compat import GATHERS, raw_indices
from pm_shuffle.permutation.graph.program import PARAMETERS, cast, unpack
from pm_shuffle.permutation.graph.rules import alignment
from pm_shuffle.permutation.graph.tracing import Rows, RowsInteract, Selection, Trace, rule

_ALL = slice(None)


def indices_of(op: Op, inputs: Sequence[Variable]) -> list[Any]:
    """An indexing node's index, as tensors, Python slices and None."""

    def plain(index: Any) -> Any:
        if isinstance(index, Variable) and isinstance(index.type, SliceType):
            index = index.data if isinstance(index, Constant) else slice(*index.owner.inputs)
        if isinstance(index, slice):
            return slice(*map(plain, (index.start, index.stop, index.step)))
        if index is None or isinstance(getattr(index, "type", None), NoneTypeT):
            return None
        return pt.as_tensor(index)

    return [plain(index) for index in raw_indices(op, inputs)]


def is_all(index: Any) -> bool:
    return isinstance(index, slice) and all(
        x is None for x in (index.start, index.stop, index.step)
    )


def _fixed(trace: Trace, index: Any) -> Any:
    if isinstance(index, slice):
        return slice(*(_fixed(trace, each) for each in (index.start, index.stop, index.step)))
    value = trace.fixed_value(index) if index is not None else None
    if value is None and index is not None:
        raise RowsInteract("permuted values are indexed by another random variable")
    return value


def _index(op: Op, node: Apply, trace: Trace) -> Rows | TensorVariable:
    source, indices = node.inputs[0], indices_of(op, node.inputs[1:])
    if any(index is None for index in indices):
        widened = pt.expand_dims(source, [k for k, index in enumerate(indices) if index is None])
        return widened[tuple(_ALL if index is None else index for index in indices)]
    indices += [_ALL] * (source.ndim - len(indices))
    tensors = [index for index in indices if isinstance(index, Variable)]
    if any(index.dtype == "bool" and (index.ndim != 1 or trace.rows(index)) for index in tensors):
        raise RowsInteract("a mask covers several axes, or depends on the permutation")
    rows = trace.rows(source)
    if rows is None:
        return _gather(trace, source, indices)
    if rows.axis is None or is_all(indices[rows.axis]):
        return _within_rows(trace, source, rows, indices)
    if all(is_all(index) for k, index in enumerate(indices) if k != rows.axis):
        return _select_rows(trace, source, rows, indices[rows.axis])
    if sum(index.ndim > 0 for index in tensors) <= 1:
        return _in_two_steps(source, indices, rows.axis)
    return _pick(trace, source, rows, indices)


def _in_two_steps(source: TensorVariable, indices: list[Any], axis: int) -> TensorVariable:
    """Index the rows, and then the other axes."""
    rest = [_ALL if k == axis else index for k, index in enumerate(indices)]
    result = source[(_ALL,) * axis + (indices[axis],)][tuple(rest)]
    if isinstance(indices[axis], slice) or indices[axis].ndim != 1:
        return result
    # Where a slice lies between an array and a number, NumPy puts the array's axis first.
    now = sum(isinstance(index, slice) for index in indices[:axis])
    return pt.moveaxis(result, now, _advanced(indices)[2])


def _within_rows(trace: Trace, source: TensorVariable, rows: Rows, indices: list[Any]) -> Rows:
    index = tuple(_fixed(trace, each) for each in indices)
    axis = rows.axis
    if axis is not None:  # NumPy's rules say where the axis goes
        shape = trace.shape(source, axis)
        one, two = (np.empty((*shape[:axis], k, *shape[axis + 1 :]))[index].shape for k in (1, 2))
        axis = int(np.argmax(np.not_equal(one, two)))
    return Rows(
        axis,
        lambda: np.asarray(trace.elements(source)[index], object),
        rows.by_column,
        rows.selection,
    )


def _select_rows(trace: Trace, source: TensorVariable, rows: Rows, index: Any) -> Rows:
    """Some of the rows, in any order and any number of times."""
    everyone = pt.arange(trace.n)
    before = rows.selection or Selection(everyone, everyone, trace.n)
    if isinstance(index, Variable) and index in trace.other_permutations:
        key: Any = (rows.selection, index)
        selection = replace(before, rows=before.rows[index], slots=before.slots[index])
    else:
        slots = _fixed(trace, before.slots)[_fixed(trace, index)]
        if slots.ndim != 1:
            raise RowsInteract("single rows, or tables of rows, are picked from permuted values")
        if before.counter is None and np.array_equal(slots, np.arange(trace.n)):
            return Rows(rows.axis, lambda: trace.elements(source), rows.by_column)
        key = (before.counter, slots.tobytes())
        if key in trace.selections or len(np.unique(slots)) == len(slots):
            selection = replace(before, rows=before.rows[index], slots=before.slots[index])
        elif before.counter is None:
            selection = _repeated(trace, slots)
        else:
            raise RowsInteract("repeated rows are repeated again")
    selection = trace.selections.setdefault(key, selection)
    return Rows(rows.axis, lambda: trace.elements(source), False, selection)


def _repeated(trace: Trace, rows: np.ndarray) -> Selection:
    """Rows that come several times, as a person's periods do."""
    counts = np.bincount(rows, minlength=trace.n)
    runs = pt.constant(np.column_stack([counts.cumsum() - counts, counts.cumsum()]), dtype="int64")
    counter = trace.program.counter(*trace.operand(runs, 0, None).flat)
    slots = np.argsort(np.argsort(rows, kind="stable"))
    return Selection(pt.constant(rows), pt.constant(slots), len(rows), counter)


def _advanced(indices: list[Any]) -> tuple[list[int], list[TensorVariable], int]:
    """The axes with tensor indices, those with equal ndim, and where NumPy puts their shape."""
    axes = [k for k, index in enumerate(indices) if isinstance(index, Variable)]
    tensors = [indices[k].nonzero()[0] if indices[k].dtype == "bool" else indices[k] for k in axes]
    ndim = max(index.ndim for index in tensors)
    padded = [x if x.ndim == ndim else pt.shape_padleft(x, ndim - x.ndim) for x in tensors]
    return axes, padded, axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0


def _look_up(
    trace: Trace,
    shape: Sequence[int],
    positions: Sequence[np.ndarray],
    place: int,
    read: Callable[[str], str],
) -> np.ndarray:
    """Index the leading axes of a table of `shape`, whose flat entries `read` gives."""
    offsets = np.arange(np.prod(shape[len(positions) :], dtype=int)).reshape(
        shape[len(positions) :]
    )

    def start(*position: str) -> str:
        # The remainder wraps negative indices, and keeps any other inside the table.
        return trace.program.let(
            " + ".join(
                f"np.int64({each}) % {shape[k]} * {np.prod(shape[k + 1 :], dtype=int)}"
                for k, each in enumerate(position)
            )
        )

    starts = np.asarray(np.frompyfunc(start, len(positions), 1)(*positions), object)
    entry = np.frompyfunc(lambda first, k: trace.program.let(read(f"{first} + {k}")), 2, 1)
    found = entry.outer(starts, offsets)
    return np.moveaxis(found, range(starts.ndim), range(place, place + starts.ndim))


def _gather(trace: Trace, source: TensorVariable, indices: list[Any]) -> Rows:
    """A table that does not depend on the permutation, at indices that do."""
    if not any(isinstance(index, Variable) and trace.rows(index) for index in indices):
        raise RowsInteract("the permutation bounds a slice")
    axes, tensors, place = _advanced(indices)
    axis, selection, by_column = alignment(trace, tensors)
    if axis is None:
        raise RowsInteract("a sum over rows is used as an index")

    def build() -> np.ndarray:
        sliced = source[tuple(_ALL if k in axes else index for k, index in enumerate(indices))]
        table = pt.moveaxis(sliced, axes, range(len(axes)))
        offset = trace.feature(PARAMETERS, table, None).offset
        positions = [trace.operand(index, axis, selection) for index in tensors]
        return _look_up(
            trace,
            trace.shape(table),
            positions,
            place,
            lambda at: unpack(f"parameters[{offset} + {at}]", source.dtype),
        )

    return Rows(place + axis, build, by_column, selection)


def _pick(trace: Trace, source: TensorVariable, rows: Rows, indices: list[Any]) -> Rows:
    """Entries of each row, as in `p[arange(n), k]`."""
    assert rows.axis is not None
    if not isinstance(indices[rows.axis], Variable):
        raise RowsInteract("rows are sliced and indexed at once")
    axes, tensors, place = _advanced(indices)
    counter = _fixed(trace, tensors[axes.index(rows.axis)])
    count = trace.n if rows.selection is None else len(trace.value(rows.selection.rows))
    if count not in counter.shape or not np.array_equal(counter.ravel(), np.arange(count)):
        raise RowsInteract("entries are picked from other rows")
    axis = counter.shape.index(count)
    for each in map(trace.rows, tensors):
        if each and (each.axis != axis or each.selection is not rows.selection):
            raise RowsInteract("entries are picked by other rows")

    def build() -> np.ndarray:
        slices = tuple(_ALL if k in axes else _fixed(trace, x) for k, x in enumerate(indices))
        table = np.moveaxis(trace.elements(source)[slices], axes, range(len(axes)))
        entries = trace.program.let(f"({', '.join(cast(x, source.dtype) for x in table.flat)},)")
        positions = [
            np.full((1,) * index.ndim, "0", object)
            if k == rows.axis
            else trace.operand(index, axis, rows.selection)
            for k, index in zip(axes, tensors, strict=True)
        ]
        return _look_up(trace, table.shape, positions, place, lambda at: f"{entries}[{at}]")

    return Rows(place + axis, build, False, rows.selection)


def _update(op: Op, node: Apply, trace: Trace) -> Rows:
    """Set or add to whole columns of a matrix of rows."""
    base, update = node.inputs[:2]
    indices = indices_of(op, node.inputs[2:])
    index = tuple(_fixed(trace, each) for each in indices)
    index += (_ALL,) * (base.ndim - len(index))
    if any(each is None or np.ndim(each) for each in index):
        raise RowsInteract("permuted values are scattered by an index")
    kept = [k for k, each in enumerate(index) if isinstance(each, slice)]
    update = pt.shape_padleft(update, len(kept) - update.ndim)
    widened = update.dimshuffle([kept.index(k) if k in kept else "x" for k in range(base.ndim)])
    axis, selection, by_column = alignment(trace, [base, widened])
    if axis is None or not is_all(index[axis]):
        raise RowsInteract("permuted values are written to other rows")

    def build() -> np.ndarray:
        elements = trace.operand(base, axis, selection).copy()
        new = trace.operand(update.astype(base.dtype), kept.index(axis), selection)
        if not op.set_instead_of_inc:
            dtypes = [base.dtype] * 2
            add = np.frompyfunc(
                lambda *xs: trace.program.apply(ps.add, dtypes, base.dtype, *xs), 2, 1
            )
            new = add(elements[index], new)
        elements[index] = new
        return elements

    return Rows(axis, build, by_column, selection)


for _op in (subtensor.Subtensor, *GATHERS):
    rule.register(_op, _index)
rule.register(subtensor.IncSubtensor, _update)
