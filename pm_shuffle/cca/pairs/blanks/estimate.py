"""Thresholds and correlations from whole rows: one scoring step away from a working model.

The step is linear in the rows' scores. So it undoes the working model's shrinkage, and has none of
the bias of a small table's own estimate.
"""

import warnings

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from pm_shuffle.cca.families.family import GAUSSIAN
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.pairs.blanks.information import WholeRows
from pm_shuffle.cca.pairs.blanks.working import WorkingModel, moved_thresholds
from pm_shuffle.cca.pairs.fit import fit_graph
from pm_shuffle.cca.pairs.statistics import (
    JointStatistics,
    NormalPairs,
    PairStatistics,
    ideal_statistics,
)
from pm_shuffle.cca.pairs.tables import PairTables

MAX_PARAMETERS = 7000

# Blanks are stray if no pair loses a larger share of its rows, or moves by more standard errors.
_STRAY_SHARE, _STRAY_ERRORS = 0.05, 0.75
# Blanks are related to answers if a margin moves this many times as far as chance moves it.
_RELATED = 6.0
# Among fewer rows, a table's own estimate is biased, and an item can be constant by chance.
_FEW_ROWS = 20
# The start has half of a pair's own misfit at this many rows.
_TRUSTED_ROWS = 500
_MAX_PASSES = 40
# The passes end when no statistic moves by this many standard errors, of at least this size.
_SETTLED, _LEAST_ERROR = 0.15, 0.01
# The information is worked out again when a correlation has moved this far.
_STALE = 0.04
_STRONGEST = 0.95


def allow_for_blanks(pairwise: PairStatistics, graph: ItemGraph) -> PairStatistics:
    """Return the statistics of whole rows, or the pairs' own if blanks can hardly move them."""
    rows, together = WholeRows(pairwise.tables), pairwise.tables.together
    n_answers, (first, second) = rows.tables.margins.sum(axis=1), rows.tables.pairs
    # One group may not have been asked an item at all, which moves nothing.
    is_asked = n_answers[first] * n_answers[second] > 0
    lost, shift = is_asked * (1 - together / n_answers.max()), _shifts(rows.tables)
    if not together.any() or (lost.max() < _STRAY_SHARE and shift.max() < _STRAY_ERRORS):
        return pairwise
    if rows.size > MAX_PARAMETERS:
        related = (shift**2 > _RELATED**2 * lost.clip(0.01)).any()
        if related or np.median(together[rows.seen]) < _FEW_ROWS:
            warnings.warn(
                "Blanks depend on answers or leave few rows to a pair, so the estimates may be "
                f"biased. Whole rows would mend that, but here they have {rows.size:,} thresholds "
                f"and correlations; the limit is {MAX_PARAMETERS:,}. Fit fewer factors at a time.",
                stacklevel=5,
            )
        return pairwise
    free = rows.tables.testable | (together > 0) & (together < _FEW_ROWS)
    is_met, is_placed = (rows.tables.square(each).any(axis=1) for each in (together, free))
    for index in np.flatnonzero(is_met & ~is_placed):
        warnings.warn(
            f"Item {graph.items[index]!r} never varies together with another, as if it screened "
            "for all of them. The data can then hardly tell how those who passed differ from the "
            "rest, so every loading is in doubt. Leave it out to describe just those people.",
            stacklevel=5,
        )
    fit = fit_graph(pairwise.composite(), graph.with_family(GAUSSIAN))
    departure = -fit.model.misfit(fit.vector)[0] * free * together / (together + _TRUSTED_ROWS)
    return _settle(WorkingModel(rows, fit.model, free, pairwise.thresholds, fit.vector, departure))


def _shifts(tables: PairTables) -> np.ndarray:
    """Return how far each pair's margins are from its items' own, in standard errors."""
    together, shifts = tables.together[:, None], []
    for items, axis in zip(tables.pairs, (2, 1), strict=True):
        running = tables.margins.cumsum(axis=1)[items]
        share = running / running[:, -1:].clip(1e-300)
        gap = tables.joint.sum(axis=axis).cumsum(axis=1) - together * share
        # At a rare level, one person more or less is no shift.
        shifts.append(np.abs(gap) / np.sqrt(together * share * (1 - share) + _FEW_ROWS))
    return np.max(shifts, axis=(0, 2))


