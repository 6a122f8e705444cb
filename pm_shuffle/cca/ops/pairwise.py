"""The pairwise log likelihoods as PyTensor Ops."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.tensor.rewriting.basic import register_canonicalize, register_useless

from pm_shuffle.backend.kernel_op import KernelOp, ScalarKernelOp
from pm_shuffle.cca.laws.parameters import Parameters
from pm_shuffle.cca.pairs.likelihood import calibrated_loglik, composite_loglik

_NO_POINTWISE = (
    "PairwiseCCA has no pointwise log likelihood: it is built from tables of pairs, not from a "
    "density for each row, so LOO and WAIC would mean nothing. Use posterior predictive checks, "
    "or StructuredCCA, whose pointwise log likelihood is each row's given its factors."
)


class PairwiseLogp(ScalarKernelOp):
    """The log likelihood of corr, slope, cutpoints and dependence, given the pairs' arrays."""

    __props__ = ("calibrated",)
    n_parameters = 4

    def __init__(self, calibrated: bool) -> None:
        self.calibrated = calibrated

    def kernel(self) -> Callable[..., Any]:
        loglik = calibrated_loglik if self.calibrated else composite_loglik

        def pairwise_logp(
            corr: Any, slope: Any, cutpoints: Any, dependence: Any, *data: Any
        ) -> Any:
            if len(slope) != data[0].shape[1] or len(cutpoints) != data[0][0].max() + 1:
                raise ValueError("slope and cutpoints need one entry for each item.")
            # Copies have one layout, so that the likelihood is compiled only once.
            parameters = Parameters(corr.copy(), slope.copy(), cutpoints.copy(), dependence.copy())
            value, by = loglik(parameters, *data)
            return np.asarray(value), by.corr, by.slope, by.cutpoints, by.dependence

        return pairwise_logp


class NotPointwise(KernelOp):
    """A total as a vector of one term, which may not be handed out alone.

    A model's log density has other terms, but its pointwise log likelihood is this Op's output.
    Only there does the Op survive `allow_sum`, and run.
    """

    __props__ = ()

    def make_node(self, total: Variable) -> Apply:
        return Apply(self, [total], [pt.dvector()])

    def infer_shape(self, *args: Any) -> list[Any]:
        return [(1,)]

    def kernel(self) -> Callable[..., Any]:
        def refuse(total: Any) -> Any:
            if total.size:
                raise ValueError(_NO_POINTWISE)
            return np.empty(1)

        return refuse

    def pullback(self, inputs: list[Variable], _: Any, cotangents: list[Any]) -> list[Any]:
        return [cotangents[0].sum()]

    L_op = pullback


@register_useless
@register_canonicalize("fast_compile")
@node_rewriter([NotPointwise])
def allow_sum(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Let the total through wherever it is only a part of the result."""
    return None if fgraph.outputs == node.outputs else [node.inputs[0][None]]
