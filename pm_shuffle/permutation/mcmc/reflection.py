"""Over-relax the parameters after each sweep.

A pairing drawn given the parameters leans towards them, which correlates successive draws.
Reflecting the parameters through their conditional mode cancels most of that. The mode is one
Newton step from a fixed anchor, so it depends on the other variables alone: the reflection is its
own inverse, and a Metropolis test makes it exact.

NUTS overshoots the mode a little by itself, and a reflection undoes that gain. So after tuning,
only the directions in which the pairing leans enough are reflected.
"""

from dataclasses import dataclass, field

import numpy as np

from pm_shuffle.permutation.graph.scorer import Point
from pm_shuffle.permutation.model import optimise
from pm_shuffle.permutation.model.objective import Slice

MOST_PARAMETERS = 100
_FIRST_REFRESH, _LEAST_ACCEPTANCE = 10, 0.4
_WORTH, _LEAST_MISSING = 0.6, 0.05  # where the two ways tie, for a normal posterior


@dataclass
class Reflection:
    """One chain's adaptation, which ends with tuning. Directions are the columns of `root`."""

    anchor: np.ndarray | None = None
    root: np.ndarray = field(default_factory=lambda: np.empty(0))
    whiten: np.ndarray = field(default_factory=lambda: np.empty(0))
    last: tuple[np.ndarray, np.ndarray] | None = None  # a mode, and the draw's offset from it
    wander: np.ndarray | float = 1.0  # the mode's variance in each direction
    overshoot: float = 0.0  # minus the other steps' autocorrelation
    acceptance: float = 0.0
    tuned: int = 0
    next_refresh: int = _FIRST_REFRESH

    def __call__(
        self, parameters: Slice, point: Point, rng: np.random.Generator, tune: bool
    ) -> Point:
        function, x = parameters.at(point), parameters.layout.pack(point)
        self.tuned += tune
        if tune and self.tuned == self.next_refresh:
            self._refresh(function, x)
        missing = self.wander / (1 + self.wander)  # the share of the information
        chosen = np.asarray(missing > max(_WORTH * self.overshoot, _LEAST_MISSING)) | tune
        # Far from normal, it would cost more than it gains.
        if self.anchor is None or self.acceptance < _LEAST_ACCEPTANCE or not chosen.any():
            return point
        newton = function(self.anchor)[1] @ self.root
        mode = self.anchor + self.root @ newton
        offset = self.whiten @ (x - mode)
        reflected = x - 2 * self.root @ (chosen * offset)
        accepted = function(reflected)[0] > function(x)[0] - rng.exponential()
        if tune:
            self.acceptance += 0.05 * (accepted - self.acceptance)
        if tune and accepted:
            weight = 1 / (1 + self.tuned / 4)
            self.wander = self.wander + weight * (np.minimum(newton**2, 25) - self.wander)
            if self.last:
                carried = np.mean(self.last[1] * (self.whiten @ (x - self.last[0]))).clip(-5, 5)
                self.overshoot -= weight * (carried + self.overshoot)
            self.anchor = self.anchor + 0.05 * (mode - self.anchor)
        self.last = (mode, -offset) if accepted else None
        return {**point, **parameters.layout.unpack(reflected)} if accepted else point

    def _refresh(self, function: optimise.Smooth, x: np.ndarray) -> None:
        root = optimise.whiten(function, x)[0] if self.anchor is None else self.root
        self.next_refresh, self.acceptance, self.last = 2 * self.tuned, 1.0, None
        self.anchor = optimise.maximise(function, x, root, 10, 0.01)
        self.root = optimise.whiten(function, self.anchor, root)[0]
        self.whiten = optimise.coordinates(self.root, np.eye(len(x)))
