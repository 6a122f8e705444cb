"""Exact draws of answers."""

import math

import numpy as np

from pm_shuffle.backend.jit import jit
from pm_shuffle.cca.families.frank_copula import frank_partner

FAMILIES = ("frank", "gaussian")

# A graph's item_factor, edge_items and is_reversed, and whether its edges are Gaussian.
Structure = tuple[np.ndarray, np.ndarray, np.ndarray, bool]


def is_correlation(matrix: np.ndarray) -> bool:
    """Tell whether a matrix is symmetric and positive definite, with ones on its diagonal."""
    regular = np.allclose(matrix, matrix.T) and np.allclose(matrix.diagonal(), 1)
    return regular and np.linalg.eigvalsh(matrix)[0] > 0


def check_family(family: str) -> None:
    """Refuse an unknown family of edges."""
    if family not in FAMILIES:
        raise ValueError(f"family must be one of {FAMILIES}, not {family!r}.")


@jit
def _draw_frank(
    rng: np.random.Generator,
    predictor: np.ndarray,
    cutpoints: np.ndarray,
    dependence: np.ndarray,
    edge_items: np.ndarray,
    is_reversed: np.ndarray,
) -> np.ndarray:
    """Draw a row of codes for each row of slope × factor, under Frank edges.

    Each edge draws a pair from its copula. An item's rank is the largest of its h
    draws to the power h, which is uniform again.
    """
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
                gap = predictor[row, item] - cutpoints[item, level]
                codes[row, item] += rank > 0.5 * math.erfc(gap * math.sqrt(0.5))
    return codes


@jit
def _categorize(responses: np.ndarray, cutpoints: np.ndarray) -> np.ndarray:
    """Return the number of each item's cutpoints that lie below its continuous response."""
    codes = np.zeros(responses.shape, dtype=np.int32)
    for row, item in np.ndindex(responses.shape):
        for cutpoint in cutpoints[item]:
            codes[row, item] += responses[row, item] > cutpoint
    return codes


@jit
def residual_correlation(
    edge_items: np.ndarray, is_reversed: np.ndarray, dependence: np.ndarray
) -> np.ndarray:
    """Return the residuals' correlation matrix under Gaussian edges, in the user's coding."""
    matrix = np.eye(len(is_reversed))
    for edge in range(len(edge_items)):
        first, second = edge_items[edge, 0], edge_items[edge, 1]
        sign = 1 if is_reversed[first] == is_reversed[second] else -1
        matrix[first, second] = matrix[second, first] = sign * dependence[edge]
    return matrix


@jit
def draw_correlated(rng: np.random.Generator, n_rows: int, corr: np.ndarray) -> np.ndarray:
    """Draw rows of standard normal variables with the given correlation matrix."""
    root = np.linalg.cholesky(corr)
    result = np.zeros((n_rows, len(corr)))
    for row, source in np.ndindex(result.shape):
        noise = rng.standard_normal()
        for column in range(source, len(corr)):
            result[row, column] += root[column, source] * noise
    return result


@jit
def draw_given_latent(
    rng: np.random.Generator,
    latent: np.ndarray,
    slope: np.ndarray,
    cutpoints: np.ndarray,
    dependence: np.ndarray,
    structure: Structure,
) -> np.ndarray:
    """Draw a row of codes for each row of ``latent``."""
    item_factor, edge_items, is_reversed, gaussian = structure
    if not len(slope) == len(cutpoints) == len(item_factor) or len(dependence) != len(edge_items):
        raise ValueError("The parameters need one entry for each item, or for each edge.")
    predictor = np.empty((len(latent), len(slope)))
    for row, item in np.ndindex(predictor.shape):
        predictor[row, item] = slope[item] * latent[row, item_factor[item]]
    if not gaussian:
        return _draw_frank(rng, predictor, cutpoints, dependence, edge_items, is_reversed)
    corr = residual_correlation(edge_items, is_reversed, dependence)
    return _categorize(predictor + draw_correlated(rng, len(latent), corr), cutpoints)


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
    """Call `draw_given_latent` with arrays of any layout.

    A binary item's one cutpoint is minus its intercept.
    """
    arrays = [np.array(each, float, order="C") for each in (latent, slope, cutpoints, dependence)]
    structure = item_factor, edge_items, is_reversed, family == "gaussian"
    return draw_given_latent(rng, *arrays, structure).astype(np.int8)
