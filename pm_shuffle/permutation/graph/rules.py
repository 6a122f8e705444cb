"""How each family of Ops treats the row axis. Indexing has a file of its own."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import DeepCopyOp, ViewOp
from pytensor.graph import Apply, Op, Variable
from pytensor.graph.replace import clone_replace
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import Alloc, ExtractDiag, Join, MakeVector, ScalarFromTensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import All, Dot
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.special import LogSoftmax, Softmax

from pm_shuffle.backend.compat import inner_graph, join_inputs, parse_gufunc_signature
from pm_shuffle.permutation.graph.program import PARAMETERS, cast, stored_as
from pm_shuffle.permutation.graph.tracing import Rows, RowsInteract, Trace, rule, varies

_SOLVERS = ("Solve", "SolveTriangular", "CholeskySolve")


def alignment(trace: Trace, variables: Sequence[TensorVariable]) -> tuple[int | None, Any, bool]:
    """The operands' common row axis and selection, and whether a column fixes them all."""
    dependent = [rows for rows in map(trace.rows, variables) if rows]
    axis, selection = dependent[0].axis, dependent[0].selection
    if any(rows.axis != axis or rows.selection is not selection for rows in dependent):
        raise RowsInteract("it combines values from different rows")
    by_column = axis is not None and all(
        rows.by_column if (rows := trace.rows(each)) else not varies(each, axis)
        for each in variables
    )
    return axis, selection, by_column


def _first(trace: Trace, node: Apply) -> Rows:
    """The first input's rows, where the other inputs only give a shape or an axis."""
    rows = trace.rows(node.inputs[0])
    if rows is None or any(map(trace.rows, node.inputs[1:])):
        raise RowsInteract(f"the permutation sets the shape of {node.op}")
    return rows


def _mapped(trace: Trace, node: Apply, axis: int | None, function: Any) -> Rows:
    rows = _first(trace, node)
    return Rows(
        axis,
        lambda: np.asarray(function(trace.elements(node.inputs[0])), object),
        rows.by_column and axis is not None,
        rows.selection,
    )


@rule.register(Elemwise)
def _elementwise(op: Elemwise, node: Apply, trace: Trace) -> Rows:
    dependent = [rows for rows in map(trace.rows, node.inputs) if rows]
    if len(node.outputs) > 1:
        raise RowsInteract(f"{op} has several outputs")
    if any(rows.axis is None for rows in dependent):
        return _linear_in_totals(op, node, trace)
    axis, selection, by_column = alignment(trace, node.inputs)
    operands = partial(trace.operand, axis=axis, selection=selection)
    return Rows(axis, lambda: _apply(trace, node, map(operands, node.inputs)), by_column, selection)


def _apply(trace: Trace, node: Apply, operands: Any) -> np.ndarray:
    dtypes = [each.dtype for each in node.inputs]
    apply = partial(trace.program.apply, node.op.scalar_op, dtypes, node.outputs[0].dtype)
    return np.asarray(np.frompyfunc(apply, len(dtypes), 1)(*operands), object)


def _linear_in_totals(op: Elemwise, node: Apply, trace: Trace) -> Rows:
    """A sum over rows stays one under sums, and under products with other values."""
    dependent = [trace.rows(each) for each in node.inputs]
    additive = isinstance(op.scalar_op, ps.Add | ps.Sub | ps.Neg)
    scaling = sum(map(bool, dependent)) == 1 and (
        isinstance(op.scalar_op, ps.Mul | ps.Identity)
        or (isinstance(op.scalar_op, ps.TrueDiv) and dependent[0])
        or (isinstance(op.scalar_op, ps.Cast) and node.outputs[0].dtype.startswith("float"))
    )
    if not (additive or scaling) or any(rows and rows.axis is not None for rows in dependent):
        raise RowsInteract(f"a sum over rows goes into {op}")

    def operand(variable: TensorVariable) -> np.ndarray:
        if additive and not trace.rows(variable):
            return np.full(trace.shape(variable), cast("0", variable.dtype), object)
        return trace.operand(variable, None, None)

    return Rows(None, lambda: _apply(trace, node, map(operand, node.inputs)))


