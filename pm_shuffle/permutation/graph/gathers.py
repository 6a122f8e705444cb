"""Where a pairing indexes an array: keep that inside the array, and make it fast."""

from collections.abc import Iterator
from typing import NamedTuple

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.compile.ops import ViewOp
from pytensor.graph import Apply, FunctionGraph, Variable, node_rewriter
from pytensor.graph.rewriting.basic import in2out
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorVariable
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot
from pytensor.tensor.rewriting.basic import register_canonicalize
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import Subtensor

from pm_shuffle.backend.compat import GATHERS
from pm_shuffle.permutation.graph.indexing import indices_of, is_all

_KEEP_VALUES = (*GATHERS, Subtensor, DimShuffle, Reshape, SpecifyShape, ViewOp, CheckAndRaise)
_NEW_ROWS = (
    "A pairing indexes an array that is not as long as the file that it was made for. New rows "
    "have no pairing, so pm.set_data cannot put them here. To predict for them, write the outcome "
    "model again without the pairing, with pm.Flat parameters of the same names, and call "
    "pm.sample_posterior_predictive(idata, var_names=[...]) in that model."
)


class Gather(NamedTuple):
    """One axis of an array, which an index reads at some of a pairing's values."""

    axis: int
    places: TensorVariable
    pairing: TensorVariable


def _origin(index: Variable) -> Variable:
    """The variable whose values an index holds, whatever it did to their order and type."""
    while (node := index.owner) and (
        isinstance(node.op, _KEEP_VALUES)
        or isinstance(getattr(node.op, "scalar_op", None), ps.Cast | ps.Identity)
    ):
        index = node.inputs[0]
    return index


def mark_pairing(variable: Variable, columns: int) -> None:
    """Note how long an array it may index. A tag lasts through PyMC's copies of a graph."""
    _origin(variable).tag.pairing_columns = columns


def pairing_gathers(node: Apply) -> Iterator[Gather]:
    indices = indices_of(node.op, node.inputs[1:]) if isinstance(node.op, GATHERS) else []
    axis = 0
    for index in (each for each in indices if each is not None):
        is_tensor = isinstance(index, Variable)
        is_mask = is_tensor and index.dtype == "bool"
        if is_tensor and not is_mask and hasattr(_origin(index).tag, "pairing_columns"):
            yield Gather(axis, index, _origin(index))
        axis += index.ndim if is_mask else 1


@node_rewriter(list(GATHERS))
def check_length(graph: FunctionGraph, node: Apply) -> list[TensorVariable] | None:
    """PyMC 6 reads past the end of an array without a word, and neither line minds a long one."""
    source, inputs = node.inputs[0], node.inputs
    for axis, places, pairing in pairing_gathers(node):
        if source.type.shape[axis] != (columns := pairing.tag.pairing_columns):
            checked = CheckAndRaise(ValueError, _NEW_ROWS)(
                places, pt.eq(source.shape[axis], columns)
            )
            inputs = [inputs[0], *(checked if each is places else each for each in inputs[1:])]
    return None if inputs is node.inputs else node.op.make_node(*inputs).outputs


# Once, and before any other rewrite can disguise the gather.
optdb.register(
    "pm_shuffle_check_length",
    in2out(check_length, ignore_newtrees=True),
    "fast_run",
    "fast_compile",
    position=-1,
)


@register_canonicalize
@node_rewriter([Dot, Blockwise])
def gather_after_product(graph: FunctionGraph, node: Apply) -> list[TensorVariable] | None:
    """X[perm] @ beta -> (X @ beta)[perm], which copies a vector in place of the matrix."""
    gather = node.inputs[0].owner
    # With several columns, PyTensor 3 would undo it, and the two would never stop.
    one_column = node.outputs[0].type.shape[1:] == (1,)
    if not isinstance(getattr(node.op, "core_op", node.op), Dot) or not one_column:
        return None
    found = next(pairing_gathers(gather), None) if gather else None
    if found is None or (found.axis, found.places.ndim, gather.inputs[0].ndim) != (0, 1, 2):
        return None
    if not all(map(is_all, indices_of(gather.op, gather.inputs[1:])[1:])):
        return None
    return [node.op(gather.inputs[0], node.inputs[1]).squeeze(1)[found.places][:, None]]
