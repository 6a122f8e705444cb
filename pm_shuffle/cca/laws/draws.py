"""Exact draws of answers."""

from typing import Any

import numpy as np

from pm_shuffle.backend.jit import jit
from pm_shuffle.cca.item_graph import ItemGraph


@jit
def predictors(latent: np.ndarray, slope: np.ndarray, item_factor: np.ndarray) -> np.ndarray:
    """Return slope × factor for each row and item."""
    result = np.empty((len(latent), len(item_factor)))
    for row, item in np.ndindex(result.shape):
        result[row, item] = slope[item] * latent[row, item_factor[item]]
    return result


def draw_answers(
    rng: np.random.Generator, graph: ItemGraph, latent: np.ndarray, *parameters: Any
) -> np.ndarray:
    """Draw a row of codes for each row of ``latent``, given slope, cutpoints and dependence."""
    latent, slope, *rest = (np.array(each, float, order="C") for each in (latent, *parameters))
    predictor, structure = (
        predictors(latent, slope, graph.item_factor),
        (graph.edge_items, graph.is_reversed),
    )
    return graph.edge_family.draw(rng, predictor, *rest, *structure).astype(np.int8)
