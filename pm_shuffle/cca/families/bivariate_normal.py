"""The normal and bivariate normal distribution functions, for compiled code.

The bivariate function integrates the density over the correlation, from 0 or, for a strong
correlation, from ±1 after taking out the singular part (Drezner and Wesolowsky's method,
with Genz's refinements). Its absolute error is near 1e-15.
"""

import math

import numpy as np

from pm_shuffle.backend.jit import jit

_SIZES = (6, 12, 20)
_NODES, _WEIGHTS = np.hstack([np.polynomial.legendre.leggauss(size) for size in _SIZES])
_NODES, _WEIGHTS = (_NODES + 1) / 2, _WEIGHTS / 2


@jit
def normal_cdf(z: float) -> float:
    """Return Φ(z)."""
    return 0.5 * math.erfc(-z * math.sqrt(0.5))


@jit
def normal_pdf(z: float) -> float:
    """Return φ(z)."""
    return math.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)


@jit
def bivariate_normal_cdf(h: float, k: float, rho: float) -> float:
    """Return P(X ≤ h, Y ≤ k) for standard normals of correlation rho, at finite h and k."""
    strength = abs(rho)
    start, stop = (0, 6) if strength < 0.3 else (6, 18) if strength < 0.75 else (18, 38)
    total = 0.0
    if strength < 0.925:
        angle = math.asin(rho)
        for node in range(start, stop):
            sine = math.sin(angle * _NODES[node])
            exponent = (sine * h * k - (h * h + k * k) / 2) / (1 - sine * sine)
            total += _WEIGHTS[node] * math.exp(exponent)
        return normal_cdf(h) * normal_cdf(k) + total * angle / (2 * math.pi)

    if rho < 0:
        k = -k
    product, gap, room = h * k, (h - k) ** 2, (1 - strength) * (1 + strength)
    if room > 0 and product > -100:
        reach = math.sqrt(room)
        c, d = (4 - product) / 8, (12 - product) / 16
        series = c * (1 - d * gap / 5) / 3
        total = reach * math.exp(-(gap / room + product) / 2)
        total *= 1 - (gap - room) * series + c * d * room * room / 5
        tail = math.sqrt(2 * math.pi * gap) * normal_cdf(-math.sqrt(gap / room))
        total -= math.exp(-product / 2) * tail * (1 - gap * series)
        for node in range(start, stop):
            square = (reach * _NODES[node]) ** 2
            root = math.sqrt(1 - square)
            exact = math.exp(-gap / (2 * square) - product / (1 + root)) / root
            taken = math.exp(-(gap / square + product) / 2) * (1 + c * square * (1 + d * square))
            total += reach * _WEIGHTS[node] * (exact - taken)
    value = normal_cdf(min(h, k)) - total / (2 * math.pi)
    return value if rho > 0 else normal_cdf(h) - value
