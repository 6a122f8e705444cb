"""Every private name of a library that we use, and every difference between its versions.

PyMC 5 comes with PyTensor 2 and ArviZ 0; PyMC 6 with PyTensor 3 and ArviZ 1.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import arviz as az
import xarray as xr
from numba.core import cgutils
from pymc.distributions.distribution import _support_point as support_point_rule
from pymc.distributions.multivariate import LKJCorrRV
from pymc.logprob.abstract import _logprob as logprob_rule
from pytensor import config
from pytensor.compile import get_mode
from pytensor.graph import Apply, Op, Variable
from pytensor.link.numba import NumbaLinker
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import (
    numba_funcify_and_cache_key,
    numba_njit,
    register_funcify_default_op_cache_key,
)
from pytensor.link.numba.dispatch.random import numba_core_rv_funcify
from pytensor.tensor import subtensor
from pytensor.tensor.utils import _parse_gufunc_signature as parse_gufunc_signature
from xarray.core import indexing as xarray_indexing

__all__ = [
    "LKJCorrRV",
    "cgutils",
    "compile_numba_function_src",
    "logprob_rule",
    "numba_core_rv_funcify",
    "numba_funcify_and_cache_key",
    "numba_njit",
    "parse_gufunc_signature",
    "register_funcify_default_op_cache_key",
    "support_point_rule",
    "xarray_indexing",
]

NO_REFERENCE_COUNTS = {"_nrt": False}  # for `njit`, in code that allocates nothing
GATHERS = tuple(
    getattr(subtensor, name)
    for name in ("AdvancedSubtensor", "AdvancedSubtensor1")  # PyTensor 3 lacks the second
    if name in vars(subtensor)
)


def stamp_cache(dispatcher: Any, key: str) -> None:
    """Make Numba drop a function's cached code when `key` changes, not only its own file."""
    dispatcher._cache._cache_file._source_stamp = key


def competence(method: Any, variable: Variable, has_grad: bool) -> int:
    """How well a step class suits a variable, whichever of PyMC's two signatures it has."""
    return method._competence(variable, has_grad)[0]


def uses_fast_math(mode: Any) -> bool:
    """Whether PyTensor compiles with Numba, as version 3 does by default, and lets it reorder."""
    return isinstance(get_mode(mode).linker, NumbaLinker) and config.numba__fastmath


def raw_indices(op: Op, inputs: Sequence[Variable]) -> Sequence[Any]:
    """The index of an indexing Op, given its inputs after the indexed ones."""
    return subtensor.indices_from_subtensor(inputs, getattr(op, "idx_list", None))


def inner_graph(op: Op) -> Any:
    """An OpFromGraph's own graph, in a form that can be cloned."""
    return op.fgraph.unfreeze() if hasattr(op.fgraph, "unfreeze") else op.fgraph


def join_inputs(node: Apply) -> tuple[int, Sequence[Variable]]:
    """A Join's axis, which is an input in PyTensor 2, and its parts."""
    if hasattr(node.op, "axis"):
        return node.op.axis, node.inputs
    return int(node.inputs[0].eval(mode="FAST_COMPILE")), node.inputs[1:]


def groups_of(trace: Any) -> dict[str, xr.Dataset]:
    """The groups of a DataTree or an InferenceData."""
    if isinstance(trace, xr.DataTree):
        return {str(name): node.to_dataset() for name, node in trace.children.items()}
    if not hasattr(trace, "posterior"):
        raise ValueError(
            f"Expected a trace with a posterior, or an MCEM fit; got {type(trace).__name__}."
        )
    return {name: trace[name] for name in trace.groups()}


def from_groups(groups: Mapping[str, xr.Dataset]) -> Any:
    """The container that the installed ArviZ works with."""
    if az.__version__.startswith("0."):
        return az.InferenceData(**groups)
    return xr.DataTree.from_dict(groups)
