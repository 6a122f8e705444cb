"""The chance that a standard normal residual falls between an answer's two cutpoints."""

import math

import numpy as np

from pm_shuffle.backend.elementary import exp, log, mills_ratio
from pm_shuffle.backend.jit import jit, lanewise

_PEAK = 1 / math.sqrt(2 * math.pi)
# As good as infinite, and its square is still a number.
_FARTHEST = 1e100


@lanewise
def normal_interval(a: float, b: float) -> tuple[float, float, float, float, float, float, float]:
    """Describe the interval (a, b] of a standard normal variable, however far out it lies.

    Returns log(Φ(b) − Φ(a)) and its derivatives in a and b; then Φ(a) / Φ(b) and Φ(b); then
    the derivatives of log Φ at a and at b.
    """
    size_a, size_b = min(abs(a), _FARTHEST), min(abs(b), _FARTHEST)
    near, far = min(size_a, size_b), max(size_a, size_b)
    # An interval on one side of zero is measured in the unit `scale`, so it cannot underflow.
    is_low, is_high = b <= 0, a > 0
    shift = near * near / 2 if is_low | is_high else 0.0
    scale, fall = exp(-near * near / 2), exp((near - far) * (near + far) / 2)
    peak = _PEAK if is_low | is_high else _PEAK * scale
    density_a = peak if size_a <= size_b else peak * fall
    density_b = peak if size_b <= size_a else peak * fall
    tail_a, tail_b = density_a * mills_ratio(size_a), density_b * mills_ratio(size_b)

    unscale = scale if is_high else 1.0
    cdf_a = 1 - tail_a * scale if is_high else tail_a
    cdf_b = tail_b if is_low else 1 - tail_b * unscale
    mass = tail_a - tail_b if is_high else cdf_b - cdf_a
    inverse, inverse_b = 1 / mass, 1 / cdf_b
    return (
        log(mass) - shift,
        -density_a * inverse,
        density_b * inverse,
        cdf_a * inverse_b,
        cdf_b * scale if is_low else cdf_b,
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


@lanewise
def predict(
    loadings: np.ndarray, slope: np.ndarray, latent: np.ndarray, predictors: np.ndarray
) -> None:
    """Fill in each item's sum of slope × factor, in the first columns of items × rows."""
    predictors[:, : len(latent)] = 0.0
    for at in range(len(slope)):
        predictor, factor = predictors[loadings[0, at]], np.uint32(loadings[1, at])
        for t in range(len(latent)):
            predictor[t] += slope[at] * latent[t, factor]
