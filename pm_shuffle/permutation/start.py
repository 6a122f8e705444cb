"""A start in the main mode, for the step and for MCEM.

At the naive fit, wrongly paired rows drag the parameters away. With a strong signal the pairing
then adapts to those parameters and holds them there. So the search is a stochastic EM in which a
row's score falls only logarithmically below the best rows'. That bounds each row's influence,
whatever the likelihood, and the bound is lifted by stages. If some row still fits very badly,
slower searches follow until two agree.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from pm_shuffle.permutation.arrays import optimise
from pm_shuffle.permutation.arrays.assignment import name_rows
from pm_shuffle.permutation.arrays.likelihood import log_densities
from pm_shuffle.permutation.arrays.sweep import Sweeper
from pm_shuffle.permutation.graph.compiled import CompiledModel
from pm_shuffle.permutation.graph.objective import weights_name
from pm_shuffle.permutation.graph.scorer import Point
from pm_shuffle.permutation.inputs import check_pairings

_MOST_FOR_HESSIAN = 150
_KNEE = 0.98  # the quantile of the scores below which they are bounded
_QUICK, _THOROUGH = (1.0, 4.0), (0.15, 0.35, 0.6, 1.0, 4.0, 30.0)  # stiffness, by stage
_MOST_ROUNDS, _SETTLED, _BAD_ROW = 100, 1.5, 25.0


class _Mode(NamedTuple):
    point: Point
    height: float  # the log density there
    worst_row: float  # how far its score is below the median row's


class _Fitter:
    """Maximises over some variables, and carries its preconditioner from one fit to the next."""

    def __init__(self, compiled: CompiledModel, names: Collection[str], point: Point) -> None:
        assert compiled.objective is not None
        self.slice = compiled.objective.over(names, point, jacobian=True)
        self.root: np.ndarray | None = None

    def fit(
        self, point: Point, weights: Point, steps: int, refresh: bool = False
    ) -> dict[str, np.ndarray]:
        function, x = self.slice.at({**point, **weights}), self.slice.layout.pack(point)
        if self.slice.layout.size > _MOST_FOR_HESSIAN:
            steps *= 5
        elif refresh or self.root is None:
            self.root = optimise.inverse_root(optimise.curvature(function, x, self.root))
        return {
            **point,
            **self.slice.layout.unpack(optimise.maximise(function, x, self.root, steps, 0.1)),
        }

    def distance(self, first: Point, second: Point) -> float:
        """The mean squared difference, in standard errors."""
        if self.root is None or self.slice.layout.size == 0:
            return 0.0
        gap = np.linalg.solve(
            self.root, self.slice.layout.pack(first) - self.slice.layout.pack(second)
        )
        return float(np.mean(gap**2))


def given_names(compiled: CompiledModel, point: Point | None) -> set[str]:
    """The variables whose initial values the user chose."""
    default, point = compiled.initial_point(0), point or {}
    changed = {name for name in point if not np.array_equal(point[name], default[name])}
    return compiled.with_initval | changed


def check_start(compiled: CompiledModel, point: Point) -> None:
    for name, conditional in compiled.conditionals.items():
        check_pairings(point[name], conditional.structure.scores, f"initvals[{name!r}]")
    for name, conditional in compiled.conditionals.items():
        scores = _row_scores(compiled, name, point) if conditional.scorer else np.zeros(0)
        if len(bad := np.flatnonzero(~np.isfinite(scores))):
            raise ValueError(
                f"At the initial values, the likelihood of {name_rows(bad)} is zero or NaN with "
                f"the partner that `{name}` gives. Look for NaN in the data, or give `initvals` "
                "under which every row is possible."
            )


def find_start(
    compiled: CompiledModel,
    point: Point,
    given: Collection[str],
    sweepers: Mapping[str, Sweeper],
    rng: np.random.Generator,
    disperse: bool,
) -> dict[str, np.ndarray]:
    """Move the variables that are not `given`. With `disperse`, each call ends somewhere else."""
    point = dict(point)
    if not compiled.continuous or compiled.objective is None:
        return point
    free = {value.name for value in compiled.continuous} - set(given)
    rows = max(each.structure.n for each in compiled.conditionals.values())
    # Fitting a value for each row would explain any pairing; fitting a scale above it, none.
    outcome = {name for name in free & compiled.in_data if point[name].size < max(rows / 2, 4)}
    rates = (free & compiled.in_pairing_priors) - outcome
    for name in sorted(free - outcome - rates) if disperse else ():
        shifted = point[name] + rng.uniform(-1, 1, point[name].shape)
        point[name] = np.asarray(shifted, point[name].dtype)

    def bootstrap() -> dict[str, np.ndarray]:
        """Weights that scatter a fit a little more widely than the posterior."""
        sizes = compiled.objective.rows if compiled.objective and disperse else {}
        return {name: rng.gamma(0.5, 2, size) for name, size in sizes.items()}

    fitter = _Fitter(compiled, outcome, point)
    naive = point
    for _ in range(3):
        naive = fitter.fit(naive, {}, 15, refresh=True)
    moving = {
        name: sweeper
        for name, sweeper in sweepers.items()
        if name not in given and compiled.conditionals[name].scorer
    }
    if not moving:
        return fitter.fit(naive, bootstrap(), 10) if disperse else naive
    last_fitter = _Fitter(compiled, outcome | rates, point)

    def search(start: Point, stages: tuple[float, ...], patience: int) -> _Mode:
        for stiffness in stages if outcome else ():
            start = _alternate(compiled, start, fitter, moving, rng, stiffness, patience)
        # A sampler's tuning finishes the climb, but MCEM takes few and costly steps.
        patience = patience if disperse else int(np.clip(3e4 / rows, 4, 25))
        end = _alternate(compiled, start, last_fitter, moving, rng, np.inf, patience)
        scores = [_row_scores(compiled, name, end) for name in moving]
        worst = max(np.median(each) - each.min() for each in scores)
        return _Mode(end, last_fitter.slice.at(end)(last_fitter.slice.layout.pack(end))[0], worst)

    best = search(fitter.fit(naive, bootstrap(), 10) if disperse else naive, _QUICK, 4)
    margin = 10 + 3 * np.sqrt(rows)  # what the drawn pairing adds to the height by chance
    for attempt in range(int(np.clip(1e5 / rows, 1, 10)) if outcome else 0):
        if best.worst_row < _BAD_ROW:
            break
        patience = int(np.clip(1e5 / rows, 4, 20))
        other = search(naive if attempt % 2 else point, _THOROUGH, patience)
        if abs(other.height - best.height) < margin and attempt:
            break
        best = other if other.height > best.height + margin else best
    for sweeper in moving.values():
        sweeper.forget()
    return last_fitter.fit(best.point, bootstrap(), 10) if disperse else dict(best.point)


def _row_scores(compiled: CompiledModel, name: str, point: Point) -> np.ndarray:
    conditional = compiled.conditionals[name]
    assert conditional.scorer is not None
    rows, columns = conditional.structure.identity, point[name].astype(np.int32)
    return log_densities(conditional.scorer(point)[0], rows, columns)


def _alternate(
    compiled: CompiledModel,
    point: Point,
    fitter: _Fitter,
    sweepers: Mapping[str, Sweeper],
    rng: np.random.Generator,
    stiffness: float,
    patience: int,
) -> Point:
    """Sweep and fit in turn, until `patience` rounds leave the fit where it was."""
    for sweeper in sweepers.values():
        sweeper.forget()
    checked = point
    for round_ in range(_MOST_ROUNDS):
        weights = {}
        for name, sweeper in sweepers.items():
            scorer = compiled.conditionals[name].scorer
            assert scorer is not None
            likelihood, gamma = scorer(point)
            if stiffness < np.inf:
                rows = np.arange(0, sweeper.n, 1 + sweeper.n // 2000, dtype=np.int32)
                sample = np.sort(log_densities(likelihood, rows, point[name][rows]))
                knee = sample[int(_KNEE * (len(sample) - 1))]
                likelihood = likelihood._replace(knee=knee, stiffness=stiffness)
            state = sweeper.sweep(point[name], gamma, likelihood, rng, tune=True)
            point = {**point, name: state.pairing}
            if stiffness < np.inf:  # the slope of the bounded score, from the score itself
                slope = np.exp(np.minimum(state.density - likelihood.knee, 0) / stiffness)
                weights[weights_name(name)] = slope / slope.mean()
        point = fitter.fit(point, weights, 3, refresh=round_ % (2 * patience) == 0)
        if (round_ + 1) % patience == 0:
            if fitter.distance(point, checked) < _SETTLED * (1 + sweeper.n / 2000):
                break
            checked = point
    return point
