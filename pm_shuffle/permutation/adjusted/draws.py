"""Draws that stand for an adjusted fit's uncertainty, on the unconstrained scale."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pm_shuffle.permutation.graph.scorer import Point

DRAWS = 4000


class Answer(NamedTuple):
    point: Point
    draws: dict[str, np.ndarray]
    model_share: float
    converged: bool
    notes: tuple[str, ...] = ()
    at_rate: Callable[[float], "Answer"] | None = None


def noise(rng: np.random.Generator, covariance: np.ndarray, count: int = DRAWS) -> np.ndarray:
    """Normal draws with exactly this covariance's positive part, if there are enough of them."""
    half = rng.normal(size=(count // 2, len(covariance)))
    if len(half) > 2 * len(covariance):
        half = np.linalg.qr(half)[0] * np.sqrt(len(half))
    values, vectors = np.linalg.eigh(covariance)
    return rng.permutation(np.concatenate([half, -half])) @ (vectors * np.sqrt(values.clip(0))).T
