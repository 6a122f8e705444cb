"""A pair table's likelihood as a function of its edge's θ, and its integral over θ's prior.

The cell probabilities are smooth in θ, so a few exact values and a Chebyshev series give them
everywhere. The likelihood is sharp, so the rule that integrates it closes in on its peak.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.polynomial import chebyshev
from scipy.special import logsumexp, softmax

from pm_shuffle.cca.laws.pair_grids import SMALLEST_CELL, cells, edge_links
from pm_shuffle.cca.pairs.model import PairModel

PRIOR_SCALE = 5.0
LARGEST_THETA = 30.0

# θ = _KNEE sinh(_SPAN t) for t in [−1, 1], which spends few nodes where the copula levels off.
_KNEE = 4.0
_SPAN = np.arcsinh(LARGEST_THETA / _KNEE)
_NODES = chebyshev.chebpts1(14)
_TO_SERIES = np.linalg.inv(chebyshev.chebvander(_NODES, len(_NODES) - 1))
_RULE = np.linspace(0, 1, 33)
_NEGLIGIBLE = 16.0


@dataclass(frozen=True)
class EdgeCurves:
    """Some pairs as Frank edges, with the degrees and signs of ``links``, for every θ."""

    model: PairModel
    vector: np.ndarray
    pairs: np.ndarray
    links: np.ndarray

    @classmethod
    def of_edges(cls, model: PairModel, vector: np.ndarray) -> "EdgeCurves":
        """Return the curves of a model's own edges."""
        return cls(model, vector, model.edge_pairs, edge_links(model.graph))

    @cached_property
    def counts(self) -> np.ndarray:
        """The pairs' tables, shape (pairs, 1, cells)."""
        joint = self.model.tables.joint
        return joint.reshape(len(joint), 1, -1)[self.pairs]

    @cached_property
    def _series(self) -> np.ndarray:
        links = np.repeat(self.links, len(_NODES), axis=0)
        theta = np.tile(_KNEE * np.sinh(_SPAN * _NODES), len(self.pairs))
        values = cells(self.model.edge_grids(self.vector, links, theta))
        values = values.reshape(len(self.pairs), len(_NODES), 5, self.counts.shape[2])
        return _TO_SERIES @ values.transpose(2, 0, 1, 3)

    def _basis(self, theta: np.ndarray) -> np.ndarray:
        position = np.clip(np.arcsinh(theta / _KNEE) / _SPAN, -1, 1)
        return chebyshev.chebvander(position, len(_NODES) - 1)

    def mass(self, theta: np.ndarray) -> np.ndarray:
        """Return the cell probabilities at a row of θ for each pair, shape (pairs, θ, cells)."""
        return np.maximum(self._basis(theta) @ self._series[0], SMALLEST_CELL)

    def slopes(self, theta: np.ndarray) -> np.ndarray:
        """Return the derivatives of `mass` in both communalities, the pair's product and θ."""
        return self._basis(theta) @ self._series[1:]

    def loglik(self, theta: np.ndarray) -> np.ndarray:
        """Return the tables' log likelihoods at a row of θ for each pair."""
        return (self.counts * np.log(self.mass(theta))).sum(axis=2)

    def integrate(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each table's log marginal likelihood, and θ's posterior as nodes and weights."""
        low, high = np.outer([-1.0, 1.0], np.ones(len(self.pairs)))[:, :, None]
        for _ in range(3):
            step, position = (high - low) * _RULE[1], low + (high - low) * _RULE
            theta = _KNEE * np.sinh(_SPAN * position)
            width = step * _SPAN * np.hypot(_KNEE, theta) / (PRIOR_SCALE * np.sqrt(2 * np.pi))
            terms = self.loglik(theta) - (theta / PRIOR_SCALE) ** 2 / 2 + np.log(width)
            matters = terms > terms.max(axis=1, keepdims=True) - _NEGLIGIBLE
            low = np.where(matters, position - step, 1).min(axis=1, keepdims=True).clip(-1)
            high = np.where(matters, position + step, -1).max(axis=1, keepdims=True).clip(None, 1)
        return logsumexp(terms, axis=1), theta, softmax(terms, axis=1)

    def posterior_mean(self) -> np.ndarray:
        """Return the mean of each θ given its own table."""
        _, theta, weights = self.integrate()
        return (theta * weights).sum(axis=1)
