"""A pairing's law given the rest of the model, and one sweep that leaves it unchanged."""

import logging
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pm_shuffle.permutation.core.likelihood import Likelihood
from pm_shuffle.permutation.graph.scorer import Point, PointFunction, Scorer
from pm_shuffle.permutation.graph.tracing import RowsInteract, Trace
from pm_shuffle.permutation.model.verification import verify
from pm_shuffle.permutation.moves.sweep import Sweeper
from pm_shuffle.permutation.structures import Structure

_LEAST_PROPOSALS = 20


class Sweep(NamedTuple):
    pairing: np.ndarray
    acceptance: float
    density: np.ndarray  # of each row or, where rows interact, of all together


class Conditional:
    """Pair scores drive compiled moves. Where rows interact, each proposal costs a full `logp`."""

    def __init__(
        self,
        trace: Trace,
        structure: Structure,
        terms: list[TensorVariable],
        gamma: TensorVariable,
        mode: Any,
    ) -> None:
        self.name, self.structure = trace.pairing.name, structure
        self.total = PointFunction([pt.sum([0.0, *(term.sum() for term in terms)]), gamma], mode)
        self.scorer: Scorer | None = None
        self.why_slow: str | None = None
        try:
            scorer = Scorer(trace, terms, gamma, structure.columns, mode)
            verify(scorer, self.total, structure, {x.name: v for x, v in trace.point.items()})
            self.scorer = scorer
        except RowsInteract as reason:
            self.why_slow = str(reason)

    def say_if_slow(self) -> None:
        if self.why_slow:
            logging.getLogger("pymc").warning(
                f"Rows interact in the likelihood of `{self.name}`: {self.why_slow}. It is sampled "
                "exactly, but by a slower route whose sweeps take time quadratic in the rows."
            )

    def sweep(
        self,
        point: Point,
        sweeper: Sweeper,
        rng: np.random.Generator,
        tune: bool,
        scored: tuple[Likelihood, np.ndarray] | None = None,
    ) -> Sweep:
        """`scored` is the scorer's result at `point`, if it is at hand."""
        if self.scorer is None:
            return self._slow_sweep(point, sweeper, rng)
        likelihood, gamma = scored or self.scorer(point)
        state = sweeper.sweep(point[self.name], gamma, likelihood, rng, tune)
        return Sweep(state.pairing, state.tally[0] / max(state.tally[1], 1), state.density)

    def _slow_sweep(self, point: Point, sweeper: Sweeper, rng: np.random.Generator) -> Sweep:
        pairing = point[self.name].copy()
        total, gamma = (each.copy() for each in self.total(point))
        accepted = made = 0
        for _ in range(max(len(pairing), _LEAST_PROPOSALS)):
            proposal = sweeper.propose(pairing, gamma, rng)
            if not np.array_equal(proposal, pairing):
                proposed_total = self.total({**point, self.name: proposal})[0].copy()
                made += 1
                if proposed_total > total - rng.exponential():
                    pairing, total = proposal, proposed_total
                    accepted += 1
        return Sweep(pairing, accepted / max(made, 1), np.atleast_1d(total))
