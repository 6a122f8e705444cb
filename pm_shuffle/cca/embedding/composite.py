"""Factor scores that maximise Silva's composite objective, Σ log P(y_i, y_j, x_i, x_j).

The sum is over pairs of answered items. Each margin enters once for every other answer, an
edge adds the log ratio of its pair's probability to the product of its margins, and the
factors' densities add up to one quadratic form.
"""

import numpy as np

from pm_shuffle.backend.jit import jit
from pm_shuffle.cca.embedding.propagation import interval_expansion
from pm_shuffle.cca.families.residuals import residual_cdf
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.laws.pair_grids import edge_links
from pm_shuffle.cca.laws.parameters import Parameters
from pm_shuffle.cca.laws.probit import answer_bounds

# Differences of a distribution function cannot resolve a smaller probability.
_SMALLEST_MASS = 1e-12
_FAR = 30.0


def composite_modes(codes: np.ndarray, graph: ItemGraph, parameters: Parameters) -> np.ndarray:
    """Return each row's maximum."""
    slopes = np.zeros((len(graph.items), len(graph.factors)))
    has_factor = slopes.astype(bool)
    slopes[*graph.loadings], has_factor[*graph.loadings] = parameters.slope, True
    patterns, which = np.unique(codes >= 0, axis=0, return_inverse=True)
    priors = _pair_priors(patterns, has_factor, parameters.corr)[which]
    return _climb(codes, priors, slopes, edge_links(graph), *parameters[2:])


def _pair_priors(answered: np.ndarray, has_factor: np.ndarray, corr: np.ndarray) -> np.ndarray:
    """Return, for each row, the sum over its pairs of answers of their factors' precision."""

    def precision(among: np.ndarray) -> np.ndarray:
        inside = among[:, :, None] & among[:, None]
        return np.linalg.inv(np.where(inside, corr, np.eye(len(corr)))) * inside

    kinds, kind = np.unique(has_factor, axis=0, return_inverse=True)
    counts = answered @ np.eye(len(kinds))[kind]
    # The objective leaves out a factor without answers. Adding its density given the others puts
    # it at its regression on them, and moves nothing else.
    total = np.linalg.inv(corr) - precision((answered @ has_factor) & (counts.sum(1) > 1)[:, None])
    for own, count, factors in zip(np.eye(len(kinds)), counts.T, kinds, strict=True):
        total += np.tensordot(count[:, None] * (counts - own) / 2, precision(factors | kinds), 1)
    return total


@jit
def _climb(
    codes: np.ndarray,
    priors: np.ndarray,
    slopes: np.ndarray,
    links: np.ndarray,
    cutpoints: np.ndarray,
    dependence: np.ndarray,
) -> np.ndarray:
    """Take Newton steps with the margins' curvature."""
    modes, bounds = np.zeros(priors.shape[:2]), np.empty((len(slopes), 2))
    for row in range(len(codes)):
        answered, x, prior = np.flatnonzero(codes[row] >= 0), modes[row], priors[row]
        copies, length, previous = max(len(answered) - 1, 1), 1.0, np.zeros(len(x))
        by_margin, bends = np.zeros((2, len(slopes)))
        for _ in range(100):
            predictor = slopes @ x
            for item in answered:
                lower, upper = answer_bounds(cutpoints, item, codes[row, item])
                bounds[item, 0], bounds[item, 1] = lower - predictor[item], upper - predictor[item]
                by_margin[item], bends[item] = interval_expansion(bounds[item, 0], bounds[item, 1])
            pull = copies * by_margin
            for edge in range(len(links)):
                i, j = links[edge, 0], links[edge, 1]
                if codes[row, i] >= 0 and codes[row, j] >= 0:
                    by_i, by_j = _edge_slopes(bounds, links[edge], dependence[edge])
                    pull[i] += by_i - by_margin[i]
                    pull[j] += by_j - by_margin[j]
            gradient = pull @ slopes - prior @ x
            curvature = prior + copies * (slopes.T * bends) @ slopes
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
