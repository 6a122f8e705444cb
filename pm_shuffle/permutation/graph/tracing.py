"""Follow a permutation's row axis through a graph, writing down what one row computes.

A value that depends on the permutation has a row axis, or is a sum over that axis. If it is a
function of the row's column alone, PyTensor evaluates it for all columns at once. So it does for
values that do not depend on the permutation. Only what mixes the two becomes scalar code.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import singledispatch
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import Mode, SharedVariable
from pytensor.graph import Apply, Constant, Op, Variable
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape

from pm_shuffle.permutation.graph.program import (
    COLUMN,
    PARAMETERS,
    ROW,
    Program,
    literal,
    load,
    unpack,
)

_SHAPE_OPS = (Shape, Shape_i)


class RowsInteract(Exception):
    """The graph is not a sum over rows, as far as the rules can tell."""


@dataclass(eq=False)
class Selection:
    """Which rows lie along an axis. What else lines up with the axis is kept in slots.

    Each row has one slot or, where rows repeat, a run of slots for a counter to go through.
    """

    rows: TensorVariable
    slots: TensorVariable
    size: int  # of all the slots
    counter: str | None = None


@dataclass
class Rows:
    """A value that depends on the permutation."""

    axis: int | None  # None: a sum over rows, known up to a term free of the permutation
    build: Callable[[], np.ndarray]  # one row's expressions, with length 1 on the row axis
    by_column: bool = False
    selection: Selection | None = None  # if not all rows, once each and in order


@dataclass
class Feature:
    """A tensor that fills `size` places of a table from `offset`. Rows lie along `axis`."""

    table: str
    variable: TensorVariable
    axis: int | None
    offset: int
    size: int


@singledispatch
def rule(op: Op, node: Apply, trace: "Trace") -> Any:
    """Rows for a node's outputs, or an equal graph of simpler Ops to follow in its place."""
    raise RowsInteract(f"{op} is not known to keep rows apart")


