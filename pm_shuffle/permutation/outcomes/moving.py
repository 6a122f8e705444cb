"""Index what predicts an outcome with a pairing, but for the parts that stay with the outcome."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc import Model, SymbolicRandomVariable
from pytensor.compile.ops import ViewOp
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import Join, MakeVector
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.special import Softmax

from pm_shuffle.backend.compat import GATHERS, join_inputs
from pm_shuffle.permutation.outcomes.cox import CoxRV

BY_HAND = "Write the model with a pairing, and index the other file's covariates with it."


def is_distribution(variable: Variable) -> bool:
    return isinstance(variable.owner and variable.owner.op, RandomVariable | SymbolicRandomVariable)


class Shapes:
    """Of a model's expressions, at its initial point."""

    def __init__(self, model: Model) -> None:
        self.model = model

    @cached_property
    def point(self) -> dict[str, np.ndarray]:
        return self.model.initial_point(0)

    @pytensor.config.change_flags(mode="FAST_COMPILE")
    def __call__(self, variable: TensorVariable) -> tuple[int, ...]:
        if None not in variable.type.shape:
            return variable.type.shape
        [shape] = self.model.replace_rvs_by_values([variable.shape])
        options = {"inputs": self.model.value_vars, "on_unused_input": "ignore"}
        return tuple(self.model.compile_fn(shape, **options)(self.point).tolist())


class Mover:
    def __init__(self, model: Model, pairing: TensorVariable, kept: Collection[Variable]) -> None:
        self.model, self.pairing, self.kept = model, pairing, set(kept)
        self.shape, self.n = Shapes(model), pairing.owner.op.structure.n

    def inputs_of(self, law: Apply) -> list[Variable]:
        """A distribution's new inputs. Plain data, such as trials or limits, are the outcome's."""
        if not isinstance(law.op, CoxRV):
            return [self._parameter(x) for x in law.inputs]
        ratio, weight = law.op.dist_params(law)[:2]
        new = {ratio: self._parameter(ratio)}
        if self._has_rows(weight):  # deaths come from a register, and weights from the survey
            new[weight] = self._moved(weight)
        return [new.get(x, x) for x in law.inputs]

    def _parameter(self, variable: Variable) -> Variable:
        if not isinstance(variable, TensorVariable) or not self._uses(
            variable, self.model.free_RVs
        ):
            return variable
        if is_distribution(variable) and variable not in self.model.basic_RVs:  # as in a mixture
            return _rebuilt(variable, self.inputs_of(variable.owner))
        if self.n in (shape := self.shape(variable))[1:]:
            raise ValueError(
                f"A parameter of the outcome has shape {shape}, so its {self.n} rows are not just "
                f"its first axis. {BY_HAND}"
            )
        return self._moved(variable) if self._has_rows(variable) else variable

    def _uses(self, variable: Variable, sources: Collection[Variable]) -> bool:
        return not set(sources).isdisjoint(ancestors([variable]))

    def _has_rows(self, variable: TensorVariable) -> bool:
        return variable.ndim > 0 and self.shape(variable)[0] == self.n

    def _moved(self, variable: TensorVariable) -> TensorVariable:
        if not self._uses(variable, self.kept):
            return variable[self.pairing]
        if variable in self.kept or isinstance(variable.owner.op, GATHERS):  # as in effects[group]
            return variable
        node = variable.owner
        if isinstance(getattr(node.op, "core_op", node.op), Dot) and variable.ndim == 2:
            return self._product(node)
        if not _keeps_rows(node):
            raise ValueError(
                f"What `keep` names goes through {node.op}, which cannot be split. {BY_HAND}"
            )
        if isinstance(getattr(node.op, "scalar_op", None), ps.Mul) and self._is_kept_term(node):
            return variable
        return _rebuilt(variable, [self._moved(x) if self._has_rows(x) else x for x in node.inputs])

    def _is_kept_term(self, product: Apply) -> bool:
        """Whether it is a kept coefficient times its covariate."""
        coefficients = [x for x in self.kept if self._uses(x, self.model.free_RVs)]
        factors = [x for x in product.inputs if self._uses(x, coefficients)]
        if not all(map(self._has_rows, factors)):
            return True
        data = [x for x in product.inputs if isinstance(x, Constant) and self._has_rows(x)]
        if factors and any(np.ptp(1.0 * x.data, axis=0).any() for x in data):
            raise ValueError(
                "A term that `keep` names is multiplied by another covariate, as a group's slope "
                f"is, and that covariate could be from either file. {BY_HAND}"
            )
        return False

    def _product(self, node: Apply) -> TensorVariable:
        matrix, coefficients = node.inputs
        if not self._uses(coefficients, self.kept):
            return node.op(self._moved(matrix), coefficients)
        staying, moving = (self._only(coefficients, kept) for kept in (True, False))
        if not self._uses(moving, self.model.free_RVs):
            return node.outputs[0]
        return self._moved(node.op(matrix, moving)) + node.op(matrix, staying)

    def _only(self, coefficients: TensorVariable, kept: bool) -> TensorVariable:
        """Coefficients laid end to end, with zeros for all but the kept ones, or for those."""
        node, is_kept = coefficients.owner, self._uses(coefficients, self.kept)
        arranges = DimShuffle | Join | MakeVector | Reshape | SpecifyShape | ViewOp
        if is_kept and coefficients not in self.kept and isinstance(node.op, arranges):
            parts = [self._only(x, kept) if x.dtype.startswith("float") else x for x in node.inputs]
            return _rebuilt(coefficients, parts)
        zeros = pt.constant(np.zeros(self.shape(coefficients), coefficients.dtype))
        return coefficients if is_kept == kept else zeros


def _rebuilt(variable: Variable, inputs: list[Any]) -> TensorVariable:
    return variable.owner.op.make_node(*inputs).outputs[variable.index]


def _keeps_rows(node: Apply) -> bool:
    """Whether each row of its output comes from the same row of its inputs."""
    op = node.op
    if isinstance(op, DimShuffle):
        return op.new_order[0] == 0
    if isinstance(op, Join):
        return join_inputs(node)[0] % node.outputs[0].ndim > 0
    if isinstance(op, CAReduce | Softmax):
        return op.axis is not None and all(np.ravel(op.axis) % node.inputs[0].ndim)
    return isinstance(op, Elemwise | SpecifyShape | ViewOp)