@rule.register(DimShuffle)
def _dimshuffle(op: DimShuffle, node: Apply, trace: Trace) -> Rows:
    axis = _first(trace, node).axis
    if axis is not None and axis not in op.new_order:
        raise RowsInteract("the row axis is dropped")
    kept = [each for each in op.new_order if each != "x"]

    def shuffle(elements: np.ndarray) -> np.ndarray:
        shape = [1 if each == "x" else elements.shape[each] for each in op.new_order]
        return elements.transpose([*kept, *op.drop]).reshape(shape)

    return _mapped(trace, node, None if axis is None else op.new_order.index(axis), shuffle)


def row_sums(trace: Trace, variable: TensorVariable, axes: Sequence[int]) -> np.ndarray:
    """One row's share of a sum over `axes`, which is nothing if the row is not selected."""
    rows = trace.rows(variable)
    assert rows is not None
    elements = _reduce(trace, trace.elements(variable), axes, ps.add, variable.dtype, "float64")
    if rows.selection is None:
        return elements
    selection = rows.selection
    selected = trace.load_selected(pt.ones(selection.slots.shape), selection).item()

    def share(element: str) -> str:
        kept = trace.program.let(f"{element} if {selected} else 0.0")
        return trace.program.total(selection.counter, kept) if selection.counter else kept

    return np.asarray(np.frompyfunc(share, 1, 1)(elements), object)


def _reduce(
    trace: Trace, elements: np.ndarray, axes: Sequence[int], op: Any, given: str, dtype: str
) -> np.ndarray:
    elements = np.moveaxis(elements, axes, range(len(axes)))
    elements = elements.reshape(-1, *elements.shape[len(axes) :])
    if given != dtype:
        elements = np.asarray(np.frompyfunc(partial(cast, dtype=dtype), 1, 1)(elements))
    combine = np.frompyfunc(partial(trace.program.apply, op, [dtype] * 2, dtype), 2, 1)
    return np.asarray(reduce(combine, elements), object)


@rule.register(CAReduce)
def _reduction(op: CAReduce, node: Apply, trace: Trace) -> Rows:
    [variable], rows = node.inputs, _first(trace, node)
    axes = list(range(variable.ndim) if op.axis is None else op.axis)
    if rows.axis is None or rows.axis in axes:
        if not isinstance(op.scalar_op, ps.Add):
            raise RowsInteract(f"{op} is taken across rows")
        if rows.axis is not None:
            trace.reductions[node] = 0, rows
        return Rows(None, lambda: row_sums(trace, variable, axes))
    dtypes = {"given": variable.dtype, "dtype": node.outputs[0].dtype}
    combine = partial(_reduce, trace, axes=axes, op=op.scalar_op, **dtypes)
    return _mapped(trace, node, rows.axis - sum(each < rows.axis for each in axes), combine)


def _split(trace: Trace, variable: TensorVariable) -> list[TensorVariable] | None:
    """The variable as a part that its column fixes plus a part free of the permutation."""
    rows, node = trace.rows(variable), variable.owner
    if rows is None or rows.by_column:
        parts = [variable, pt.zeros(trace.shape(variable), variable.dtype)]
        return parts if rows else parts[::-1]
    is_sum = isinstance(getattr(node.op, "scalar_op", None), ps.Add | ps.Sub | ps.Neg)
    if rows.selection or variable.dtype != "float64":
        return None
    if not (is_sum or isinstance(node.op, DimShuffle | Join)):
        return None
    operands = join_inputs(node)[1] if isinstance(node.op, Join) else node.inputs
    splits = [_split(trace, each) for each in operands]
    if None in splits:
        return None
    others = node.inputs[: len(node.inputs) - len(operands)]
    return [node.op(*others, *parts) for parts in zip(*splits, strict=True)]  # type: ignore[arg-type]


def _distribute(trace: Trace, node: Apply, position: int) -> TensorVariable | None:
    """A linear map of y − mean[perm], as the difference of its maps.

    PyTensor then finds each once a draw, and a pair costs the row's width instead of its square.
    """
    rows, output = trace.rows(node.inputs[position]), node.outputs[0]
    if not rows or rows.by_column or rows.axis is None or trace.rows(node.inputs[1 - position]):
        return None
    if min(trace.shape(output)[-2:]) == 1 or not (parts := _split(trace, node.inputs[position])):
        return None
    other = node.inputs[1 - position]
    return pt.add(*(node.op(other, part) if position else node.op(part, other) for part in parts))


