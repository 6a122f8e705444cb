"""Exact draws of answers."""

from typing import Any

import numpy as np

from pm_shuffle.backend.jit import jit
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.laws.probit import predict


@jit
def predictors(latent: np.ndarray, slope: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """Return the sum of slope × factor for each row and item."""
    result = np.empty((loadings[0].max() + 1, len(latent)))
    predict(loadings, slope, latent, result)
    return np.ascontiguousarray(result.T)


def draw_answers(
    rng: np.random.Generator, graph: ItemGraph, latent: np.ndarray, *parameters: Any
) -> np.ndarray:
    """Draw a row of codes for each row of ``latent``, given slope, cutpoints and dependence."""
    latent, slope, *rest = (np.array(each, float, order="C") for each in (latent, *parameters))
    predictor, structure = (
        predictors(latent, slope, graph.loadings),
        (graph.edge_items, graph.is_reversed),
    )
    return graph.edge_family.draw(rng, predictor, *rest, *structure).astype(np.int8)
