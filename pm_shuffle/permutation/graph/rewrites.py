"""Graph rewrites that make users' natural spellings fast."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor import shared
from pytensor.graph import Apply, Constant, FunctionGraph, Variable, node_rewriter
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot
from pytensor.tensor.rewriting.basic import register_canonicalize

from pm_shuffle.backend.compat import GATHERS
from pm_shuffle.permutation.graph.indexing import indices_of, is_all
from pm_shuffle.permutation.graph.ops import PairingScore


def _is_pairing(graph: FunctionGraph, variable: Variable) -> bool:
    """Whether one of our priors scores it, so that other people's graphs are left alone."""
    return any(
        isinstance(node.op, PairingScore)
        or (isinstance(node.op, DimShuffle) and _is_pairing(graph, node.outputs[0]))
        for node, _ in graph.clients[variable]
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
    if gather is None or not isinstance(gather.op, GATHERS) or gather.inputs[0].ndim != 2:
        return None
    pairing, *rest = indices_of(gather.op, gather.inputs[1:])
    if not all(map(is_all, rest)) or pairing is None or isinstance(pairing, slice):
        return None
    if pairing.ndim != 1 or not _is_pairing(graph, pairing):
        return None
    return [node.op(gather.inputs[0], node.inputs[1]).squeeze(1)[pairing][:, None]]


def without_dims(outputs: Sequence[Any]) -> list[TensorVariable]:
    """Write the named axes of `pymc.dims` as plain tensor operations."""
    outputs = [each.values if hasattr(each.type, "dims") else each for each in outputs]
    if not any(hasattr(each.type, "dims") for each in ancestors(outputs)):
        return outputs
    return list(rewrite_graph(clone_replace(outputs), include=("lower_xtensor",)))


def share_data(outputs: Sequence[TensorVariable]) -> list[TensorVariable]:
    """Make large constants inputs, so that the compiled graph is cached for any data."""
    replacements = {
        each: shared(each.data, shape=each.type.shape, borrow=True)
        for each in ancestors(outputs)
        if isinstance(each, Constant) and isinstance(each.data, np.ndarray) and each.data.size > 200
    }
    return clone_replace(list(outputs), replacements)
