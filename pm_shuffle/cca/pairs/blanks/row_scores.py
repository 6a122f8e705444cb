"""Each row's score under a multivariate probit with any correlations, by expectation propagation.

With u and −A the slope and curvature of a row's log probability in its responses' means, its slope
in the correlation of items i and j is u_i u_j − A_ij (Price's theorem).
"""

import math

import numpy as np

from pm_shuffle.backend.jit import jit
from pm_shuffle.cca.embedding.propagation import update_site
from pm_shuffle.cca.laws.probit import answer_bounds, normal_interval

_MAX_SWEEPS = 50
# The largest move of a response's mean in the last sweep. The next would be far smaller.
_TOLERANCE = 0.02


@jit(fastmath={"contract"})
def _propagate(prior: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the responses' mean and covariance inside their bounds, and the normal stand-ins."""
    size, covariance = len(prior), prior.copy()
    mean, along, sites = np.zeros(size), np.empty(size), np.zeros((size, 2))
    for _ in range(_MAX_SWEEPS):
        moved = 0.0
        for at in range(size):
            for k in range(size):
                along[k] = covariance[at, k]
            ends = bounds[at, 0], bounds[at, 1]
            shift, shrink = update_site(sites, at, mean[at], along[at], 0.0, ends)
            moved = max(moved, abs(shift * along[at]), abs(shrink * along[at]))
            for k in range(size):
                mean[k] += shift * along[k]
                scale = shrink * along[k]
                for m in range(size):
                    covariance[k, m] -= scale * along[m]
        if moved < _TOLERANCE:
            break
    return mean, covariance, sites


@jit
def row_scores(
    codes: np.ndarray,
    thresholds: np.ndarray,
    corr: np.ndarray,
    threshold_place: np.ndarray,
    entry_place: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's slopes in the thresholds and then the correlations, and its entries of A.

    ``threshold_place`` numbers the finite thresholds. ``entry_place`` numbers the diagonal of A,
    and then the pairs that some row answers together. It has −1 for the others.
    """
    n_items, n_entries = len(corr), entry_place.max() + 1
    offset = threshold_place.max() + 1 - n_items
    scores, bends = np.zeros((len(codes), offset + n_entries)), np.zeros((len(codes), n_entries))
    for row in range(len(codes)):
        items = np.flatnonzero(codes[row] >= 0)
        if not len(items):
            continue
        prior, bounds = np.empty((len(items), len(items))), np.empty((len(items), 2))
        for at, item in enumerate(items):
            bounds[at, 0], bounds[at, 1] = answer_bounds(thresholds, item, codes[row, item])
            for k, other in enumerate(items):
                prior[at, k] = corr[item, other]
        by_bounds, by_corr, bend = _expand_row(prior, bounds)
        for at, item in enumerate(items):
            for side in range(2):
                if np.isfinite(bounds[at, side]):
                    place = threshold_place[item, codes[row, item] - 1 + side]
                    scores[row, place] = by_bounds[at, side]
            bends[row, item] = bend[at, at]
            for k in range(at):
                place = entry_place[item, items[k]]
                scores[row, offset + place], bends[row, place] = by_corr[at, k], bend[at, k]
    return scores, bends


@jit(fastmath={"contract"})
def _expand_row(prior: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the slopes of one row's log probability in its bounds and its correlations, and A."""
    size, (mean, covariance, sites) = len(prior), _propagate(prior, bounds)
    precision, by_bounds, cumulants = sites[:, 0], np.empty((size, 2)), np.empty((size, 3))
    slope, spread, bend = np.empty(size), np.empty(size), np.empty((size, size))
    for at in range(size):
        # The response's law given the row's other answers, which its bounds cut.
        slope[at] = sites[at, 1] - precision[at] * mean[at]
        spread[at] = math.sqrt(covariance[at, at] / (1 - precision[at] * covariance[at, at]))
        centre = mean[at] - spread[at] ** 2 * slope[at]
        lower, upper = (bounds[at, 0] - centre) / spread[at], (bounds[at, 1] - centre) / spread[at]
        _, by_lower, by_upper, _, _, _, _ = normal_interval(lower, upper)
        by_bounds[at, 0], by_bounds[at, 1] = by_lower / spread[at], by_upper / spread[at]
        cumulants[at] = _cumulants(lower, upper, by_lower, by_upper)

    by_mean, by_corr = _skew_slopes(covariance, precision, spread, cumulants)
    for at in range(size):
        # Moving both bounds is moving the mean the other way.
        share = by_mean[at] / max(by_bounds[at, 1] - by_bounds[at, 0], 1e-300)
        for side in range(2):
            by_bounds[at, side] -= share * abs(by_bounds[at, side])
        for k in range(size):
            bend[at, k] = precision[at] * ((at == k) - covariance[at, k] * precision[k])
            by_corr[at, k] += (slope[at] + by_mean[at]) * slope[k] + by_mean[k] * slope[at]
            by_corr[at, k] -= bend[at, k]
    return by_bounds, by_corr, bend


@jit
def _cumulants(
    lower: float, upper: float, by_lower: float, by_upper: float
) -> tuple[float, float, float]:
    """Return the third to fifth cumulants of a standard normal variable inside an interval."""
    a = b = c = d = e = 0.0
    for x, weight in (lower, by_lower), (upper, by_upper):
        if weight:
            a, b, c = a - weight, b - weight * x, c - weight * (x * x - 1)
            d, e = d - weight * x * (x * x - 3), e - weight * (x * x * (x * x - 6) + 3)
    second = b - a * a
    third = c - a * b - 2 * second * a
    fourth = d - a * c - 3 * second * b - 3 * third * a
    return third, fourth, e - a * d - 4 * second * c - 6 * third * b - 4 * fourth * a


@jit(fastmath={"contract"})
def _skew_slopes(
    covariance: np.ndarray, precision: np.ndarray, spread: np.ndarray, cumulants: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the slopes, in the prior means and correlations, of what normal stand-ins miss.

    Each pair adds g₃g₃′c³/6 + g₄g₄′c⁴/24 to the log probability, where g are its two answers'
    cumulants and c its correlation given the other answers. Without it, binary
    items that load 0.9 would have their factors' correlations too large by 0.04.
    """
    size, scale = len(spread), spread / np.diag(covariance)
    by_mean, by_covariance, passed = np.empty(size), np.zeros((size, size)), np.eye(size)
    for at in range(size):
        (third, fourth, fifth), cubes, fourths = cumulants[at], 0.0, 0.0
        for k in range(size):
            passed[at, k] -= covariance[at, k] * precision[k]
            if k != at:
                c = covariance[at, k] * scale[at] * scale[k]
                skew, tail = cumulants[k, 0] * c * c / 2, cumulants[k, 1] * c * c * c / 6
                by_covariance[at, k] = (third * skew + fourth * tail) * scale[at] * scale[k]
                cubes, fourths = cubes + skew * c / 3, fourths + tail * c / 4
        by_mean[at] = (fourth * cubes + fifth * fourths) * scale[at]
        by_covariance[at, at] = fifth * cubes * scale[at] ** 2
    return by_mean @ passed, passed.T @ by_covariance @ passed
