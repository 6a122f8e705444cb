"""A start in the main mode, for the step and for MCEM.

A quick search is enough for most files. If some row still fits very badly, slower ones follow until
two agree. If the links seem to carry little signal, another tries a much higher mismatch rate.
"""

from collections.abc import Callable, Collection, Mapping
from functools import reduce

import numpy as np

from pm_shuffle.permutation.core.assignment import name_rows
from pm_shuffle.permutation.graph.scorer import Point
from pm_shuffle.permutation.inputs import check_pairings
from pm_shuffle.permutation.model.compiled import CompiledModel
from pm_shuffle.permutation.moves.sweep import Sweeper
from pm_shuffle.permutation.start.search import Fitter, Search, row_densities
from pm_shuffle.permutation.structures import Hamming

_QUICK, _THOROUGH = (1.0, 4.0), (0.15, 0.35, 0.6, 1.0, 4.0, 30.0)  # stiffness, by stage
_PATIENCE = 4  # rounds of a quick search that must leave the fit where it was
_CHEAP_ROWS = 100_000  # a smaller file is given more patience, and more searches
_BAD_ROW = 25.0  # below the median row's score
_WEAK, _SHUFFLES = 0.1, 8  # evidence per row, and the random pairings that it is measured against
_LOOSER = 1.5  # off gamma, which leaves under a quarter as many rows in place


def given_names(compiled: CompiledModel, point: Point) -> set[str]:
    """The variables whose initial values the user chose."""
    default = compiled.initial_point(0)
    changed = {name for name in point if not np.array_equal(point[name], default[name])}
    return compiled.with_initval | changed


def check_start(compiled: CompiledModel, point: Point) -> None:
    for name, conditional in compiled.conditionals.items():
        check_pairings(point[name], conditional.structure, f"initvals[{name!r}]")
    for name, conditional in compiled.conditionals.items():
        densities = row_densities(compiled, name, point) if conditional.scorer else np.zeros(0)
        if len(bad := np.flatnonzero(~np.isfinite(densities))):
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
    if not compiled.continuous or compiled.objective is None:
        return dict(point)
    outcome, rates, others = _roles(compiled, point, given)
    point = dict(point)
    for name in sorted(others) if disperse else ():
        shifted = point[name] + rng.uniform(-1, 1, point[name].shape)
        point[name] = np.asarray(shifted, point[name].dtype)

    def scatter(fitter: Fitter, point: Point) -> dict[str, np.ndarray]:
        """Refit with weights that spread the chains a little more widely than the posterior."""
        if not disperse or compiled.objective is None:
            return dict(point)
        weights = {name: rng.gamma(0.5, 2, size) for name, size in compiled.objective.rows.items()}
        return fitter.fit(point, weights, 10)

    fitter = Fitter(compiled, outcome, point)
    naive = fitter.climb(point)
    moving = {
        name: sweeper
        for name, sweeper in sweepers.items()
        if name not in given and compiled.conditionals[name].scorer
    }
    if not moving:
        return scatter(fitter, naive)
    search = Search(compiled, moving, fitter, Fitter(compiled, outcome | rates, point), rng)
    # A sampler's tuning finishes the climb, but MCEM takes few and costly steps.
    finish = _PATIENCE if disperse else _afford(compiled, 0.3, _PATIENCE, 25)
    best = search(scatter(fitter, naive), _QUICK, _PATIENCE, finish)
    if outcome:
        best = _search_thoroughly(search, best, (point, naive))
    if outcome and rates:
        best = _try_a_higher_rate(search, best, naive)
    for sweeper in moving.values():
        sweeper.forget()
    return scatter(search.last_fitter, best)


def _roles(
    compiled: CompiledModel, point: Point, given: Collection[str]
) -> tuple[set[str], set[str], set[str]]:
    """The outcome's parameters, the prior's, and the variables that are not fitted."""
    free = {value.name for value in compiled.continuous} - set(given)
    # Fitting a value for each row would explain any pairing; fitting a scale above it, none.
    most = max(compiled.rows / 2, 4)
    outcome = {name for name in free & compiled.in_data if point[name].size < most}
    rates = (free & compiled.in_pairing_priors) - outcome
    return outcome, rates, free - outcome - rates


def _afford(compiled: CompiledModel, share: float, least: int, most: int) -> int:
    return int(np.clip(share * _CHEAP_ROWS / compiled.rows, least, most))


def _search_thoroughly(search: Search, best: Point, origins: tuple[Point, Point]) -> Point:
    """While some row fits very badly, search slowly from each origin in turn, until two agree."""
    margin = 10 + 3 * np.sqrt(search.compiled.rows)  # what a pairing adds to the height by chance
    patience = _afford(search.compiled, 1, _PATIENCE, 20)
    for attempt in range(_afford(search.compiled, 1, 1, 10)):
        if search.worst_row(best) < _BAD_ROW:
            break
        other = search(origins[attempt % 2], _THOROUGH, patience, patience)
        gain = search.height(other) - search.height(best)
        if abs(gain) < margin and attempt:
            break
        best = other if gain > margin else best
    return best


def _try_a_higher_rate(search: Search, best: Point, naive: Point) -> Point:
    """Links that seem to carry little signal may be mostly wrong."""
    compiled, [name, *more] = search.compiled, search.sweepers
    if more or not isinstance(compiled.conditionals[name].structure, Hamming):
        return best
    evidence = _link_evidence(compiled, name, best, search.rng)
    if (first := evidence(best)) >= _WEAK * compiled.rows:
        return best
    patience = _afford(compiled, 1, _PATIENCE, 20)
    other = search(naive, _QUICK, patience, patience, looser=_LOOSER)
    return other if evidence(other) > first + 10 + first / 2 else best


def _link_evidence(
    compiled: CompiledModel, name: str, first: Point, rng: np.random.Generator
) -> Callable[[Point], float]:
    """How much better a mode explains the file than random partners would, as a mixture.

    Heights cannot compare modes with different rates, since they ignore the number of pairings.
    """
    structure = compiled.conditionals[name].structure
    gamma = np.zeros(structure.scores.level.max() + 1)
    shuffled = ({**first, name: structure.draw(rng, gamma, 1)[0]} for _ in range(_SHUFFLES))
    at_random = reduce(np.logaddexp, (row_densities(compiled, name, each) for each in shuffled))
    at_random = np.maximum(at_random - np.log(_SHUFFLES), row_densities(compiled, name, first) - 5)

    def evidence(point: Point) -> float:
        share = np.clip(np.mean(point[name] != structure.identity), 1e-9, 1 - 1e-9)
        in_place = row_densities(compiled, name, {**point, name: structure.identity})
        return np.logaddexp(np.log1p(-share) + in_place - at_random, np.log(share)).sum()

    return evidence
