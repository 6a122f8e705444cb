"""The law of an edge's standard normal residuals, and draws of answers, in each family.

Both kernels for draws take a row of slope × factor for each row of codes that they return.
"""

import math

import numpy as np

from pm_shuffle.backend.jit import jit
from pm_shuffle.cca.families.bivariate_normal import bivariate_normal_cdf, normal_cdf, normal_pdf
from pm_shuffle.cca.families.correlation import correlation_matrix, draw_correlated
from pm_shuffle.cca.families.frank_copula import frank_cdf, frank_partner

_STEP = 0.1
_NODES = np.arange(-60, 61) * _STEP


@jit
def residual_cdf(
    s: float, t: float, degree1: int, degree2: int, dependence: float
) -> tuple[float, float, float]:
    """Return the distribution function of an edge's two residuals, and its two derivatives.

    Degrees of zero stand for a Gaussian edge.
    """
    if degree1 == 0:
        spread = math.sqrt(1 - dependence**2)
        return (
            bivariate_normal_cdf(s, t, dependence),
            normal_pdf(s) * normal_cdf((t - dependence * s) / spread),
            normal_pdf(t) * normal_cdf((s - dependence * t) / spread),
        )
    u, v = normal_cdf(s), normal_cdf(t)
    a, b = u ** (1 / degree1), v ** (1 / degree2)
    copula, by_a, by_b, _ = frank_cdf(a, b, dependence)
    rest = u / a * v / b
    return (
        copula * rest,
        rest * (copula + (a * by_a - copula) / degree1) * normal_pdf(s) / u,
        rest * (copula + (b * by_b - copula) / degree2) * normal_pdf(t) / v,
    )


@jit
def residual_correlation(degree1: int, degree2: int, dependence: float) -> float:
    """Return the correlation of an edge's two residuals, by Hoeffding's integral."""
    if degree1 == 0:
        return dependence
    total = 0.0
    for s in _NODES:
        for t in _NODES:
            joint = residual_cdf(s, t, degree1, degree2, dependence)[0]
            total += joint - normal_cdf(s) * normal_cdf(t)
    return total * _STEP**2


@jit
def draw_frank(
    rng: np.random.Generator,
    predictor: np.ndarray,
    cutpoints: np.ndarray,
    dependence: np.ndarray,
    edge_items: np.ndarray,
    is_reversed: np.ndarray,
) -> np.ndarray:
    """Draw a pair for each edge. An item's rank is the largest of its h draws to the power h."""
    n_rows, n_items = predictor.shape
    codes = np.zeros((n_rows, n_items), dtype=np.int32)
    degree, largest = np.zeros(n_items), np.empty(n_items)
    for item in edge_items.flat:
        degree[item] += 1
    for row in range(n_rows):
        largest[:] = 0.0
        for edge in range(len(edge_items)):
            first, second = edge_items[edge, 0], edge_items[edge, 1]
            u = rng.random()
            largest[first] = max(largest[first], u)
            largest[second] = max(largest[second], frank_partner(u, rng.random(), dependence[edge]))
        for item in range(n_items):
            rank = largest[item] ** degree[item] if degree[item] else rng.random()
            if is_reversed[item]:
                rank = 1 - rank
            for level in range(cutpoints.shape[1]):
                codes[row, item] += rank > normal_cdf(cutpoints[item, level] - predictor[row, item])
    return codes


@jit
def draw_gaussian(
    rng: np.random.Generator,
    predictor: np.ndarray,
    cutpoints: np.ndarray,
    dependence: np.ndarray,
    edge_items: np.ndarray,
    is_reversed: np.ndarray,
) -> np.ndarray:
    """Count the cutpoints below each predictor plus its residual."""
    sign = 1.0 - 2 * is_reversed
    corr = correlation_matrix(len(sign), edge_items, dependence) * np.outer(sign, sign)
    responses = predictor + draw_correlated(rng, len(predictor), corr)
    codes = np.zeros(predictor.shape, dtype=np.int32)
    for row, item in np.ndindex(codes.shape):
        for cutpoint in cutpoints[item]:
            codes[row, item] += responses[row, item] > cutpoint
    return codes
