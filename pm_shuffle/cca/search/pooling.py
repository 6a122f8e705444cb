"""A prior that pools the items' slopes, learned from the questionnaire itself.

Edges inside a factor can trade against its slopes almost freely. The pairs then cannot tell an
ordinary graph from one that needs a freak slope, but the other items' slopes can.
"""

from dataclasses import dataclass, replace

import numpy as np

from pm_shuffle.cca.families.penalties import Expansion
from pm_shuffle.cca.pairs.model import PairModel

# Heavy tails leave alone an item that is clearly unlike the rest.
_TAILS = 4
# The scale is learned as if two more items lay this far from the centre.
_EXTRA_ITEMS, _EXTRA_DISTANCE = 2, 0.4


@dataclass(frozen=True)
class PooledModel(PairModel):
    """A pairwise model in which the slopes' sizes are Student t around a common centre."""

    centre: float = 1.0
    scale: float = 1.0

    def _weights(self, gap: np.ndarray) -> np.ndarray:
        return (_TAILS + 1) / (_TAILS * self.scale**2 + gap**2)

    def penalty(self, vector: np.ndarray) -> Expansion | None:
        """Return minus the log prior, or None outside the valid parameters."""
        weak = super().penalty(vector)
        if weak is None:
            return None
        value, gradient, curvature = weak
        slope = self.parameters(vector).slope
        gap, stretch = np.abs(slope) - self.centre, (1 + slope**2) ** 1.5
        weight, items = self._weights(gap), np.arange(len(slope))
        gradient[items] += weight * gap * np.sign(slope) * stretch
        curvature[items, items] += weight * stretch**2
        return value - (_TAILS + 1) / 2 * np.log(weight).sum(), gradient, curvature

    def relearn(self, vector: np.ndarray, variance: np.ndarray) -> "PooledModel":
        """Return the model with its centre and scale fitted to estimates with these variances."""
        size = np.abs(self.parameters(vector).slope)
        doubt = variance[: len(size)] * (1 + size**2) ** 3
        model = self
        for _ in range(10):
            weight = model._weights(size - model.centre) * model.scale**2
            centre = np.average(size, weights=weight)
            squares = weight @ ((size - centre) ** 2 + doubt) + _EXTRA_ITEMS * _EXTRA_DISTANCE**2
            model = replace(model, centre=centre, scale=np.sqrt(squares / (len(size) + 1)))
        return model
