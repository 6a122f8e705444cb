"""Over-relax the parameters after each sweep.

A pairing drawn given the parameters leans towards them, which correlates successive draws.
Reflecting the parameters through their conditional mode cancels most of that. The mode is one
Newton step from a fixed anchor, so it depends on the other variables alone: the reflection is its
own inverse, and a Metropolis test makes it exact.
"""

from dataclasses import dataclass

import numpy as np

from pm_shuffle.permutation.arrays import optimise
from pm_shuffle.permutation.graph.objective import Slice
from pm_shuffle.permutation.graph.scorer import Point

MOST_PARAMETERS = 100
_FIRST_REFRESH, _LEAST_ACCEPTANCE = 10, 0.4


@dataclass
class Reflection:
    """One chain's adaptation, which ends with tuning."""

    anchor: np.ndarray | None = None
    root: np.ndarray | None = None
    acceptance: float = 0.0
    tuned: int = 0
    next_refresh: int = _FIRST_REFRESH

    def __call__(
        self, parameters: Slice, point: Point, rng: np.random.Generator, tune: bool
    ) -> Point:
        function, x = parameters.at(point), parameters.layout.pack(point)
        self.tuned += tune
        if tune and self.tuned == self.next_refresh:
            self.next_refresh, self.acceptance = 2 * self.tuned, 1.0
            self.anchor = optimise.maximise(function, x, self.root, 10, 0.01)
            self.root = optimise.inverse_root(optimise.curvature(function, self.anchor, self.root))
        # Far from normal, it would cost more than it gains.
        if self.anchor is None or self.root is None or self.acceptance < _LEAST_ACCEPTANCE:
            return point
        mode = self.anchor + self.root @ (function(self.anchor)[1] @ self.root)
        reflected = 2 * mode - x
        accepted = function(reflected)[0] > function(x)[0] - rng.exponential()
        if tune:
            self.acceptance += 0.05 * (accepted - self.acceptance)
            self.anchor = self.anchor + 0.05 * accepted * np.nan_to_num(mode - self.anchor)
        return {**point, **parameters.layout.unpack(reflected)} if accepted else point
