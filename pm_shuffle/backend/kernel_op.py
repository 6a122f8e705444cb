"""PyTensor Ops that run a Numba kernel, the same one under every back end."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numba import njit
from pytensor.gradient import DisconnectedType, grad_undefined
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op

from pm_shuffle.backend.compat import register_funcify_default_op_cache_key
from pm_shuffle.backend.jit import source_key


class KernelOp(Op):
    """An Op defined by one function that both Python and Numba can run.

    Its compiled code is cached by its `__props__`, and by the source that its module can reach.
    """

    def kernel(self) -> Callable[..., Any]:
        """Return the function from the inputs to the output, or to a tuple of outputs."""
        raise NotImplementedError

    def source_module(self) -> str:
        return type(self).__module__

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: list[list[Any]]) -> None:
        results = self.kernel()(*inputs)
        for output, result in zip(outputs, results if len(outputs) > 1 else [results], strict=True):
            output[0] = np.asarray(result)


class ScalarKernelOp(KernelOp):
    """A kernel that returns a number, and then its gradient in each of the leading inputs."""

    n_parameters: int

    def make_node(self, *inputs: Variable) -> Apply:
        gradients = [value.type() for value in inputs[: self.n_parameters]]
        return Apply(self, list(inputs), [pt.dscalar(), *gradients])

    def infer_shape(self, *args: Any) -> list[Any]:
        return [(), *args[-1][: self.n_parameters]]

    def pullback(self, inputs: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
        if not all(isinstance(each.type, DisconnectedType) for each in cotangents[1:]):
            raise NotImplementedError(f"{type(self).__name__} has no second derivative.")
        rest = range(self.n_parameters, len(inputs))
        undefined = [grad_undefined(self, index, inputs[index]) for index in rest]
        return [cotangents[0] * gradient for gradient in outputs[1:]] + undefined

    L_op = pullback


@register_funcify_default_op_cache_key(KernelOp)
def _compile_kernel(op: KernelOp, **kwargs: Any) -> tuple[Callable[..., Any], int]:
    return njit(op.kernel()), int(source_key(op.source_module()), 16)
