"""One search for a mode: a stochastic EM that bounds each row's influence, and then lets go.

At the naive fit, wrongly paired rows drag the parameters away. With a strong signal the pairing
then adapts to those parameters and holds them there. So in the early stages a row's density falls
only logarithmically below the best rows', whatever the likelihood.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from pm_shuffle.permutation.core.likelihood import log_densities
from pm_shuffle.permutation.graph.scorer import Point
from pm_shuffle.permutation.model import optimise
from pm_shuffle.permutation.model.compiled import CompiledModel
from pm_shuffle.permutation.model.objective import weights_name
from pm_shuffle.permutation.moves.sweep import Sweeper

_MOST_ROUNDS, _FAR_STEPS = 100, 450
_MOST_REFRESHED, _MOST_WHITENED = 150, 1000  # parameters: each costs two gradients a time
_KNEE = 0.98  # the quantile of the densities below which they are bounded
_GAIN = 0.1  # of log density, below which a fit stops


class Fitter:
    """Maximises over some variables, and carries its preconditioner from one fit to the next."""

    def __init__(self, compiled: CompiledModel, names: Collection[str], point: Point) -> None:
        assert compiled.objective is not None
        self.slice = compiled.objective.over(names, point, jacobian=True)
        self.root: np.ndarray | None = None

    def fit(
        self, point: Point, weights: Point, steps: int, refresh: bool = False
    ) -> dict[str, np.ndarray]:
        function, x = self.slice.at({**point, **weights}), self.slice.layout.pack(point)
        if len(x) <= (_MOST_WHITENED if self.root is None else _MOST_REFRESHED * refresh):
            self.root = optimise.whiten(function, x, self.root)[0]
        steps *= 5 if len(x) > _MOST_REFRESHED else 1
        x = optimise.maximise(function, x, self.root, steps, _GAIN)
        return {**point, **self.slice.layout.unpack(x)}

    def climb(self, point: Point) -> dict[str, np.ndarray]:
        """Fit from a start that may be any distance away."""
        layout = self.slice.layout
        if layout.size > _MOST_REFRESHED:
            return self.fit(point, {}, _FAR_STEPS)
        x, self.root, _ = optimise.climb(self.slice.at(point), layout.pack(point))
        return {**point, **layout.unpack(x)}

    def distance(self, first: Point, second: Point) -> float:
        """The mean squared difference, in standard errors."""
        if self.root is None or self.slice.layout.size == 0:
            return 0.0
        gap = self.slice.layout.pack(first) - self.slice.layout.pack(second)
        return float(np.mean(optimise.coordinates(self.root, gap) ** 2))


def row_densities(compiled: CompiledModel, name: str, point: Point) -> np.ndarray:
    conditional = compiled.conditionals[name]
    assert conditional.scorer is not None
    rows, columns = conditional.structure.identity, point[name].astype(np.int32)
    columns %= conditional.structure.columns  # a stand-in may be a negative index
    return log_densities(conditional.scorer(point)[0], rows, columns)


@dataclass
class Search:
    compiled: CompiledModel
    sweepers: Mapping[str, Sweeper]
    fitter: Fitter  # of the outcome's parameters
    last_fitter: Fitter  # of those and the prior's
    rng: np.random.Generator

    def __call__(
        self, point: Point, stages: tuple[float, ...], patience: int, finish: int, looser: float = 0
    ) -> Point:
        """`stages` are stiffnesses, which lower gamma by `looser`. The true model comes last."""
        for stiffness in stages if self.fitter.slice.layout.size else ():
            point = self._alternate(point, self.fitter, stiffness, patience, looser)
        if looser:  # or else the first sweep would undo the new rate
            point = self.last_fitter.fit(point, {}, 20, refresh=True)
        return self._alternate(point, self.last_fitter, np.inf, finish, 0.0)

    def height(self, point: Point) -> float:
        objective = self.last_fitter.slice
        return objective.at(point)(objective.layout.pack(point))[0]

    def worst_row(self, point: Point) -> float:
        """How far its density is below the median row's, but for a large file's few stragglers."""
        densities = [row_densities(self.compiled, name, point) for name in self.sweepers]
        return max(np.median(each) - np.sort(each)[len(each) // 2001] for each in densities)

    def _alternate(
        self, point: Point, fitter: Fitter, stiffness: float, patience: int, looser: float
    ) -> Point:
        """Sweep and fit in turn, until `patience` rounds leave the fit where it was."""
        for sweeper in self.sweepers.values():
            sweeper.forget()
        # A large file's standard errors are finer than a start needs.
        checked, settled = point, 1.5 * (1 + sweeper.n / 2000)
        for round_ in range(_MOST_ROUNDS):
            weights = {}
            for name in self.sweepers:
                pairing, weights[weights_name(name)] = self._sweep(name, point, stiffness, looser)
                point = {**point, name: pairing}
            point = fitter.fit(point, weights, 3, refresh=round_ % (2 * patience) == 0)
            if (round_ + 1) % patience == 0:
                if fitter.distance(point, checked) < settled:
                    break
                checked = point
        return point

    def _sweep(
        self, name: str, point: Point, stiffness: float, looser: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The new pairing, and each row's weight in the fit."""
        scorer, sweeper = self.compiled.conditionals[name].scorer, self.sweepers[name]
        assert scorer is not None
        likelihood, gamma = scorer(point)
        if stiffness == np.inf:
            state = sweeper.sweep(point[name], gamma, likelihood, self.rng, tune=True)
            return state.pairing, np.ones(sweeper.n)
        rows = np.arange(0, sweeper.n, 1 + sweeper.n // 2000, dtype=np.int32)
        sample = np.sort(log_densities(likelihood, rows, point[name][rows] % scorer.columns))
        knee = sample[int(_KNEE * (len(sample) - 1))]
        bounded = likelihood._replace(knee=knee, stiffness=stiffness)
        state = sweeper.sweep(point[name], gamma - looser, bounded, self.rng, tune=True)
        slope = np.exp(np.minimum(state.density - knee, 0) / stiffness)  # of the bounded density
        return state.pairing, slope / slope.mean()
