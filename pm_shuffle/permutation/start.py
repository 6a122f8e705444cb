"""A start in the main mode, for the step and for MCEM.

At the naive fit, wrongly paired rows drag the parameters away. With a strong signal the pairing
then adapts to those parameters and holds them there. So the search is a stochastic EM in which a
row's score falls only logarithmically below the median row's. That bounds each row's influence,
whatever the likelihood, and the bound is lifted by stages.
"""

from collections.abc import Collection, Mapping

import numpy as np

from pm_shuffle.permutation.arrays import optimise
from pm_shuffle.permutation.arrays.likelihood import log_densities
from pm_shuffle.permutation.arrays.sweep import Sweeper
from pm_shuffle.permutation.graph.compiled import CompiledModel
from pm_shuffle.permutation.graph.objective import weights_name
from pm_shuffle.permutation.graph.scorer import Point

_MOST_FOR_HESSIAN = 150


class _Fitter:
    """Maximises over some variables, and carries its preconditioner from one fit to the next."""

    def __init__(self, compiled: CompiledModel, names: Collection[str], point: Point) -> None:
        assert compiled.objective is not None
        self.slice = compiled.objective.over(names, point, jacobian=True)
        self.root: np.ndarray | None = None

    def fit(
        self, point: Point, weights: Point, steps: int, refresh: bool = False
    ) -> dict[str, np.ndarray]:
        function, x = self.slice.at({**point, **weights}), self.slice.pack(point)
        if self.slice.size > _MOST_FOR_HESSIAN:
            steps *= 5
        elif refresh or self.root is None:
            self.root = optimise.inverse_root(optimise.curvature(function, x, self.root))
        return {**point, **self.slice.unpack(optimise.maximise(function, x, self.root, steps, 0.1))}

    def distance(self, first: Point, second: Point) -> float:
        """The mean squared difference, in standard errors."""
        if self.root is None or self.slice.size == 0:
            return 0.0
        gap = np.linalg.solve(self.root, self.slice.pack(first) - self.slice.pack(second))
        return float(np.mean(gap**2))


def find_start(
    compiled: CompiledModel,
    point: Point,
    given: Collection[str],
    sweepers: Mapping[str, Sweeper],
    rng: np.random.Generator,
    disperse: bool,
) -> dict[str, np.ndarray]:
    raise NotImplementedError
