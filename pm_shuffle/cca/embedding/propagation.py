"""The factors' posterior under normal residuals, by expectation propagation.

Each answer says that one linear function of a normal state lies in an interval. The state
holds the factors and the residuals of items with an edge; other residuals are integrated out.
"""

import math

import numpy as np

from pm_shuffle.backend.jit import jit
from pm_shuffle.cca.laws.probit import answer_bounds, normal_interval

_MAX_SWEEPS = 50
# In units of the factors' prior standard deviation.
_TOLERANCE = 0.003


@jit(fastmath={"contract"})
def propagate(
    codes: np.ndarray,
    loadings: np.ndarray,
    residual_place: np.ndarray,
    prior: np.ndarray,
    slope: np.ndarray,
    cutpoints: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the factors' posterior mean and covariance for each row.

    ``prior`` is the state's covariance. ``residual_place`` is the place in the state of each
    item's residual, or −1.
    """
    n_factors, size = loadings[1].max() + 1, len(prior)
    means = np.empty((len(codes), n_factors))
    covariances = np.empty((len(codes), n_factors, n_factors))
    along, n_items = np.empty(size), len(cutpoints)
    # Each item's loadings, as a range in `order`.
    order, ends = np.empty(len(slope), dtype=np.int64), np.zeros(n_items + 1, dtype=np.int64)
    for item in range(n_items):
        ends[item + 1] = ends[item]
        for at in range(len(slope)):
            if loadings[0, at] == item:
                order[ends[item + 1]] = at
                ends[item + 1] += 1
    for row in range(len(codes)):
        mean, covariance, sites = np.zeros(size), prior.copy(), np.zeros((n_items, 2))
        for _ in range(_MAX_SWEEPS):
            means[row] = mean[:n_factors]
            for item in range(n_items):
                if codes[row, item] < 0:
                    continue
                place = residual_place[item]
                own = 1.0 if place >= 0 else 0.0
                centre = own * mean[place]
                for k in range(size):
                    along[k] = own * covariance[place, k]
                for at in range(ends[item], ends[item + 1]):
                    weight, factor = slope[order[at]], loadings[1, order[at]]
                    centre += weight * mean[factor]
                    for k in range(size):
                        along[k] += weight * covariance[factor, k]
                variance = own * along[place]
                for at in range(ends[item], ends[item + 1]):
                    variance += slope[order[at]] * along[loadings[1, order[at]]]
                bounds = answer_bounds(cutpoints, item, codes[row, item])
                shift, shrink = update_site(sites, item, centre, variance, 1 - own, bounds)
                for k in range(size):
                    mean[k] += shift * along[k]
                    scale = shrink * along[k]
                    for m in range(size):
                        covariance[k, m] -= scale * along[m]
            if np.abs(means[row] - mean[:n_factors]).max() < _TOLERANCE:
                break
        means[row], covariances[row] = mean[:n_factors], covariance[:n_factors, :n_factors]
    return means, covariances


@jit(inline="always")
def update_site(
    sites: np.ndarray,
    item: int,
    centre: float,
    variance: float,
    noise: float,
    bounds: tuple[float, float],
) -> tuple[float, float]:
    """Refit one answer's normal stand-in, and return the rank-one change of the state."""
    precision, pull = sites[item, 0], sites[item, 1]
    outer_variance = variance / (1 - precision * variance)
    outer_centre = centre + outer_variance * (precision * centre - pull)
    spread = math.sqrt(outer_variance + noise)
    first, bend = interval_expansion(
        (bounds[0] - outer_centre) / spread, (bounds[1] - outer_centre) / spread
    )
    first, bend = first / spread, bend / spread**2
    gain = 1 / (1 - bend * outer_variance)
    sites[item, 0], sites[item, 1] = bend * gain, (first + bend * outer_centre) * gain
    more = sites[item, 0] - precision
    damping = 1 / (1 + more * variance)
    return (sites[item, 1] - pull - more * centre) * damping, more * damping


@jit
def interval_expansion(lower: float, upper: float) -> tuple[float, float]:
    """Return the slope and minus the curvature of log(Φ(upper − t) − Φ(lower − t)) at t = 0."""
    _, by_lower, by_upper, _, _, _, _ = normal_interval(lower, upper)
    first = -(by_lower + by_upper)
    ends = (lower * by_lower if by_lower else 0.0) + (upper * by_upper if by_upper else 0.0)
    return first, min(max(first * first + ends, 0.0), 1 - 1e-7)
