"""Over-relax the parameters after each sweep.

A pairing drawn given the parameters leans towards them, which correlates successive draws. Sending
the parameters to the far side of their conditional mode cancels most of that. In each direction the
offset from the mode is multiplied by ρ, and takes noise that keeps a Student law in place. The mode
is found from a fixed anchor, so it depends on the other variables alone, and a Metropolis test
makes the move exact.

Alone, with −1 < ρ < 0, it does the work of NUTS too. Beside NUTS it is a reflection, with ρ = −1.
But NUTS overshoots the mode a little by itself, and a reflection undoes that gain. So after tuning
ρ is 1 in the directions in which the pairing leans too little.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from pm_shuffle.permutation.graph.scorer import Point
from pm_shuffle.permutation.model import optimise
from pm_shuffle.permutation.model.objective import Slice

MOST_PARAMETERS = 100
_FIRST_REFRESH, _LEAST_ACCEPTANCE = 10, 0.4
_WORTH, _LEAST_MISSING = 0.6, 0.05  # where the two ways tie, for a normal posterior
_AIM, _LEAST_RHO = -0.5, -0.95  # any lower, and the draws' squares would mix slowly
_SETTLING = 16  # draws, in which a chain that is alone comes in from its scattered start
_FAR = 6.0  # conditional standard deviations, beyond which one Newton step is not trusted


@dataclass
class Relaxation:
    """One chain's adaptation, which ends with tuning. Directions are the columns of `root`."""

    alone: bool = False
    anchor: np.ndarray | None = None
    root: np.ndarray = field(default_factory=lambda: np.empty(0))
    whiten: np.ndarray = field(default_factory=lambda: np.empty(0))
    last: tuple[np.ndarray, np.ndarray] | None = None  # a mode, and the draw's offset from it
    wander: np.ndarray | float = 1.0  # the mode's variance in each direction
    overshoot: float = 0.0  # minus the other steps' autocorrelation
    acceptance: float = 1.0
    fixed_rho: np.ndarray | None = None  # once tuning has ended
    tuned: int = 0
    next_refresh: int = field(init=False)

    def __post_init__(self) -> None:
        self.next_refresh = 1 if self.alone else _FIRST_REFRESH

    def __call__(
        self, parameters: Slice, point: Point, rng: np.random.Generator, tune: bool
    ) -> tuple[Point, bool]:
        """The new point, and whether the move was accepted."""
        function, x = parameters.at(point), parameters.layout.pack(point)
        self.tuned += tune
        if tune and self.tuned == self.next_refresh:
            self._refresh(function, x)
        rho = self._coefficients(tune) if self.fixed_rho is None else self.fixed_rho
        self.fixed_rho = None if tune else rho
        if self.anchor is None or rho.min() == 1:
            return point, False
        root, whiten, newton = self.root, self.whiten, function(self.anchor)[1] @ self.root
        mode, is_near = self.anchor + root @ newton, abs(newton).max() < _FAR
        if self.alone and not is_near:  # no other step would take the chain on from here
            mode, root, whiten = _peak(function, self.anchor, root)
        offset = whiten @ (x - mode)
        new, log_ratio = _propose(offset, rho, rng)
        proposed = {**point, **parameters.layout.unpack(x + root @ (new - offset))}
        gain = parameters.value(proposed) - parameters.value(point)
        accepted = gain + log_ratio > -rng.exponential()
        if tune:
            self.acceptance += 0.05 * ((accepted and (is_near or not self.alone)) - self.acceptance)
        if tune and accepted:
            weight = 1 / (1 + self.tuned / 4)
            self.wander = self.wander + weight * (np.minimum(newton**2, 25) - self.wander)
            if self.last:
                carried = np.mean(self.last[1] * (whiten @ (x - self.last[0]))).clip(-5, 5)
                self.overshoot -= weight * (carried + self.overshoot)
            self.anchor = self.anchor + 0.05 * (mode - self.anchor)
        self.last = (mode, new) if accepted else None
        return (proposed if accepted else point), accepted

    def _coefficients(self, tune: bool) -> np.ndarray:
        missing = np.atleast_1d(self.wander / (1 + self.wander))  # the share of the information
        if self.alone:  # the draws' autocorrelation is missing + ρ (1 − missing)
            rho = np.maximum((_AIM - missing) / (1 - missing), _LEAST_RHO)
            return rho * (self.tuned >= _SETTLING)
        chosen = (missing > max(_WORTH * self.overshoot, _LEAST_MISSING)) | tune
        # Far from normal, it would cost more than it gains.
        return np.where(chosen & (self.acceptance >= _LEAST_ACCEPTANCE), -1.0, 1.0)

    def _refresh(self, function: optimise.Smooth, x: np.ndarray) -> None:
        root = optimise.whiten(function, x)[0] if self.anchor is None else self.root
        self.next_refresh, self.last = 2 * self.tuned, None
        self.acceptance = self.acceptance if self.alone and self.tuned > _SETTLING else 1.0
        self.anchor, self.root, self.whiten = _peak(function, x, root)


def _peak(
    function: optimise.Smooth, x: np.ndarray, root: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mode, a root of the covariance there, and its inverse."""
    mode = optimise.maximise(function, x, root, 10, 0.01)
    root = optimise.whiten(function, mode, root)[0]
    return mode, root, optimise.coordinates(root, np.eye(len(x)))


def _propose(
    offset: np.ndarray, rho: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """A move that is reversible under a Student law, with its Hastings ratio's logarithm.

    A normal law would leave the chain stuck wherever the posterior's tail is heavier.
    """
    size = len(offset)
    freedom = 20 + 4 * size
    before = freedom + offset @ offset
    variance = before / rng.chisquare(freedom + size)
    new = rho * offset + np.sqrt((1 - rho * rho) * variance) * rng.standard_normal(size)
    return new, (freedom + size) / 2 * math.log((freedom + new @ new) / before)
