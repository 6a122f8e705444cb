"""A baseline hazard that leaves the slopes where the partial likelihood has them.

With a free jump at each event, the profile likelihood is Cox's, and Efron's if tied events leave
the risk set a share at a time. Here the jumps are Nelson and Aalen's times a smooth factor. The
slopes then miss Cox's only by the product of two small errors of interpolation.
"""

import math

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy.special import ndtri

_LEAST_KNOTS, _GROWTH = 12, 1.5  # the latter, times the fourth root of the events


class Baseline:
    """Events are numbered by stratum and time. A row is at risk for a run of them."""

    def __init__(
        self, time: np.ndarray, event: np.ndarray, entry: np.ndarray, stratum: np.ndarray
    ) -> None:
        ranks = np.unique([entry, time], return_inverse=True)[1].reshape(2, -1)
        entered, left = stratum * 2 * len(time) + ranks
        events = np.sort(left[event])
        self.first, self.end = np.searchsorted(events, [entered, left], "right")
        self.tied = np.where(event, np.searchsorted(events, left), self.end)  # its own, up to `end`
        first, end = (np.searchsorted(events, events, side) for side in ("left", "right"))
        before = np.arange(len(events)) - first
        self.gone = before / (end - first)  # the share of a tie that has left
        come, go = (np.bincount(x, minlength=len(events) + 1) for x in (self.first, self.end))
        self.log_at_risk = np.log((come - go).cumsum()[:-1] - before)

        self.knots, places = 0, []
        for count in np.unique(stratum[event], return_counts=True)[1]:
            places.append(self.knots + _among_knots(count))
            self.knots = round(places[-1][-1]) + 1
        self.places = np.concatenate(places)

    def __call__(self, at_knots: TensorVariable) -> tuple[TensorVariable, TensorVariable]:
        """Each row's log hazard at its event, or else 0, and its cumulative hazard."""
        below, above = (f(self.places).astype(int) for f in (np.floor, np.ceil))
        share = self.places - below
        logs = (1 - share) * at_knots[below] + share * at_knots[above] - self.log_at_risk
        jumps = pt.exp(logs)
        return (
            self._sums(logs, self.tied) / np.maximum(self.end - self.tied, 1),
            self._sums(jumps, self.first) - self._sums(self.gone * jumps, self.tied),
        )

    def _sums(self, values: TensorVariable, first: np.ndarray) -> TensorVariable:
        totals = pt.concatenate([[0.0], values.cumsum()])
        return totals[self.end] - totals[first]


def _among_knots(events: int) -> np.ndarray:
    """Each event's place on a scale with the knots at whole numbers.

    The risk set changes fastest at both ends, so the knots crowd there, and the factor is linear
    in the events' normal scores.
    """
    count = max(_LEAST_KNOTS, math.ceil(_GROWTH * events**0.25))
    if events <= count:
        return np.arange(events, dtype=float)
    knots = np.unique(np.round(np.sin(np.linspace(0, np.pi / 2, count)) ** 2 * (events - 1)))
    scores = ndtri((np.arange(events) + 0.5) / events)
    return np.interp(scores, scores[knots.astype(int)], np.arange(len(knots)))
