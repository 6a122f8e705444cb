"""Transforms that put a parameter on the scale of its standard error.

They change where a sampler starts and how it first steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.variable import TensorVariable

# How sharply a parameter of fixed sign bends away from zero.
_BEND = 6.0
# The "stretch" curve's slope in its tails. At zero it is 1.
_STRETCH = 3.0

# For each curve: the parameter as a function of a free number, the inverse of that function,
# and the logarithm of its derivative.
_CURVES: dict[str, Any] = {
    "logistic": (
        pt.sigmoid,
        lambda x: pt.log(x) - pt.log1p(-x),
        lambda u: -pt.softplus(u) - pt.softplus(-u),
    ),
    "tanh": (pt.tanh, pt.arctanh, lambda u: np.log(4) - pt.softplus(2 * u) - pt.softplus(-2 * u)),
    # Like sinh, which softens the steep side of a likelihood that levels off, but straight in
    # the end: under sinh itself, a normal prior's tails become walls, and trajectories diverge.
    "stretch": (
        lambda u: _STRETCH * pt.arcsinh(pt.sinh(u) / _STRETCH),
        lambda x: pt.arcsinh(_STRETCH * pt.sinh(x / _STRETCH)),
        lambda u: pt.log(pt.cosh(u)) - pt.log1p((pt.sinh(u) / _STRETCH) ** 2) / 2,
    ),
}


@dataclass(eq=False, repr=False)
class Rescaled(Transform):
    """The parameter is ``unit × curve(scale × u)``, for a free vector u.

    ``scale`` is a vector, or a matrix that also mixes the entries of u. Where ``sign`` is ±1,
    a softplus before the curve keeps the slope of that one of ``items`` on that side of zero.
    """

    name = "scaled"

    scale: np.ndarray
    curve: str
    unit: float = 1.0
    sign: np.ndarray | None = None
    items: Sequence[Any] = ()

    def _times(self, value: TensorVariable, scale: np.ndarray) -> TensorVariable:
        # A matrix product would need BLAS, which PyTensor from pip may lack and then warns of.
        return (value[..., None] * scale).sum(axis=-2) if self.scale.ndim > 1 else value * scale

    def _inner(self, value: TensorVariable) -> tuple[TensorVariable, Any]:
        inner, sign = self._times(value, self.scale), self.sign
        if sign is None:
            return inner, 0.0
        kept = sign * pt.softplus(_BEND * inner) / _BEND
        return pt.where(sign, kept, inner), -np.abs(sign) * pt.softplus(-_BEND * inner)

    def _checked(self, value: TensorVariable, index: int) -> TensorVariable:
        assert self.sign is not None
        refuse = CheckAndRaise(
            ValueError,
            f"The slope of item {self.items[index]!r} fixes its factor's direction, so its initial "
            f"value must be {'positive' if self.sign[index] > 0 else 'negative'}. Change the "
            "signs of that factor's slopes in initvals.",
        )
        return refuse(value, pt.all(self.sign[index] * value[..., index] > 0))

    def backward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        return self.unit * _CURVES[self.curve][0](self._inner(value)[0])

    def forward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        for index in np.flatnonzero(self.sign) if self.sign is not None and self.items else ():
            value = self._checked(value, int(index))
        inner = _CURVES[self.curve][1](value / self.unit)
        if self.sign is not None:
            freed = pt.log(pt.expm1(_BEND * self.sign * inner)) / _BEND
            inner = pt.where(self.sign, freed, inner)
        return self._times(
            inner, np.linalg.inv(self.scale) if self.scale.ndim > 1 else 1 / self.scale
        )

    def log_jac_det(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        inner, log_slope = self._inner(value)
        terms = np.log(self.unit) + log_slope + _CURVES[self.curve][2](inner)
        linear = (
            np.linalg.slogdet(self.scale)[1] if self.scale.ndim > 1 else np.log(self.scale).sum()
        )
        return terms.sum(axis=-1) + linear
