"""The E-step: a chain of pairings that persists, and the complete-data gradients along it."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass

import numpy as np

from pm_shuffle.permutation.graph.scorer import Point
from pm_shuffle.permutation.model import optimise
from pm_shuffle.permutation.model.compiled import CompiledModel
from pm_shuffle.permutation.model.objective import Slice
from pm_shuffle.permutation.moves.sweep import Sweeper
from pm_shuffle.permutation.results.store import PairingStore

_MOST_STORED = 4000
TWO_LANES = 30_000  # rows, from which a sweep is worth a thread


@dataclass
class _Lane:
    point: dict[str, np.ndarray]
    sweepers: Mapping[str, Sweeper]
    rng: np.random.Generator


class Chain:
    """`x` is the vector of unconstrained parameters throughout.

    In a large file a twin of the chain shares the work, in a second thread. It does so on any
    machine, so that a seed's result does not depend on the cores.
    """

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
        self.rows = compiled.rows
        self.lanes = [_Lane(self.point, sweepers, rng)]
        [first, *others] = self.conditionals.values()
        self.scorer = None if others else first.scorer  # if only the parameters change its scores
        self.forget_draws()

    def add_twin(self) -> None:
        if self.scorer and self.rows >= TWO_LANES:
            shared = {id(each.scores): each.scores for each in self.sweepers.values()}
            sweepers = deepcopy(self.sweepers, shared)
            self.lanes.append(_Lane(dict(self.point), sweepers, self.rng.spawn(1)[0]))

    def forget_draws(self) -> None:
        self.stores = {
            x.name: PairingStore(x.structure.reference) for x in self.conditionals.values()
        }

    def gradients(self, x: np.ndarray, burn: int, draws: int, keep: bool = False) -> np.ndarray:
        """The gradient of the complete-data objective at `draws` pairings, or one more."""
        count = len(self.lanes)
        return np.concatenate(self._run([x] * count, burn, -(-draws // count), keep))

    def visit(self, places: Sequence[np.ndarray], burn: int, draws: int) -> np.ndarray:
        """The mean gradient at each of an even number of places. The chain returns from each."""
        found, count = [], len(self.lanes)
        for start in range(0, len(places), count):
            with self.excursion():
                found.append(self._run(places[start : start + count], burn, draws, False))
        return np.concatenate(found).mean(axis=1)

    @contextmanager
    def excursion(self) -> Iterator[None]:
        """Afterwards, the chain is where it was."""
        homes = [dict(lane.point) for lane in self.lanes]
        yield
        for lane, home in zip(self.lanes, homes, strict=True):
            lane.point |= home

    def _run(self, places: Sequence[np.ndarray], burn: int, draws: int, keep: bool) -> np.ndarray:
        """The gradients of each lane at its place. Only the sweeps run in threads."""
        scored = []
        for lane, x in zip(self.lanes, places, strict=True):
            lane.point |= self.parameters.layout.unpack(x)
            scored.append(deepcopy(self.scorer(lane.point)) if self.scorer else None)

        def advance(k: int, tune: bool) -> None:
            lane = self.lanes[k]
            for name, each in self.conditionals.items():
                sweep = each.sweep(lane.point, lane.sweepers[name], lane.rng, tune, scored[k])
                lane.point[name] = sweep.pairing

        found = np.empty((len(places), draws, len(places[0])))
        with ThreadPoolExecutor(1) as pool:
            for t in range(-burn, draws):
                twins = [pool.submit(advance, k, t < 0) for k in range(1, len(places))]
                advance(0, t < 0)
                for twin in twins:
                    twin.result()
                for k, lane in enumerate(self.lanes if t >= 0 else ()):
                    found[k, t] = self.parameters.at(lane.point)(places[k])[1]
                    for name, store in self.stores.items():
                        if keep and len(store) < _MOST_STORED:
                            store.append(lane.point[name])
        return found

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
