"""A prior that pools the items' slopes, learned from the questionnaire itself.

Edges inside a factor can trade against its slopes almost freely. The pairs then cannot tell an
ordinary graph from one that needs a freak slope, but the other items' slopes can.
"""

from dataclasses import dataclass, replace

import numpy as np

from pm_shuffle.cca.pairs.model import PairModel

# Heavy tails leave alone an item that is clearly unlike the rest.
_TAILS = 4
# The scale is learned as if two more items lay this far from the centre.
_EXTRA_ITEMS, _EXTRA_DISTANCE = 2, 0.4


@dataclass(frozen=True)
class PooledModel(PairModel):
    """A pairwise model in which the total slopes' sizes are Student t around a common centre."""

    centre: float = 1.0
    scale: float = 1.0

    def slope_prior(self, slope: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Expand minus the log prior of the sizes of the items' total slopes, item by item."""
        (value, gradient, bend), gap = super().slope_prior(slope), slope - self.centre
        weight = (_TAILS + 1) / (_TAILS * self.scale**2 + gap**2)
        value += np.log(self.scale * (weight * self.scale**2) ** -((_TAILS + 1) / 2)).sum()
        return value, gradient + weight * gap, bend + weight

    def relearn(self, vector: np.ndarray, covariance: np.ndarray) -> "PooledModel":
        """Return the model with its centre and scale fitted to estimates with this covariance."""
        size, slopes = self.slope_sizes(vector)
        doubt = (slopes @ covariance[: self.n_shared, : self.n_shared] * slopes).sum(axis=1)
        centre, scale = self.centre, self.scale
        for _ in range(10):
            weight = (_TAILS + 1) / (_TAILS + ((size - centre) / scale) ** 2)
            centre = weight @ size / weight.sum()
            squares = weight @ ((size - centre) ** 2 + doubt) + _EXTRA_ITEMS * _EXTRA_DISTANCE**2
            scale = np.sqrt(squares / (len(size) + 1))
        return replace(self, centre=centre, scale=scale)
