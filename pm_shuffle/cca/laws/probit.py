"""The chance that a standard normal residual falls between an answer's two cutpoints."""

import math

import numpy as np

from pm_shuffle.backend.jit import jit

# Beyond this many standard deviations, tails are scaled so that they cannot underflow.
_FAR = 25.0


@jit(inline="always")
def _tail(z: float, shift: float) -> tuple[float, float]:
    """Return Φ(−|z|) and φ(z), both times exp(shift)."""
    z = abs(z)
    if z == np.inf:
        return 0.0, 0.0
    density = math.exp(shift - 0.5 * z * z) * (1 / math.sqrt(2 * math.pi))
    if shift == 0.0:
        return 0.5 * math.erfc(z * math.sqrt(0.5)), density
    x = 1 / (z * z)
    series = 1 - x * (1 - 3 * x * (1 - 5 * x * (1 - 7 * x * (1 - 9 * x * (1 - 11 * x)))))
    return density * series / z, density


@jit
def normal_interval(a: float, b: float) -> tuple[float, float, float, float, float, float, float]:
    """Describe the interval (a, b] of a standard normal variable, however far out it lies.

    Returns log(Φ(b) − Φ(a)) and its derivatives in a and b; then Φ(a) / Φ(b) and Φ(b); then
    the derivatives of log Φ at a and at b.
    """
    distance = max(a, -b)
    shift = 0.5 * distance * distance if distance > _FAR else 0.0
    tail_a, density_a = _tail(a, shift)
    tail_b, density_b = _tail(b, shift)
    scale = math.exp(-shift) if shift else 1.0
    if b <= 0:
        mass, cdf_a, cdf_b, top, unscale = tail_b - tail_a, tail_a, tail_b, tail_b * scale, 1.0
    else:
        cdf_a, cdf_b = (1 - tail_a * scale if a > 0 else tail_a), 1 - tail_b * scale
        mass, top, unscale = (tail_a - tail_b if a > 0 else cdf_b - cdf_a), cdf_b, scale
    inverse, inverse_b = 1 / mass, 1 / cdf_b
    return (
        math.log(mass) - shift,
        -density_a * inverse,
        density_b * inverse,
        cdf_a * inverse_b,
        top,
        density_a * unscale / cdf_a if cdf_a > 0 else 0.0,
        density_b * unscale * inverse_b,
    )


@jit(inline="always")
def answer_bounds(cutpoints: np.ndarray, item: int, code: int) -> tuple[float, float]:
    """Return the cutpoints on both sides of an answer. They coincide if it is impossible."""
    n_cutpoints = cutpoints.shape[1]
    if code < -1 or code > n_cutpoints:
        return np.inf, np.inf
    lower = cutpoints[item, code - 1] if code > 0 else -np.inf
    return lower, cutpoints[item, code] if 0 <= code < n_cutpoints else np.inf


@jit(inline="always")
def predict(
    loadings: np.ndarray, slope: np.ndarray, latent: np.ndarray, row: int, predictor: np.ndarray
) -> None:
    """Fill in each item's sum of slope × factor for one row."""
    for item in range(len(predictor)):
        predictor[item] = slope[item] * latent[row, loadings[1, item]]
    for at in range(len(predictor), len(slope)):
        predictor[loadings[0, at]] += slope[at] * latent[row, loadings[1, at]]
