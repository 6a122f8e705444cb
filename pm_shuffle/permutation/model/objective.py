"""The model's log density and its gradient, given the pairings, with a weight on each row."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor import grad
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable

from pm_shuffle.permutation.graph.scorer import Point, PointFunction
from pm_shuffle.permutation.graph.tracing import Rows, Trace
from pm_shuffle.permutation.model.optimise import Smooth

_JACOBIAN = "jacobian weight"


def weights_name(pairing: str) -> str:
    """The key of a pairing's row weights in a point."""
    return f"{pairing} row weights"


class RowSums(NamedTuple):
    """Where a pairing's rows are summed: at a node's input, or after a term of `logp`."""

    weights: TensorVariable
    inputs: dict[tuple[Apply, int], TensorVariable]  # to the weights, lined up with the rows
    terms: dict[TensorVariable, TensorVariable]


def find_row_sums(trace: Trace, terms: Sequence[TensorVariable]) -> RowSums:
    weights = pt.TensorType("float64", (trace.n,))(weights_name(trace.pairing.name))

    def lined_up(summand: TensorVariable, rows: Rows) -> TensorVariable:
        chosen = weights if rows.selection is None else weights[rows.selection.rows]
        return chosen.dimshuffle([0 if k == rows.axis else "x" for k in range(summand.ndim)])

    return RowSums(
        weights,
        {
            (node, position): lined_up(node.inputs[position], rows)
            for node, (position, rows) in trace.reductions.items()
            if node.inputs[position].dtype == "float64"
        },
        {x: lined_up(x, rows) for x in terms if (rows := trace.rows(x)) and rows.axis is not None},
    )


def _weigh(terms: Sequence[TensorVariable], sums: Sequence[RowSums]) -> list[TensorVariable]:
    """Multiply each row by its weight. A sum that two pairings share takes the last one's."""
    at_inputs = {place: weights for each in sums for place, weights in each.inputs.items()}
    at_terms = {term: weights for each in sums for term, weights in each.terms.items()}
    new: dict[Variable, Variable] = {}
    for node in toposort(terms):
        inputs = [new.get(each, each) for each in node.inputs]
        inputs = [
            x * at_inputs[node, k] if (node, k) in at_inputs else x for k, x in enumerate(inputs)
        ]
        if any(each is not old for each, old in zip(inputs, node.inputs, strict=True)):
            new.update(zip(node.outputs, node.op.make_node(*inputs).outputs, strict=True))
    return [new.get(term, term) * at_terms.get(term, 1) for term in terms]


class Objective:
    """A function of the continuous variables, on their unconstrained scale."""

    def __init__(
        self,
        terms: Sequence[TensorVariable],
        log_jacobian: TensorVariable,
        sums: Sequence[RowSums],
        values: Sequence[TensorVariable],
        mode: Any,
    ) -> None:
        total = pt.sum([term.sum() for term in _weigh(terms, sums)])
        jacobian = pt.scalar(_JACOBIAN, dtype="float64") * log_jacobian
        total += jacobian
        self._plain, self.mode = pt.sum([term.sum() for term in terms]) + jacobian, mode
        self.names = [value.name for value in values]
        self.function = PointFunction(
            [total, *grad(total, values, disconnected_inputs="ignore")], mode
        )
        self.value = self.function
        self.rows = {each.weights.name: each.weights.type.shape[0] for each in sums}

    def compile_value(self) -> None:
        """Make `Slice.value` cheaper, by a function with no gradient and no weights."""
        if self.value is self.function:
            self.value = PointFunction([self._plain], self.mode)

    def over(self, names: Collection[str], point: Point, jacobian: bool) -> "Slice":
        defaults = {name: np.ones(n) for name, n in self.rows.items()}
        defaults[_JACOBIAN] = np.array(float(jacobian))
        return Slice(self, Layout([name for name in self.names if name in names], point), defaults)


class Layout:
    """Some variables of a point, laid end to end in one vector."""

    def __init__(self, names: list[str], point: Point) -> None:
        ends = np.cumsum([0, *(point[name].size for name in names)])
        self.places = {name: slice(ends[k], ends[k + 1]) for k, name in enumerate(names)}
        self.size = int(ends[-1])
        self.kinds = [(k, x, point[k].shape, point[k].dtype) for k, x in self.places.items()]

    def name_of(self, entry: int) -> str:
        return next(name for name, place in self.places.items() if entry < place.stop)

    def pack(self, point: Point) -> np.ndarray:
        return np.concatenate([np.empty(0), *[point[name] for name in self.places]], axis=None)

    def unpack(self, x: np.ndarray) -> dict[str, np.ndarray]:
        return {k: x[place].reshape(shape).astype(dtype) for k, place, shape, dtype in self.kinds}

    def unpack_all(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {
            name: rows[:, place].reshape(len(rows), *shape).astype(dtype)
            for name, place, shape, dtype in self.kinds
        }


class Slice:
    """The objective as a function of the variables in a layout."""

    def __init__(
        self, objective: Objective, layout: Layout, defaults: dict[str, np.ndarray]
    ) -> None:
        self.function, self.layout, self.defaults = objective.function, layout, defaults
        self._value = objective.value
        self.outputs = [1 + objective.names.index(name) for name in layout.places]

    def value(self, point: Point) -> float:
        with np.errstate(all="ignore"):
            value = float(self._value({**self.defaults, **point})[0])
        return value if math.isfinite(value) else -np.inf

    def at(self, *points: Mapping[str, np.ndarray]) -> Smooth:
        """The mean over `points`, which give the other variables and any row weights."""

        arguments = [{**self.defaults, **point} for point in points]

        def function(x: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient, own = 0.0, np.zeros(len(x)), self.layout.unpack(x)
            for point in arguments:
                with np.errstate(all="ignore"):
                    results = self.function(point | own)
                    value += float(results[0])
                    gradient += np.concatenate([x[:0], *[results[k] for k in self.outputs]], None)
            if not (math.isfinite(value) and np.isfinite(gradient).all()):
                return -np.inf, np.full(len(x), np.nan)
            return value / len(points), gradient / len(points)

        return function
