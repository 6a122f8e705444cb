"""The Ops behind the priors: a pairing's score, compiled kernels of gamma, and forward draws."""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor import shared
from pytensor.gradient import DisconnectedType
from pytensor.graph import Apply, Constant
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RandomVariable

from pm_shuffle.backend.compat import numba_core_rv_funcify, numba_njit
from pm_shuffle.backend.kernel_op import KernelOp
from pm_shuffle.permutation.core.scores import Scores, score_totals
from pm_shuffle.permutation.graph.gathers import mark_pairing
from pm_shuffle.permutation.graph.pairing_type import PairingType
from pm_shuffle.permutation.structures import Structure


def fixed_tensor(value: Any) -> TensorVariable:
    """A constant or, if Numba could not cache a graph that holds it, a shared variable."""
    array = np.asarray(value)
    if array.nbytes < 10**6:
        return pt.constant(array, dtype=array.dtype)
    return shared(array, borrow=True, shape=array.shape)


class PairingScore(KernelOp):
    """A matrix of pairings -> each one's total score by level, and whether it is allowed."""

    __props__ = ("levels",)

    def __init__(self, levels: int) -> None:
        self.levels = levels

    def make_node(self, pairings: TensorVariable, *scores: Any) -> Apply:
        count = pairings.type.shape[0]
        outputs = [
            pt.tensor(dtype="float64", shape=(count, self.levels)),
            pt.tensor(dtype="bool", shape=(count,)),
        ]
        return Apply(self, [pairings, *scores], outputs)

    def kernel(self) -> Callable:
        levels = self.levels

        def totals(pairings: np.ndarray, *parts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            indptr, indices, values, width, block, members, starts, inside, outside, level, end = (
                parts
            )
            scores = Scores(
                indptr, indices, values, width.item(), block, members, starts,
                inside.item(), outside.item(), level, end.item(),
            )  # fmt: skip
            return score_totals(np.ascontiguousarray(pairings), scores, levels)

        return totals

    def infer_shape(self, *args: Any) -> list[tuple[Any, ...]]:
        count = args[-1][0][0]
        return [(count, self.levels), (count,)]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False, False]] * len(node.inputs)


def pairing_score(pairings: TensorVariable, scores: Scores, levels: int) -> list[TensorVariable]:
    return PairingScore(levels)(pairings, *map(fixed_tensor, scores))


class Kernel(KernelOp):
    """A compiled function of a vector and constants that returns a value and its derivative.

    The value is one number or, if `elementwise`, one for each entry.
    """

    __props__ = ("name", "elementwise")

    def __init__(self, function: Callable, elementwise: bool) -> None:
        self.function, self.elementwise = function, elementwise
        self.name = f"{function.__module__}.{function.__name__}"

    def make_node(self, x: TensorVariable, *constants: Any) -> Apply:
        value = x.type() if self.elementwise else pt.tensor(dtype="float64", shape=(1,))
        return Apply(self, [x, *constants], [value, x.type()])

    def source_module(self) -> str:
        return self.function.__module__

    def kernel(self) -> Callable:
        function = self.function

        def call(x: np.ndarray, *constants: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return function(np.ascontiguousarray(x), *constants)

        return call

    def infer_shape(self, *args: Any) -> list[tuple[Any, ...]]:
        shape = args[-1][0]
        return [shape if self.elementwise else (1,), shape]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True, False]] + [[False, False]] * (len(node.inputs) - 1)

    def pullback(self, inputs: Sequence[Any], outputs: Sequence[Any], grads: Sequence[Any]) -> list:
        return [grads[0] * outputs[1], *(DisconnectedType()() for _ in inputs[1:])]

    L_op = pullback


def apply_kernel(
    function: Callable, x: TensorVariable, *constants: np.ndarray, elementwise: bool = False
) -> TensorVariable:
    """Evaluate at once if `x` is constant, so that no sampler has to compile the kernel."""
    if isinstance(x, Constant):
        return pt.constant(function(np.array(x.data), *constants)[0])
    return Kernel(function, elementwise)(x, *map(fixed_tensor, constants))[0]


class PairingRV(RandomVariable):
    """A draw from a structure, given gamma for each of its levels."""

    name = "pairing"
    signature = "(l)->(n)"
    dtype = "int32"
    __props__ = (*RandomVariable.__props__, "structure")
    _print_name = ("Pairing", "\\operatorname{Pairing}")

    def __init__(self, structure: Structure, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.structure = structure

    def make_node(self, *inputs: Any) -> Apply:
        node = super().make_node(*inputs)
        rng, drawn = (each.type for each in node.outputs)
        pairing = PairingType(drawn.dtype, drawn.shape)()
        mark_pairing(pairing, self.structure.columns)
        return Apply(self, node.inputs, [rng(), pairing])

    def _supp_shape_from_params(self, dist_params: Any, param_shapes: Any = None) -> tuple[int]:
        return (self.structure.n,)

    def rng_fn(self, rng: np.random.Generator, gamma: np.ndarray, size: Any) -> np.ndarray:
        if not np.isfinite(gamma).all():
            raise ValueError("`gamma` must be finite, and `mismatch_rate` between 0 and 1.")
        size = gamma.shape[:-1] if size is None else tuple(size)
        gamma = np.broadcast_to(gamma, (*size, gamma.shape[-1])).reshape(-1, gamma.shape[-1])
        if len(gamma) and (gamma == gamma[0]).all():
            drawn = self.structure.draw(rng, gamma[0].copy(), len(gamma))
        else:
            drawn = np.array([self.structure.draw(rng, each.copy(), 1) for each in gamma])
        return drawn.reshape(*size, self.structure.n)


@numba_core_rv_funcify.register(PairingRV)
def _draw_in_numba(op: PairingRV, node: Apply) -> tuple[Callable, None]:
    def from_seed(seed: int, gamma: np.ndarray) -> np.ndarray:
        return op.rng_fn(np.random.default_rng(seed), gamma, None)

    @numba_njit
    def draw(rng: np.random.Generator, gamma: np.ndarray) -> np.ndarray:
        seed = int(rng.random() * 2.0**53)
        with numba.objmode(drawn="int32[::1]"):
            drawn = from_seed(seed, gamma)
        return drawn

    return draw, None


def level_vector(gamma: TensorVariable) -> TensorVariable:
    """Undo the leading axes that a batch of pairings adds, keeping a constant recognisable."""
    if gamma.ndim == 1:
        return gamma
    inner = (
        gamma.owner.inputs[0] if gamma.owner and isinstance(gamma.owner.op, DimShuffle) else None
    )
    return inner if inner is not None and inner.ndim == 1 else gamma[(0,) * (gamma.ndim - 1)]


def pairing_op(variable: TensorVariable) -> PairingRV | None:
    op = variable.owner.op if variable.owner else None
    return op if isinstance(op, PairingRV) else None