@rule.register(Dot)
def _dot(op: Op, node: Apply, trace: Trace) -> TensorVariable:
    left, right = node.inputs
    if (distributed := _distribute(trace, node, int(trace.rows(left) is None))) is not None:
        return distributed
    product = (left[..., :, :, None] * right[..., None, :, :]).sum(axis=-2)
    rows = trace.rows(product)
    for position, each in enumerate(map(trace.rows, node.inputs)):
        if rows and rows.axis is None and each and each.axis is not None:
            trace.reductions[node] = position, each
    return product


@rule.register(Blockwise)
def _blockwise(op: Blockwise, node: Apply, trace: Trace) -> Any:
    if isinstance(op.core_op, Dot):
        return _dot(op, node, trace)
    if type(op.core_op).__name__ in _SOLVERS and not trace.rows(node.inputs[0]):
        if (distributed := _distribute(trace, node, 1)) is not None:
            return distributed
        # One inverse a draw, in place of a call to LAPACK for each pair.
        matrix, right = node.inputs
        solver = type(op.core_op)(**op.core_op._props_dict() | {"b_ndim": 2})
        inverse = Blockwise(solver)(matrix, pt.eye(trace.shape(matrix)[-1]))
        if op.core_op.b_ndim == 1:
            return (inverse * right[..., None, :]).sum(axis=-1)
        return pt.matmul(inverse, right)
    return _row_by_row(op.core_op, op.signature, node, trace, takes_rows=False)


@rule.register(Op)
def _other(op: Op, node: Apply, trace: Trace) -> list[Rows]:
    if getattr(op, "gufunc_signature", None) is None:
        raise RowsInteract(f"{op} is not known to keep rows apart")
    return _row_by_row(op, op.gufunc_signature, node, trace, takes_rows=True)


def _row_by_row(op: Op, signature: str, node: Apply, trace: Trace, takes_rows: bool) -> list[Rows]:
    """Call an Op's own Numba function on one row, where the rows are its only batch axis."""
    batch = [
        each.ndim - len(core)
        for each, core in zip(node.inputs, parse_gufunc_signature(signature)[0], strict=False)
    ]
    batched = [each for each, ndim in zip(node.inputs, batch, strict=False) if ndim == 1]
    if max(batch) > 1 or any(trace.rows(each) for each in node.inputs if each not in batched):
        raise RowsInteract(f"{op} is taken across rows")
    axis, selection, by_column = alignment(trace, batched)
    if axis != 0:
        raise RowsInteract(f"{op} is taken across rows")

    def argument(variable: TensorVariable) -> tuple[str, Any]:
        dropped = variable in batched and not takes_rows
        shape = trace.shape(variable, 0 if variable in batched else None)[dropped:]
        if variable in batched:
            values = f"np.array(({', '.join(trace.operand(variable, 0, selection).flat)},))"
        else:
            feature = trace.feature(PARAMETERS, variable, None)
            values = f"carray(parameters, {feature.offset + feature.size})[{feature.offset}:]"
            values += f".view(np.{stored_as(variable.dtype)})"
        dtype = "bool_" if variable.dtype == "bool" else variable.dtype
        kind = pt.TensorType(variable.dtype, (None,) * len(shape))
        return trace.program.let(f"{values}.astype(np.{dtype}).reshape({shape})"), kind

    def build(output: TensorVariable) -> np.ndarray:
        names, kinds = zip(*map(argument, node.inputs), strict=True)
        result = trace.program.let(f"{trace.program.function(op, kinds)}({', '.join(names)})")
        result += f"[{output.index}]" if len(node.outputs) > 1 else ""
        flat, shape = trace.program.let(f"np.asarray({result}).ravel()"), trace.shape(output, 0)
        return np.array([f"{flat}[{k}]" for k in range(np.prod(shape))], object).reshape(shape)

    return [Rows(0, partial(build, each), by_column, selection) for each in node.outputs]


@rule.register(OpFromGraph)
def _inline(op: OpFromGraph, node: Apply, trace: Trace) -> list[Variable]:
    inner = inner_graph(op)
    return clone_replace(inner.outputs, dict(zip(inner.inputs, node.inputs, strict=True)))


