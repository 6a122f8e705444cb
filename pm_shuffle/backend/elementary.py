"""Elementary functions with no branch and no call, so that a loop over rows runs in vector lanes.

Each is a polynomial on a reduced range, good to a few units in the last place.
"""

import math

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import erfcx

from pm_shuffle.backend.jit import lanewise

_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_LEAST_EXPONENT = -708.0
_EXP = tuple(1 / math.factorial(power) for power in range(13, -1, -1))
_ATANH = tuple(2 / power for power in range(19, 0, -2))
_ROOT_HALF = np.float64(math.sqrt(0.5)).view(np.int64)
_PIVOT = 5.0


def _stretched_mills(q: np.ndarray) -> np.ndarray:
    z = _PIVOT * (1 + q) / (1 - q)
    return (z + _PIVOT) * math.sqrt(math.pi / 2) * erfcx(z / math.sqrt(2))


_MILLS = tuple(Chebyshev.interpolate(_stretched_mills, 21).convert(kind=Polynomial).coef[::-1])


@lanewise
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    """Take an even number of coefficients, the highest first, in two independent chains."""
    odd, even, square = coefficients[0], coefficients[1], x * x
    for index in range(2, len(coefficients), 2):
        odd = odd * square + coefficients[index]
        even = even * square + coefficients[index + 1]
    return odd * x + even


@lanewise
def exp(x: float) -> float:
    """For x up to 709. Where the result would be subnormal, it is zero."""
    inside = x if x > _LEAST_EXPONENT else _LEAST_EXPONENT
    power = np.rint(inside * (1 / math.log(2)))
    scale = np.int64((np.int32(power) + 1023) << 52).view(np.float64)
    value = _polynomial(_EXP, inside - power * _LN2_HIGH - power * _LN2_LOW) * scale
    return value if x > _LEAST_EXPONENT else 0.0


@lanewise
def log(x: float) -> float:
    """For finite x. Zero gives −∞."""
    bits = np.float64(x).view(np.int64)
    power = (bits - _ROOT_HALF) >> 52
    mantissa = np.int64(bits - (power << 52)).view(np.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    value = ratio * _polynomial(_ATANH, ratio * ratio) + np.int32(power) * math.log(2)
    return value if x > 0 else -np.inf


@lanewise
def mills_ratio(z: float) -> float:
    """Return Φ(−z) / φ(z), for z from 0 to ∞."""
    inverse = 1 / (z + _PIVOT)
    return _polynomial(_MILLS, 1 - 2 * _PIVOT * inverse) * inverse
