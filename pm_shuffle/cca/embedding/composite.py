"""Factor scores that maximise Silva's composite objective, Σ log P(y_i, y_j, x_i, x_j).

The sum is over pairs of answered items. Each margin enters once for every other answer, an
edge adds the log ratio of its pair's probability to the product of its margins, and the
factors' bivariate densities add up to one quadratic form.
"""

import numpy as np

from pm_shuffle.backend.jit import jit
from pm_shuffle.cca.embedding.propagation import interval_expansion
from pm_shuffle.cca.families.residuals import residual_cdf
from pm_shuffle.cca.laws.parameters import Parameters
from pm_shuffle.cca.laws.probit import answer_bounds

# Differences of a distribution function cannot resolve a smaller probability.
_SMALLEST_MASS = 1e-12
_FAR = 30.0


@jit
def composite_modes(
    codes: np.ndarray, item_factor: np.ndarray, links: np.ndarray, parameters: Parameters
) -> np.ndarray:
    """Return each row's maximum, by Newton steps with the margins' curvature."""
    corr, slope, cutpoints, dependence = parameters
    modes = np.zeros((len(codes), len(corr)))
    bounds = np.empty((len(slope), 2))
    by_margin = np.zeros(len(slope))
    for row in range(len(codes)):
        answered, x = np.flatnonzero(codes[row] >= 0), modes[row]
        prior = _pair_prior(item_factor[answered], corr)
        copies, length, previous = max(len(answered) - 1, 1), 1.0, np.zeros(len(corr))
        for _ in range(100):
            gradient, curvature = -(prior @ x), prior.copy()
            for item in answered:
                factor = item_factor[item]
                lower, upper = answer_bounds(cutpoints, item, codes[row, item])
                bounds[item, 0] = lower - slope[item] * x[factor]
                bounds[item, 1] = upper - slope[item] * x[factor]
                by_margin[item], bend = interval_expansion(bounds[item, 0], bounds[item, 1])
                gradient[factor] += copies * slope[item] * by_margin[item]
                curvature[factor, factor] += copies * slope[item] ** 2 * bend
            for edge in range(len(links)):
                i, j = links[edge, 0], links[edge, 1]
                if codes[row, i] >= 0 and codes[row, j] >= 0:
                    by_i, by_j = _edge_slopes(bounds, links[edge], dependence[edge])
                    gradient[item_factor[i]] += slope[i] * (by_i - by_margin[i])
                    gradient[item_factor[j]] += slope[j] * (by_j - by_margin[j])
            step = np.linalg.solve(curvature, gradient)
            # A strong edge among few items is sharper than the margins, and steps overshoot.
            if step @ curvature @ previous < -0.5 * (previous @ curvature @ previous):
                length /= 2
            x += length * step
            previous = step
            if length * np.abs(step).max() < 1e-5:
                break
    return modes


@jit
def _pair_prior(factors: np.ndarray, corr: np.ndarray) -> np.ndarray:
    """Return the sum over pairs of answers of the precision of their one or two factors."""
    counts = np.zeros(len(corr))
    for factor in factors:
        counts[factor] += 1
    present = np.flatnonzero(counts)
    total = np.zeros(corr.shape)
    for k in present:
        total[k, k] += counts[k] * (counts[k] - 1) / 2 if len(factors) > 1 else 1.0
        for m in present:
            if m != k:
                weight = counts[k] * counts[m] / (1 - corr[k, m] ** 2)
                total[k, k] += weight
                total[k, m] -= weight * corr[k, m]
    if len(present) < len(corr):
        # The objective leaves out a factor without answers. Adding its density given the
        # others puts it at its regression on them, and moves nothing else.
        total += np.linalg.inv(corr)
        if len(present):
            inverse = np.linalg.inv(corr[present][:, present])
            for a, k in enumerate(present):
                for b, m in enumerate(present):
                    total[k, m] -= inverse[a, b]
    return total


@jit
def _edge_slopes(bounds: np.ndarray, link: np.ndarray, dependence: float) -> tuple[float, float]:
    """Return the slopes of a pair's log probability in its two items' predictors."""
    i, j, degree1, degree2, sign1, sign2 = link
    mass, by_s, by_t = 0.0, 0.0, 0.0
    for k in range(2):
        for m in range(2):
            s, t = sign1 * bounds[i, k], sign2 * bounds[j, m]
            if min(s, t) > -_FAR:
                corner = residual_cdf(min(s, _FAR), min(t, _FAR), degree1, degree2, dependence)
                sign = sign1 * sign2 * (1 if k == m else -1)
                mass += sign * corner[0]
                by_s += sign * corner[1]
                by_t += sign * corner[2]
    mass = max(mass, _SMALLEST_MASS)
    return -sign1 * by_s / mass, -sign2 * by_t / mass