class Trace:
    def __init__(
        self,
        pairing: TensorVariable,
        point: Mapping[TensorVariable, np.ndarray],
        is_matching: bool,
        other_permutations: set[TensorVariable],
    ) -> None:
        self.pairing, self.is_matching = pairing, is_matching  # whether columns may go unused
        self.point, self.other_permutations = point, other_permutations
        self.n = len(point[pairing])
        self.program = Program()
        self.features: dict[tuple[str, Variable, int | None], Feature] = {}
        self.widths = dict.fromkeys((ROW, COLUMN, PARAMETERS), 0)
        self.constraints: list[TensorVariable] = []
        self.reductions: dict[Apply, tuple[int, Rows]] = {}  # where rows are summed
        self.data_read: set[SharedVariable] = set()  # pm.Data whose values went into the code
        self.selections: dict[Any, Selection] = {}
        self._rows: dict[Variable, Rows | None] = {pairing: Rows(0, lambda: np.empty(0), True)}
        self._elements: dict[Variable, np.ndarray] = {}
        self._shapes: dict[Variable, tuple[int, ...]] = {}

    def rows(self, variable: Variable) -> Rows | None:
        """How a variable depends on the permutation, or None if it does not."""
        if variable not in self._rows:
            node = variable.owner
            if node is None or type(node.op) in _SHAPE_OPS:
                self._rows[variable] = None
            # A check's conditions are not followed as values: its rule reads them.
            elif isinstance(node.op, CheckAndRaise) or any(map(self.rows, node.inputs)):
                self._follow(node)
            else:
                self._rows[variable] = None
        return self._rows[variable]

    def _follow(self, node: Apply) -> None:
        results = rule(node.op, node, self)
        results = results if isinstance(results, list) else [results]
        for output, result in zip(node.outputs, results, strict=True):
            self._rows[output] = self._same_as(result) if isinstance(result, Variable) else result

    def _same_as(self, variable: TensorVariable) -> Rows | None:
        rows = self.rows(variable)
        if rows is None:
            return None
        return Rows(rows.axis, lambda: self.elements(variable), rows.by_column, rows.selection)

    def elements(self, variable: TensorVariable) -> np.ndarray:
        """One row's expressions, for a variable that depends on the permutation."""
        if variable not in self._elements:
            rows = self.rows(variable)
            assert rows is not None
            self._elements[variable] = (
                self._load(COLUMN, variable, rows.axis) if rows.by_column else rows.build()
            )
        return self._elements[variable]

    def operand(
        self, variable: TensorVariable, axis: int | None, selection: Selection | None
    ) -> np.ndarray:
        """One row's expressions, for any variable whose `axis` lines up with the rows."""
        if self.rows(variable):
            return self.elements(variable)
        if axis is not None and varies(variable, axis):
            if selection is None:
                return self._load(ROW, variable, axis)
            rows_first = pt.moveaxis(variable, axis, 0)
            return np.moveaxis(self.load_selected(rows_first, selection), 0, axis)
        if axis is not None and not variable.type.broadcastable[axis]:
            variable = variable[(slice(None),) * axis + (slice(1),)]
        if all(variable.type.broadcastable) and _is_constant(variable):
            value = self.value(variable)
            return np.full(value.shape, literal(value.flat[0]), object)
        return self._load(PARAMETERS, variable, None)

    def feature(self, table: str, variable: TensorVariable, axis: int | None) -> Feature:
        key = (table, variable, axis)
        if key not in self.features:
            size = int(np.prod(self.shape(variable, axis)))
            self.features[key] = Feature(table, variable, axis, self.widths[table], size)
            self.widths[table] += size
        return self.features[key]

    def _load(self, table: str, variable: TensorVariable, axis: int | None) -> np.ndarray:
        feature = self.feature(table, variable, axis)
        loads = [
            unpack(load(table, feature.offset + k), variable.dtype) for k in range(feature.size)
        ]
        return np.array(loads, object).reshape(self.shape(variable, axis))

    def load_selected(self, variable: TensorVariable, selection: Selection) -> np.ndarray:
        shape = self.shape(variable, 0)
        slots = pt.zeros((selection.size, *shape[1:]), variable.dtype)[selection.slots].set(
            variable
        )
        if selection.counter is None:
            return self._load(ROW, slots, 0)
        first, size = self.feature(PARAMETERS, slots, None).offset, int(np.prod(shape))
        places = (f"parameters[{first + k} + {selection.counter} * {size}]" for k in range(size))
        return np.array([unpack(each, variable.dtype) for each in places], object).reshape(shape)

    def shape(self, variable: TensorVariable, row_axis: int | None = None) -> tuple[int, ...]:
        """The shape, with 1 on the row axis."""
        shape = [1 if k == row_axis else size for k, size in enumerate(variable.type.shape)]
        if None in shape:
            if variable not in self._shapes:
                self._shapes[variable] = np.shape(self.value(variable))
            shape = [size or self._shapes[variable][k] for k, size in enumerate(shape)]
        return tuple(shape)

    def value(self, variable: Variable) -> Any:
        """The value at the initial point."""
        if isinstance(variable, Constant):
            return variable.data
        function = pytensor.function(
            list(self.point), variable, mode=Mode("py", None), on_unused_input="ignore"
        )
        with np.errstate(all="ignore"):
            return function(*self.point.values())

    def fixed_value(self, variable: Variable) -> Any:
        """The value, or None if it can change while sampling."""
        sources = value_sources(variable)
        if any(each in self.point for each in sources):
            return None
        self.data_read |= {each for each in sources if isinstance(each, SharedVariable)}
        return self.value(variable)


def value_sources(variable: Variable) -> list[Variable]:
    """The graph's inputs, but for those that lend only their shape."""
    shapes = [
        each for each in ancestors([variable]) if each.owner and type(each.owner.op) in _SHAPE_OPS
    ]
    return [each for each in ancestors([variable], blockers=shapes) if each.owner is None]


def _is_constant(variable: Variable) -> bool:
    return all(each.owner or isinstance(each, Constant) for each in ancestors([variable]))


def varies(variable: TensorVariable, axis: int) -> bool:
    """False if the variable is known to be the same all along the axis."""
    if variable.type.broadcastable[axis]:
        return False
    if isinstance(variable, Constant):
        return bool((variable.data != variable.data.take([0], axis)).any())
    node = variable.owner
    if node is None:
        return True
    if isinstance(node.op, Alloc):
        inner = axis - variable.ndim + node.inputs[0].ndim
        return inner >= 0 and varies(node.inputs[0], inner)
    if isinstance(node.op, DimShuffle):
        return varies(node.inputs[0], node.op.new_order[axis])
    if isinstance(node.op, SpecifyShape):
        return varies(node.inputs[0], axis)
    if isinstance(node.op, Elemwise):
        return any(varies(each, axis) for each in node.inputs)
    return True
