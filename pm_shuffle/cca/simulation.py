"""Exact draws of answers."""

import numpy as np
from scipy.special import ndtri_exp

from pm_shuffle.cca.copula import frank_partner


def draw_frank_residuals(
    rng: np.random.Generator,
    shape: tuple[int, ...],
    edge_items: np.ndarray,
    is_reversed: np.ndarray,
    dependence: np.ndarray,
) -> np.ndarray:
    """Draw standard normal residuals, of ``shape`` (..., items), joined by Frank edges.

    Each edge draws a pair from its copula. An item's rank is the largest of its h
    draws to the power h, which is uniform again.
    """
    residuals = rng.standard_normal(shape)
    degree = np.bincount(edge_items.ravel(), minlength=shape[-1])
    largest = dict.fromkeys(np.flatnonzero(degree), np.zeros(()))
    for edge, (first, second) in enumerate(edge_items):
        u, level = rng.random((2, *shape[:-1]))
        largest[first] = np.maximum(largest[first], u)
        largest[second] = np.maximum(
            largest[second], frank_partner(u, level, dependence[..., edge])
        )
    for item, rank in largest.items():
        sign = -1 if is_reversed[item] else 1
        residuals[..., item] = sign * ndtri_exp(degree[item] * np.log(rank))
    return residuals


def residual_correlation(
    edge_items: np.ndarray, is_reversed: np.ndarray, dependence: np.ndarray
) -> np.ndarray:
    """Return the residuals' correlation matrix under Gaussian edges, in the user's coding."""
    first, second = edge_items.T
    matrix = np.eye(len(is_reversed))
    signed = np.where(is_reversed[first] == is_reversed[second], dependence, -dependence)
    matrix[first, second] = matrix[second, first] = signed
    return matrix


def draw_correlated(rng: np.random.Generator, n_rows: int, corr: np.ndarray) -> np.ndarray:
    """Draw rows of standard normal variables with the given correlation matrix."""
    return rng.standard_normal((n_rows, len(corr))) @ np.linalg.cholesky(corr).T


def categorize(responses: np.ndarray, cutpoints: np.ndarray) -> np.ndarray:
    """Return the number of each item's cutpoints that lie below its continuous response."""
    codes = np.zeros(responses.shape, dtype=np.int8)
    for level in range(cutpoints.shape[-1]):
        codes += responses > cutpoints[..., level]
    return codes


def draw_answers(
    rng: np.random.Generator,
    latent: np.ndarray,
    item_factor: np.ndarray,
    edge_items: np.ndarray,
    is_reversed: np.ndarray,
    slope: np.ndarray,
    cutpoints: np.ndarray,
    dependence: np.ndarray,
    family: str = "frank",
) -> np.ndarray:
    """Draw a row of codes for each row of ``latent``.

    A binary item's one cutpoint is minus its intercept.
    """
    predictor = latent[:, item_factor] * slope
    if family == "gaussian":
        corr = residual_correlation(edge_items, is_reversed, dependence)
        residuals = draw_correlated(rng, len(latent), corr)
    else:
        residuals = draw_frank_residuals(rng, predictor.shape, edge_items, is_reversed, dependence)
    return categorize(predictor + residuals, cutpoints)
