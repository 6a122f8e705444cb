"""The Frank copula, accurate for tiny rectangles and for a parameter at or near zero.

With g(x) = (1 − exp(−x)) / x, G(t) = t g(θt) and, for θ ≥ 0,

    E(u, v) = exp(−θu) G(v) + exp(−θv) G(1 − v),

the mass of [u₁, u₂] × [v₁, v₂] is log(1 + θz) / θ, where

    z = G(1) exp(−θ(u₁ + v₁)) G(u₂ − u₁) G(v₂ − v₁) / (E(u₁, v₁) E(u₂, v₂)).

No term is negative, so no digit is lost. A negative θ mirrors the second axis.
"""

import math

from pm_shuffle.backend.elementary import exp, log
from pm_shuffle.backend.jit import jit, lanewise

_SERIES_BELOW = 0.01


# A length t, with exp(−θt), g(θt) and g'(θt). Neighbouring rectangles share these.
Length = tuple[float, float, float, float]
# A place v on the second axis: the lengths v and 1 − v.
Place = tuple[Length, Length]

ZERO = (0.0, 1.0, 1.0, -0.5)


@lanewise
def length(t: float, theta: float) -> Length:
    """Describe the length t."""
    x = abs(theta) * t
    decay, inverse = exp(-x), 1 / x
    near_mean = 1 - x * (1 / 2 - x * (1 / 6 - x * (1 / 24 - x * (1 / 120 - x * (1 / 720)))))
    near_slope = -1 / 2 + x * (1 / 3 - x * (1 / 8 - x * (1 / 30 - x * (1 / 144 - x * (1 / 840)))))
    mean = near_mean if x < _SERIES_BELOW else (1 - decay) * inverse
    return t, decay, mean, near_slope if x < _SERIES_BELOW else (decay - mean) * inverse


@lanewise
def _corner(first: Length, second: Place, theta: float) -> tuple[float, ...]:
    """Return exp(−θ(u + v)), 1 / E(u, v), and the derivatives of log E in u, v and θ."""
    u, decay_u, mean_u, _ = first
    (v, decay_v, mean_v, slope_v), (rest, _, mean_rest, slope_rest) = second
    below, above = decay_u * v * mean_v, decay_v * rest * mean_rest
    inverse = 1 / (below + above)
    by_theta = decay_u * v * v * slope_v + decay_v * rest * rest * slope_rest
    return (
        decay_u * decay_v,
        inverse,
        -theta * below * inverse,
        -theta * decay_v * u * mean_u * inverse,
        (by_theta - u * below - v * above) * inverse,
    )


@lanewise
def mean_density(
    across: tuple[Length, Length, Length],
    up: tuple[Place, Place, Length],
    whole: Length,
    theta: float,
) -> tuple[float, ...]:
    """Return a rectangle's mass over its area, and the derivatives of the logarithm of that.

    Each side is given by its two ends and its length. The derivatives are in u₁, u₂, v₁, v₂, θ.
    They keep their relative accuracy however small the rectangle is, down to a line or a point.
    """
    u1, u2, (width, _, mean_u, slope_u) = across
    v1, v2, (height, _, mean_v, slope_v) = up
    mean_all, slope_all = whole[2:]
    mirrored = theta < 0
    if mirrored:
        v1, v2, theta = (v2[1], v2[0]), (v1[1], v1[0]), -theta
    decay, inverse1, e1_u, e1_v, e1_theta = _corner(u1, v1, theta)
    _, inverse2, e2_u, e2_v, e2_theta = _corner(u2, v2, theta)
    first_order = decay * inverse1 * inverse2 * mean_all * mean_u * mean_v
    slope_u, slope_v = slope_u / mean_u, slope_v / mean_v

    # log(1 + w) / w, and the derivative of its logarithm.
    w = theta * width * height * first_order
    is_small, inverse = w < 1e-3, 1 / w
    near_damping = 1 - w * (1 / 2 - w * (1 / 3 - w * (1 / 4 - w * (1 / 5))))
    near_bend = -1 / 2 + w * (5 / 12 - w * (3 / 8 - w * (251 / 720)))
    damping = near_damping if is_small else log(1 + w) * inverse
    gain = 1 / ((1 + w) * damping)
    bend = near_bend if is_small else (gain - 1) * inverse
    bend *= first_order

    by_width = theta * (gain * slope_u + bend * height)
    by_height = theta * (gain * slope_v + bend * width)
    by_u1, by_u2 = -gain * (theta + e1_u) - by_width, by_width - gain * e2_u
    by_v1, by_v2 = -gain * (theta + e1_v) - by_height, by_height - gain * e2_v
    of_lengths = slope_all / mean_all + width * slope_u + height * slope_v
    by_theta = bend * width * height + gain * (of_lengths - u1[0] - v1[0][0] - e1_theta - e2_theta)
    if mirrored:
        by_v1, by_v2, by_theta = -by_v2, -by_v1, -by_theta
    return first_order * damping, by_u1, by_u2, by_v1, by_v2, by_theta


@jit
def frank_cdf(u: float, v: float, theta: float) -> tuple[float, float, float, float]:
    """Return C(u, v; θ) and its derivatives in u, v and θ."""
    whole, width, height = length(1.0, theta), length(u, theta), length(v, theta)
    up = (ZERO, whole), (height, length(1 - v, theta)), height
    density, _, by_u, _, by_v, by_theta = mean_density((ZERO, width, width), up, whole, theta)
    value = u * v * density
    return value, v * density + value * by_u, u * density + value * by_v, value * by_theta


@jit
def frank_partner(u: float, level: float, theta: float) -> float:
    """Return the quantile of V given U = u. A uniform ``level`` makes (u, V) a draw."""
    # Below 1e-100 the copula is independence to every digit, and 0 / 0 is avoided.
    strength = max(abs(theta), 1e-100)
    rest = (1 - level) * math.exp(-strength * u) + level * math.exp(-strength)
    v = min(math.log1p(-level * math.expm1(-strength) / rest) / strength, 1.0)
    return 1 - v if theta < 0 else v
