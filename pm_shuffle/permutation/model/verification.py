"""Compare a compiled pair score with the model's own log density, before anything trusts it."""

from collections.abc import Iterator

import numpy as np

from pm_shuffle.permutation.core.likelihood import log_densities
from pm_shuffle.permutation.graph.scorer import Point, PointFunction, Scorer
from pm_shuffle.permutation.graph.tracing import RowsInteract
from pm_shuffle.permutation.structures import FalseLinks, Structure

_PAIRS, _MOST_PAIRINGS = 20_000, 100  # to compare, in all
# Initial values are often zeros, which hide the covariates. Large covariates need small changes.
_JITTERS = (0.5, 1e-2, 1e-4, 1e-7, 1e-10, 1e-13, 0.0)
_MODERATE = 100.0  # times the density at the initial values: a larger one would drown any error
_ROUNDING = {"float64": 1e-8, "float32": 1e-6}


@np.errstate(all="ignore")
def verify(scorer: Scorer, total: PointFunction, structure: Structure, point: Point) -> None:
    """Raise RowsInteract unless the two differ by one constant over random pairings."""
    rng, name = np.random.default_rng(0), scorer.name
    pairings = [point[name], *_pairings(structure, point[name], rng)]

    def totals(point: Point, count: int | None = None) -> np.ndarray:
        return np.array([float(total({**point, name: each})[0]) for each in pairings[:count]])

    bounds = _MODERATE * (abs(totals(point, 2)) + structure.n)
    for jitter in _JITTERS:
        moved = {key: _jitter(value, jitter, rng) for key, value in point.items()}
        if np.isfinite((first := totals(moved, 2))[0]) and not (abs(first) > bounds).any():
            break
    else:
        return  # no sampler can start here, and `check_start` says why
    expected, likelihood = totals(moved), scorer(moved)[0]
    columns = [each % structure.columns for each in pairings]
    rows = np.array([log_densities(likelihood, structure.identity, each) for each in columns])
    found, possible = rows.sum(axis=1), expected > -np.inf
    sizes = 1 + abs(expected) + abs(rows).sum(axis=1)
    errors = abs(found - expected - (found - expected)[0]) / (sizes + sizes[0])
    if (possible != (found > -np.inf)).any() or (
        errors[possible] > _ROUNDING[scorer.precision]
    ).any():
        raise RowsInteract("the compiled score of a pair differs from the model's own logp")


def _jitter(value: np.ndarray, size: float, rng: np.random.Generator) -> np.ndarray:
    if value.dtype.kind != "f":
        return value
    return np.asarray(value + size * rng.normal(size=value.shape), value.dtype)


def _pairings(
    structure: Structure, start: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """From one that moves all rows to one that moves few, in case most pairs are impossible."""
    n, unmatched = structure.n, structure.scores.unmatched
    count = int(np.clip(_PAIRS // n, 2, _MOST_PAIRINGS))
    for size in np.geomspace(n, min(n, 3), count).round().astype(int):
        rows, pairing = rng.choice(n, size, replace=False), start.copy()
        if isinstance(structure, FalseLinks):
            pairing[rows] = structure.pool.draw(rng, rows, 1)[0]
        elif unmatched < 0:
            rows = rows[np.argsort(structure.parts[0][rows], kind="stable")]
            pairing[rows] = start[rows[np.lexsort((rng.random(size), structure.parts[0][rows]))]]
        else:
            pairing[rows] = unmatched
            free = np.setdiff1d(np.arange(unmatched), pairing)
            pairing[rows] = rng.permutation(np.append(free, pairing[rows]))[:size]
            if structure.pool:
                alone = np.union1d(rows[: size // 2], np.flatnonzero(pairing == unmatched))
                pairing[alone] = rng.integers(-unmatched, 0, len(alone))
        yield pairing
