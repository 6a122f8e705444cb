"""The exact log probability of rows of answers, as a PyTensor Op."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numba.extending import register_jitable
from pytensor.gradient import grad_undefined
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.graph.traversal import ancestors
from pytensor.tensor.rewriting.basic import register_specialize

from pm_shuffle.backend.kernel_op import KernelOp
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.laws.elimination import Circuit, plan_circuit
from pm_shuffle.cca.laws.exact import exact_logp


@register_jitable
def _evaluate(inputs: tuple[np.ndarray, ...], weights: np.ndarray, circuit: Circuit) -> Any:
    """Copy the inputs to one layout, so that the kernel is compiled only once."""
    answers, latent, slope, cutpoints, dependence = inputs
    rows = (
        answers.copy().reshape(-1, answers.shape[-1]),
        latent.copy().reshape(-1, latent.shape[-1]),
    )
    shared = slope.copy(), cutpoints.copy(), dependence.copy()
    result = exact_logp(*(rows + shared), weights, circuit)
    return result[0].reshape(answers.shape[:-1]), result


class _GraphOp(KernelOp):
    __props__ = ("graph",)

    def __init__(self, graph: ItemGraph) -> None:
        self.graph = graph

    def __str__(self) -> str:
        return type(self).__name__


class ExactLogp(_GraphOp):
    """log P(answers | latent), row by row.

    The inputs are answers, latent, slope, cutpoints and dependence. The first two may have
    leading axes of rows, which must be the same.
    """

    gufunc_signature = "(p),(f),(l),(p,k),(e)->()"

    def make_node(self, answers: Any, *parameters: Any) -> Apply:
        inputs = [pt.cast(answers, "int32"), *(pt.cast(value, "float64") for value in parameters)]
        return Apply(self, inputs, [pt.tensor(dtype="float64", shape=inputs[0].type.shape[:-1])])

    def infer_shape(self, *args: Any) -> list[Any]:
        return [args[-1][0][:-1]]

    def kernel(self) -> Callable[..., Any]:
        circuit = plan_circuit(self.graph)

        def row_logp(*inputs: Any) -> Any:
            return _evaluate(inputs, np.empty(0), circuit)[0]

        return row_logp

    def pullback(self, inputs: list[Variable], _: Any, cotangents: list[Variable]) -> list[Any]:
        gradients = ExactGradient(self.graph)(*inputs, *cotangents)[1:]
        return [grad_undefined(self, 0, inputs[0]), *gradients]

    L_op = pullback


class ExactGradient(_GraphOp):
    """`ExactLogp` and, from the same pass, the gradient of a weighted sum of its rows."""

    def make_node(self, *inputs: Variable) -> Apply:
        logp = ExactLogp(self.graph)(*inputs[:-1])
        outputs = [value.type() for value in (logp, *inputs[1:-1])]
        return Apply(self, [*inputs[:-1], pt.cast(inputs[-1], "float64")], outputs)

    def infer_shape(self, *args: Any) -> list[Any]:
        shapes = args[-1]
        return [shapes[0][:-1], *shapes[1:-1]]

    def kernel(self) -> Callable[..., Any]:
        circuit = plan_circuit(self.graph)

        def row_gradient(*inputs: Any) -> Any:
            logp, result = _evaluate(inputs[:5], np.asarray(inputs[5]).flatten(), circuit)
            return logp, result[1].reshape(inputs[1].shape), result[2], result[3], result[4]

        return row_gradient


@register_specialize
@node_rewriter([ExactLogp])
def share_pass_with_gradient(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Take the log probability from the gradient's pass, where a graph needs both."""
    for client, _ in fgraph.clients[node.inputs[1]]:
        if (
            client.op == ExactGradient(node.op.graph)
            and client.inputs[:-1] == node.inputs
            and node.outputs[0] not in ancestors(client.inputs[-1:])
        ):
            return client.outputs[:1]
    return None
