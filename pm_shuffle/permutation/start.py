"""A start in the main mode, for the step and for MCEM.

At the naive fit, wrongly paired rows drag the parameters away. With a strong signal the pairing
then adapts to those parameters and holds them there. So the search is a stochastic EM in which a
row's score falls only logarithmically below the median row's. That bounds each row's influence,
whatever the likelihood, and the bound is lifted by stages.
"""

from collections.abc import Collection, Mapping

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
_STIFFNESS = (1.0, 4.0, 30.0)
_MOST_ROUNDS, _CHECK_EVERY = 100, 4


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
        if conditional.scorer is not None:
            rows, (likelihood, _) = conditional.structure.identity, conditional.scorer(point)
            density = log_densities(likelihood, rows, point[name].astype(np.int32))
            if len(bad := np.flatnonzero(~np.isfinite(density))):
                raise ValueError(
                    f"At the initial values, the likelihood of {name_rows(bad)} is zero or NaN "
                    f"with the partner that `{name}` gives. Look for NaN in the data, or give "
                    "`initvals` under which every row is possible."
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
    for _ in range(3):
        point = fitter.fit(point, {}, 15, refresh=True)
    moving = {
        name: sweeper
        for name, sweeper in sweepers.items()
        if name not in given and compiled.conditionals[name].scorer
    }
    if moving:
        point = fitter.fit(point, bootstrap(), 10) if disperse else point
        for stiffness in _STIFFNESS if outcome else ():
            point = _alternate(compiled, point, fitter, moving, rng, stiffness)
        fitter = _Fitter(compiled, outcome | rates, point)
        point = _alternate(compiled, point, fitter, moving, rng, np.inf)
    return fitter.fit(point, bootstrap(), 10) if disperse else point


def _alternate(
    compiled: CompiledModel,
    point: dict[str, np.ndarray],
    fitter: _Fitter,
    sweepers: Mapping[str, Sweeper],
    rng: np.random.Generator,
    stiffness: float,
) -> dict[str, np.ndarray]:
    """Sweep and fit in turn, until the fit stops drifting."""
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
                rows = compiled.conditionals[name].structure.identity
                stride = 1 + len(rows) // 5000
                sample = log_densities(
                    likelihood, rows[::stride].copy(), point[name][::stride].copy()
                )
                likelihood = likelihood._replace(knee=np.median(sample), stiffness=stiffness)
            state = sweeper.sweep(point[name], gamma, likelihood, rng, tune=True)
            point = {**point, name: state.pairing}
            if stiffness < np.inf:  # the slope of the bounded score, from the score itself
                slope = np.exp(np.minimum(state.density - likelihood.knee, 0) / stiffness)
                weights[weights_name(name)] = slope / slope.mean()
        point = fitter.fit(point, weights, 3, refresh=round_ % (2 * _CHECK_EVERY) == 0)
        if (round_ + 1) % _CHECK_EVERY == 0:
            if fitter.distance(point, checked) < 2:
                break
            checked = point
    return point