@rule.register(Softmax)
@rule.register(LogSoftmax)
def _softmax(op: Softmax, node: Apply, trace: Trace) -> TensorVariable:
    shifted = node.inputs[0] - node.inputs[0].max(axis=op.axis, keepdims=True)
    logs = shifted - pt.log(pt.exp(shifted).sum(axis=op.axis, keepdims=True))
    return logs if isinstance(op, LogSoftmax) else pt.exp(logs)


@rule.register(SpecifyShape)
@rule.register(ViewOp)
@rule.register(DeepCopyOp)
def _identity(op: Op, node: Apply, trace: Trace) -> TensorVariable:
    return node.inputs[0]


@rule.register(CheckAndRaise)
def _check(op: CheckAndRaise, node: Apply, trace: Trace) -> TensorVariable:
    if isinstance(op, CheckParameterValue):
        for condition in node.inputs[1:]:
            _require(trace, condition)
    return node.inputs[0]


def _require(trace: Trace, condition: Variable) -> None:
    """A check that holds for all rows together holds for each."""
    op = condition.owner.op if condition.owner else None
    if isinstance(op, All | MakeVector | ScalarFromTensor | DimShuffle) or isinstance(
        getattr(op, "scalar_op", op), ps.AND
    ):
        for each in condition.owner.inputs:
            _require(trace, each)
    # A permutation uses every column, so a condition on columns alone always holds.
    elif (rows := trace.rows(condition)) and (trace.is_matching or not rows.by_column):
        trace.constraints.append(pt.where(condition, 0.0, -np.inf))


@rule.register(Alloc)
def _broadcast(op: Alloc, node: Apply, trace: Trace) -> Rows:
    [output], axis = node.outputs, _first(trace, node).axis
    axis = None if axis is None else axis + output.ndim - node.inputs[0].ndim
    return _mapped(trace, node, axis, lambda each: np.broadcast_to(each, trace.shape(output, axis)))


@rule.register(Reshape)
def _reshape(op: Reshape, node: Apply, trace: Trace) -> Rows:
    before, after = trace.shape(node.inputs[0]), trace.shape(node.outputs[0])
    axis = _first(trace, node).axis
    if axis is not None:
        place = (np.prod(before[:axis]), before[axis])
        matches = [k for k in range(len(after)) if (np.prod(after[:k]), after[k]) == place]
        if not matches:
            raise RowsInteract("a reshape merges the row axis with another")
        axis = matches[0]
    return _mapped(trace, node, axis, lambda each: each.reshape(trace.shape(node.outputs[0], axis)))


@rule.register(Join)
def _join(op: Join, node: Apply, trace: Trace) -> Rows:
    along, parts = join_inputs(node)
    along %= parts[0].ndim
    axis, selection, by_column = alignment(trace, parts)
    if axis in (None, along):
        raise RowsInteract("values are joined along the row axis")
    dtype = node.outputs[0].dtype

    def build() -> np.ndarray:
        return np.concatenate(
            [trace.operand(x.astype(dtype), axis, selection) for x in parts], along
        )

    return Rows(axis, build, by_column, selection)


@rule.register(MakeVector)
def _stack_totals(op: MakeVector, node: Apply, trace: Trace) -> Rows:
    def build() -> np.ndarray:
        parts = [trace.elements(x).item() if trace.rows(x) else "0" for x in node.inputs]
        return np.array([cast(part, op.dtype) for part in parts], object)

    return Rows(None, build)


@rule.register(CumOp)
def _cumulative(op: CumOp, node: Apply, trace: Trace) -> Rows:
    axis, dtype = _first(trace, node).axis, node.outputs[0].dtype
    if axis is None or op.axis is None or op.axis % node.inputs[0].ndim == axis:
        raise RowsInteract(f"{op} runs along the rows")
    scalar_op = ps.add if op.mode == "add" else ps.mul
    combine = np.frompyfunc(partial(trace.program.apply, scalar_op, [dtype] * 2, dtype), 2, 1)
    return _mapped(trace, node, axis, partial(combine.accumulate, axis=op.axis))


@rule.register(ExtractDiag)
def _diagonal(op: ExtractDiag, node: Apply, trace: Trace) -> Rows:
    axis = _first(trace, node).axis
    if axis in (op.axis1, op.axis2):
        raise RowsInteract("a diagonal is taken across rows")
    axis = None if axis is None else axis - (op.axis1 < axis) - (op.axis2 < axis)
    return _mapped(trace, node, axis, lambda each: each.diagonal(op.offset, op.axis1, op.axis2))
