"""A start in the main mode, for the step and for MCEM.

A quick search is enough for most files. If some row still fits very badly, slower ones follow until
two agree. If the links seem to carry little signal, another tries a much higher mismatch rate.
"""

from collections.abc import Callable, Collection, Mapping
from functools import reduce

import numpy as np

from pm_shuffle.permutation.arrays.assignment import name_rows
from pm_shuffle.permutation.arrays.structures import Hamming
from pm_shuffle.permutation.arrays.sweep import Sweeper
from pm_shuffle.permutation.graph.compiled import CompiledModel
from pm_shuffle.permutation.graph.scorer import Point
from pm_shuffle.permutation.inputs import check_pairings
from pm_shuffle.permutation.mode_search import Fitter, Search, row_scores

_QUICK, _THOROUGH = (1.0, 4.0), (0.15, 0.35, 0.6, 1.0, 4.0, 30.0)  # stiffness, by stage
_BAD_ROW = 25.0  # below the median row's score
_WEAK, _SHUFFLES = 0.1, 8  # evidence per row, and the random pairings that it is measured against
_LOOSER = 1.5  # off gamma, which leaves under a quarter as many rows in place


def given_names(compiled: CompiledModel, point: Point | None) -> set[str]:
    """The variables whose initial values the user chose."""
    default, point = compiled.initial_point(0), point or {}
    changed = {name for name in point if not np.array_equal(point[name], default[name])}
    return compiled.with_initval | changed


def check_start(compiled: CompiledModel, point: Point) -> None:
    for name, conditional in compiled.conditionals.items():
        check_pairings(point[name], conditional.structure.scores, f"initvals[{name!r}]")
    for name, conditional in compiled.conditionals.items():
        scores = row_scores(compiled, name, point) if conditional.scorer else np.zeros(0)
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

    fitter = Fitter(compiled, outcome, point)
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
    search = Search(compiled, moving, fitter, Fitter(compiled, outcome | rates, point), rng)
    # A sampler's tuning finishes the climb, but MCEM takes few and costly steps.
    quick, slow = 4, int(np.clip(1e5 / rows, 4, 20))
    finish = quick if disperse else int(np.clip(3e4 / rows, 4, 25))
    best = search(fitter.fit(naive, bootstrap(), 10) if disperse else naive, _QUICK, quick, finish)

    margin = 10 + 3 * np.sqrt(rows)  # what the drawn pairing adds to the height by chance
    for attempt in range(int(np.clip(1e5 / rows, 1, 10)) if outcome else 0):
        if search.worst_row(best) < _BAD_ROW:
            break
        other = search(naive if attempt % 2 else point, _THOROUGH, slow, slow)
        gain = search.height(other) - search.height(best)
        if abs(gain) < margin and attempt:
            break
        best = other if gain > margin else best

    [name, *more] = moving
    if (
        outcome
        and rates
        and not more
        and isinstance(compiled.conditionals[name].structure, Hamming)
    ):
        evidence = _link_evidence(compiled, name, best, rng)
        if (first := evidence(best)) < _WEAK * rows:
            other = search(naive, _QUICK, slow, slow, looser=_LOOSER)
            best = other if evidence(other) > first + 10 + first / 2 else best
    for sweeper in moving.values():
        sweeper.forget()
    return search.last_fitter.fit(best, bootstrap(), 10) if disperse else dict(best)


def _link_evidence(
    compiled: CompiledModel, name: str, first: Point, rng: np.random.Generator
) -> Callable[[Point], float]:
    """How much better a mode explains the file than random partners would, as a mixture.

    Heights cannot compare modes with different rates, since they ignore the number of pairings.
    """
    structure = compiled.conditionals[name].structure
    gamma = np.zeros(structure.scores.level.max() + 1)
    shuffled = ({**first, name: structure.draw(rng, gamma, 1)[0]} for _ in range(_SHUFFLES))
    at_random = reduce(np.logaddexp, (row_scores(compiled, name, each) for each in shuffled))
    at_random = np.maximum(at_random - np.log(_SHUFFLES), row_scores(compiled, name, first) - 5)

    def evidence(point: Point) -> float:
        share = np.clip(np.mean(point[name] != structure.identity), 1e-9, 1 - 1e-9)
        in_place = row_scores(compiled, name, {**point, name: structure.identity})
        return np.logaddexp(np.log1p(-share) + in_place - at_random, np.log(share)).sum()

    return evidence
