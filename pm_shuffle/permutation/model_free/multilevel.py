"""The scales of group effects, with the effects summed out by Laplace's approximation."""

from collections.abc import Callable, Collection
from itertools import combinations_with_replacement

import numpy as np
from scipy import optimize

from pm_shuffle.permutation.model import optimise
from pm_shuffle.permutation.model.objective import Layout
from pm_shuffle.permutation.model_free.analysis import Analysis

_FIRST_STEP, _LAST_STEP, _BEND_STEP = 0.7, 0.02, 0.15  # of a scale's logarithm


class Multilevel:
    """The scales' marginal likelihood under an objective. It moves the analysis's held variables.

    Noise in the objective would pass for spread among the groups. `gain` gives twice what it
    adds to the maximum on average, from a place and whitened axes there, and that is taken off.
    """

    def __init__(
        self,
        analysis: Analysis,
        names: Collection[str],
        objective: optimise.Smooth,
        u: np.ndarray,
        gain: Callable[[np.ndarray, np.ndarray], float] | None = None,
    ) -> None:
        self.analysis, self.objective, self.gain = analysis, objective, gain
        self.layout = Layout(sorted(names), analysis.start)
        self.u, self.root = u, optimise.whiten(objective, u)[0]

    @classmethod
    def as_linked(cls, analysis: Analysis, names: Collection[str]) -> "Multilevel":
        return cls(analysis, names, analysis.objective(analysis.as_linked), np.zeros(analysis.size))

    def _summed_out(self, u: np.ndarray) -> float:
        """What summing over the parameters adds to the objective at `u`."""
        root, is_peak = optimise.whiten(self.objective, u, self.root)
        if not is_peak:
            return -np.inf
        self.root = root
        return np.linalg.slogdet(root)[1] - (self.gain(u, root) / 2 if self.gain else 0)

    def __call__(self, scales: np.ndarray) -> float:
        self.analysis.start |= self.layout.unpack(scales)
        u = optimise.maximise(self.objective, self.u, self.root, 300, 1e-6)
        value = self.objective(u)[0] - self.analysis.tilt @ u + self._summed_out(u)
        if np.isfinite(value):
            self.u = u
        return value

    def fit(self) -> bool:
        """Leave the analysis at the best scales, and say whether they were found."""
        scales, analysis = self.layout.pack(self.analysis.start), self.analysis
        self(scales)
        analysis.tilt = self._tilt()
        options = {"initial_tr_radius": _FIRST_STEP, "final_tr_radius": _LAST_STEP}
        found = optimize.minimize(lambda x: -self(x), scales, method="COBYQA", options=options)
        is_finite = np.isfinite(self(found.x))
        analysis.tilt = self._tilt()
        return bool(found.success and is_finite and np.isfinite(self(found.x)))

    def _tilt(self) -> np.ndarray:
        """A maximum over many effects shrinks the noise's scale too, and this restores it."""
        analysis, tilt = self.analysis, np.zeros(self.analysis.size)
        for name, place in analysis.layout.places.items():
            if place.stop - place.start == 1 and name not in analysis.compiled.scales.graphs:
                row = analysis.basis[place.start]  # of a lone transformed variable
                unit = np.arange(analysis.size) == place.start
                step = optimise.coordinates(analysis.basis, unit * np.linalg.norm(row))
                rise = self._summed_out(self.u + step) - self._summed_out(self.u - step)
                tilt += np.nan_to_num(rise, posinf=0, neginf=0) / 2 * row / np.linalg.norm(row)
        return tilt

    def spread(self) -> tuple[np.ndarray, np.ndarray]:
        """A root of the scales' covariance, and how far `u` moves with each of its columns."""
        scales, size = self.layout.pack(self.analysis.start), self.layout.size
        steps, centre = _BEND_STEP * np.eye(size), self(scales)
        bends, slopes = np.zeros((size, size)), np.zeros((len(self.u), size))
        for j, k in combinations_with_replacement(range(size), 2):
            step = steps[j] + steps[k] * (j != k)
            up, u = self(scales + step), self.u
            bends[j, k] = bends[k, j] = (2 * centre - up - self(scales - step)) / _BEND_STEP**2
            slopes[:, j] += (j == k) * (u - self.u) / (2 * _BEND_STEP)
        own = np.diag(bends).copy()
        bends = np.where(np.eye(size), bends, (bends - own - own[:, None]) / 2)
        self(scales)
        values, vectors = np.linalg.eigh(np.nan_to_num(bends, posinf=0, neginf=0))
        root = vectors / np.sqrt(values.clip(0.25))  # a flat ridge is still a finite one
        return root, slopes @ root