class _OneStep:
    """The scoring step for the thresholds and the free pairs, and its covariance.

    A pair that is seen but not free, such as a screening question with an item that it gates,
    follows the graph's fit to the free pairs.
    """

    def __init__(self, working: WorkingModel, information: np.ndarray, excess: np.ndarray) -> None:
        seen, n_thresholds = working.rows.seen, working.rows.finite.sum()
        free, jacobian = working.free[seen], working.implied()[1][seen]
        self._kept = np.append(np.ones(n_thresholds, dtype=bool), free)
        variance = 1 / information.diagonal()[n_thresholds:] + working.prior_variance()[seen]
        weighted = (jacobian[free] / variance[free, None]).T
        gram = (weighted @ jacobian[free]).toarray() + np.eye(len(working.vector))
        follow = jacobian[~free] @ np.linalg.inv(gram) @ weighted
        self._follow = np.pad(follow, [(0, 0), (n_thresholds, 0)])
        information, excess = (self._fold(self._fold(each).T) for each in (information, excess))
        self._inverse = cho_solve(cho_factor(information), np.eye(len(information)))
        self.covariance = self._inverse
        if excess.any():
            self.covariance = self._inverse + self._inverse @ excess @ self._inverse

    def _fold(self, values: np.ndarray) -> np.ndarray:
        return values[self._kept] + self._follow.T @ values[~self._kept]

    def __call__(self, score: np.ndarray) -> np.ndarray:
        return self._inverse @ self._fold(score)


def _settle(working: WorkingModel) -> JointStatistics:
    """Improve the working model until the statistics no longer depend on it."""
    rows, (expanded_at, previous) = working.rows, np.full((2, 1), np.inf)
    length, direction = 1.0, np.zeros(rows.size + len(working.vector))
    for index in range(_MAX_PASSES):
        thresholds, corr = working.thresholds, working.correlations()
        if np.abs(corr - expanded_at).max() > _STALE:
            score, information, excess = rows.expand(thresholds, corr)
            one_step, expanded_at = _OneStep(working, information, excess), corr
        else:
            score = rows.score(thresholds, corr)
        rho, step = corr[rows.tables.pairs], one_step(score)
        estimate = np.append(thresholds[rows.finite], rho[working.free]) + step
        change = np.abs(estimate - previous) / np.sqrt(one_step.covariance.diagonal()).clip(
            _LEAST_ERROR
        )
        if change.max() < _SETTLED * min(length, 1):
            break
        last, direction, previous = direction, working.direction(score, information), estimate
        if index:
            # The information is rough. The last step shows whether steps fall short or overshoot.
            closed = 1 - float(direction @ last / (last @ last))
            length = float(np.clip(length / max(closed, 0.1), 0.2, 1.5))
        working = working.moved(length * direction)
    else:
        warnings.warn(
            "The fit to whole rows, which allows for blanks, did not converge. Some items may "
            "have too few answers, or be answered by too narrow a group.",
            stacklevel=6,
        )
    return _statistics(working, thresholds, rho, step, one_step.covariance)


def _statistics(
    working: WorkingModel,
    thresholds: np.ndarray,
    rho: np.ndarray,
    step: np.ndarray,
    covariance: np.ndarray,
) -> JointStatistics:
    """Take the step, and complete the pair tables to agree with it."""
    tables, free, n_thresholds = working.rows.tables, working.free, working.rows.finite.sum()
    thresholds = moved_thresholds(thresholds, step[:n_thresholds])
    correlation, variance = rho * free, np.full(len(rho), np.inf)
    correlation[free] += step[n_thresholds:]
    variance[free] = covariance.diagonal()[n_thresholds:]

    ideal = ideal_statistics(tables, thresholds, rho)
    expected = (ideal.expected_influence + (rho - correlation)[:, None, None]) * free[:, None, None]

    # Each table has as many rows as would tell its correlation that well.
    worth = np.minimum(1 / (ideal.information * variance), tables.n_rows)
    mass = NormalPairs(tables, thresholds, correlation.clip(-_STRONGEST, _STRONGEST)).mass
    completed = tables.completed(worth[:, None, None] * mass)
    estimates = thresholds, correlation, variance, 1 / variance, expected
    return JointStatistics(completed, *estimates, covariance=covariance)
