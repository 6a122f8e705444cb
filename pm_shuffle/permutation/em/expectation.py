"""The E-step: a chain of pairings that persists, and the complete-data scores along it."""

from collections.abc import Mapping

import numpy as np

from pm_shuffle.permutation.arrays import optimise
from pm_shuffle.permutation.arrays.store import PairingStore
from pm_shuffle.permutation.arrays.sweep import Sweeper
from pm_shuffle.permutation.graph.compiled import CompiledModel
from pm_shuffle.permutation.graph.objective import Slice
from pm_shuffle.permutation.graph.scorer import Point

_MOST_STORED = 4000


class Chain:
    """`x` is the vector of unconstrained parameters throughout."""

    def __init__(
        self,
        compiled: CompiledModel,
        parameters: Slice,
        point: Point,
        sweepers: Mapping[str, Sweeper],
        rng: np.random.Generator,
    ) -> None:
        self.conditionals, self.parameters = compiled.conditionals, parameters
        self.point, self.sweepers, self.rng = dict(point), sweepers, rng
        self.rows = max(each.structure.n for each in self.conditionals.values())
        self.forget_draws()

    def forget_draws(self) -> None:
        self.stores = {
            x.name: PairingStore(x.structure.reference) for x in self.conditionals.values()
        }

    def scores(self, x: np.ndarray, burn: int, draws: int, keep: bool = False) -> np.ndarray:
        """The gradient of the complete-data objective at each of `draws` pairings."""
        self.point |= self.parameters.layout.unpack(x)
        found = np.empty((draws, len(x)))
        for t in range(-burn, draws):
            self.advance(fresh=t == -burn, tune=t < 0)
            if t >= 0:
                found[t] = self.objective()(x)[1]
            for name, store in self.stores.items() if keep and t >= 0 else ():
                if len(store) < _MOST_STORED:
                    store.append(self.point[name])
        return found

    def advance(self, fresh: bool, tune: bool) -> None:
        """`fresh` says that the parameters have changed since the last sweep."""
        for name, conditional in self.conditionals.items():
            reuse = not fresh and len(self.conditionals) == 1
            sweep = conditional.sweep(self.point, self.sweepers[name], self.rng, tune, reuse)
            self.point[name] = sweep.pairing

    def objective(self) -> optimise.Smooth:
        """The complete-data objective at the current pairing."""
        return self.parameters.at(dict(self.point))

    def stored_objective(self, most: int) -> optimise.Smooth:
        """Its mean over stored pairings."""
        count = min(map(len, self.stores.values()))
        points = [
            self.point | {name: store[number] for name, store in self.stores.items()}
            for number in np.linspace(0, count - 1, min(most, count)).astype(int)
        ]
        return self.parameters.at(*points)
