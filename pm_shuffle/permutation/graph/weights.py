"""Find survey weights: data by which whole rows of a log likelihood are multiplied."""

from collections.abc import Collection

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import Subtensor

from pm_shuffle.backend.compat import GATHERS
from pm_shuffle.permutation.graph.tracing import value_sources

_PRODUCTS = (ps.Mul, ps.TrueDiv, Dot)
_WRAPPERS = (Alloc, DimShuffle, SpecifyShape, Subtensor, ViewOp, *GATHERS)
_LINEAR = (*_PRODUCTS, *_WRAPPERS, ps.Add, ps.Sub, ps.Neg, ps.Identity)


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
    values = node.inputs[:1] if isinstance(op, _WRAPPERS) else node.inputs
    linked = [x for x in values if not is_data(x) and pairing in value_sources(x)]
    if len(linked) != 1:  # in y * eta − exp(eta), y is no weight
        return term

    def plain(x: TensorVariable) -> TensorVariable:
        if x is linked[0]:
            return without_weights(x, pairing, parameters)
        if isinstance(op, _PRODUCTS) and x.type.broadcastable.count(False) == 1 and is_data(x):
            return pt.ones_like(x)
        return x

    inputs = [plain(each) for each in node.inputs]
    return term if inputs == list(node.inputs) else node.op(*inputs)
