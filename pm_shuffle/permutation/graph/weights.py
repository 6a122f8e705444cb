"""Find survey weights: data by which whole rows of a log likelihood are multiplied."""

from collections.abc import Collection

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import SpecifyShape

from pm_shuffle.permutation.graph.tracing import value_sources

_PRODUCTS = (ps.Mul, ps.TrueDiv, Dot)
_LINEAR = (*_PRODUCTS, ps.Add, ps.Sub, ps.Neg, ps.Identity, DimShuffle, SpecifyShape, ViewOp)


def without_weights(
    term: TensorVariable, pairing: Variable, parameters: Collection[Variable]
) -> TensorVariable:
    """The term with ones for its weights, or the very same term if it has none."""

    def is_data(variable: Variable) -> bool:
        return set(parameters).isdisjoint(value_sources(variable))

    node = term.owner
    op = node and getattr(node.op, "scalar_op", getattr(node.op, "core_op", node.op))
    if not isinstance(op, _LINEAR):
        return term
    linked = [x for x in node.inputs if not is_data(x) and pairing in value_sources(x)]
    if len(linked) != 1:  # in y * eta − exp(eta), y is no weight
        return term

    def plain(x: TensorVariable) -> TensorVariable:
        if x is linked[0]:
            return without_weights(x, pairing, parameters)
        is_vector = x.type.broadcastable.count(False) == 1
        if isinstance(op, _PRODUCTS) and is_vector and is_data(x):
            return pt.ones_like(x)
        return x

    inputs = [plain(each) for each in node.inputs]
    return term if inputs == list(node.inputs) else node.op(*inputs)
