"""Read the likelihood's score of a pair from a PyMC model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import get_mode
from pytensor.graph import Constant, Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, explicit_graph_inputs
from pytensor.tensor import TensorVariable

from pm_shuffle.backend.compat import uses_fast_math
from pm_shuffle.permutation.core.likelihood import Likelihood
from pm_shuffle.permutation.graph.program import COLUMN, PARAMETERS, ROW, stored_as
from pm_shuffle.permutation.graph.rules import row_sums
from pm_shuffle.permutation.graph.tracing import Feature, Trace

Point = Mapping[str, np.ndarray]


class Scorer:
    """Parameter values -> a `Likelihood` for the kernels, and the prior's gamma.

    Raises RowsInteract unless the terms are a sum over rows.
    """

    def __init__(
        self,
        trace: Trace,
        terms: Sequence[TensorVariable],
        gamma: TensorVariable,
        columns: int,
        mode: Any = None,
    ) -> None:
        linked = [term for term in terms if trace.rows(term)]
        parts = [
            row_sums(trace, term, range(term.ndim)).item() for term in linked + trace.constraints
        ]
        self.program, self.result = trace.program, trace.program.let(" + ".join(parts) or "0.0")
        self.n, self.columns, self.widths = trace.n, columns, trace.widths
        self.name, self.is_matching = trace.pairing.name, trace.is_matching
        # PyTensor's Numba code divides by multiplying, which can round to the other side of a step.
        self.reciprocals = uses_fast_math(mode)

        features = list(trace.features.values())
        narrow = any(each.variable.dtype == "float32" for each in features)
        narrow |= any(each.startswith("np.float32(") for each in self.program.names)
        self.precision = "float32" if narrow else "float64"
        self.constants = [each for each in features if isinstance(each.variable, Constant)]
        self.features = [each for each in features if not isinstance(each.variable, Constant)]
        self.function = PointFunction(
            [each.variable for each in self.features] + [gamma], mode, checks=False
        )
        self._allocate()

    def _allocate(self) -> None:
        # Only n columns fit through the model's graph at once.
        chunks = -(-self.columns // self.n)
        columns = np.arange(chunks * self.n, dtype=np.int32).clip(max=self.columns - 1)
        self.chunks = columns.reshape(chunks, self.n)
        self.tables = {
            ROW: np.zeros((self.n, self.widths[ROW])),
            COLUMN: np.zeros((len(columns), self.widths[COLUMN])),
            PARAMETERS: np.zeros((1, self.widths[PARAMETERS])),
        }
        for feature in self.constants:
            self._fill(feature, feature.variable.data, 0)
        self.likelihood = Likelihood(
            self.program.compile(self.result, self.widths, self.reciprocals),
            self.tables[ROW],
            self.tables[COLUMN][: self.columns],
            self.tables[PARAMETERS][0],
        )

    def _fill(self, feature: Feature, value: np.ndarray, first_row: int) -> None:
        if feature.axis:
            value = np.moveaxis(value, feature.axis, 0)
        value = value.reshape(-1, feature.size)
        places = slice(feature.offset, feature.offset + feature.size)
        table = self.tables[feature.table].view(stored_as(feature.variable.dtype))
        table[first_row : first_row + len(value), places] = value

    def __call__(self, point: Point) -> tuple[Likelihood, np.ndarray]:
        """The likelihood's tables are overwritten by the next call."""
        for chunk, columns in enumerate(self.chunks):
            *values, gamma = self.function({**point, self.name: columns})
            for feature, value in zip(self.features, values, strict=True):
                if chunk == 0 or feature.table == COLUMN:
                    self._fill(feature, value, chunk * self.n)
        return self.likelihood, gamma.copy()

    def __getstate__(self) -> dict[str, Any]:
        """An address means nothing in another process."""
        return {k: v for k, v in vars(self).items() if k not in ("likelihood", "tables", "chunks")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._allocate()


class PointFunction:
    """A compiled function of a point, whose results the next call may overwrite."""

    def __init__(self, outputs: Sequence[Variable], mode: Any = None, checks: bool = True) -> None:
        """With `checks`, a parameter out of range makes its `logp` −inf."""
        rewrite = (
            "local_check_parameter_to_ninf_switch" if checks else "local_remove_check_parameter"
        )
        outputs = _share_data(without_dims(outputs))
        inputs = list(explicit_graph_inputs(outputs))
        self.names = [each.name for each in inputs]
        self.function = pytensor.function(
            [pytensor.In(each, borrow=True) for each in inputs],
            [pytensor.Out(pt.as_tensor(each), borrow=True) for each in outputs],
            mode=get_mode(mode).including(rewrite),
            trust_input=True,
        )

    def __call__(self, point: Point) -> list[np.ndarray]:
        return self.function(*[np.asarray(point[name]) for name in self.names])


def _share_data(outputs: Sequence[TensorVariable]) -> list[TensorVariable]:
    """Make large constants inputs, so that the compiled graph is cached for any data."""
    replacements = {
        each: pytensor.shared(each.data, shape=each.type.shape, borrow=True)
        for each in ancestors(outputs)
        if isinstance(each, Constant) and isinstance(each.data, np.ndarray) and each.data.size > 200
    }
    return clone_replace(list(outputs), replacements)


def without_dims(outputs: Sequence[Any]) -> list[TensorVariable]:
    """Write the named axes of `pymc.dims` as plain tensor operations."""
    outputs = [each.values if hasattr(each.type, "dims") else each for each in outputs]
    if not any(hasattr(each.type, "dims") for each in ancestors(outputs)):
        return outputs
    return list(rewrite_graph(clone_replace(outputs), include=("lower_xtensor",)))
