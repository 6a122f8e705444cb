"""Sweeps for priors in which a row without a partner takes a random record as a stand-in.

Each row gets a few candidates: its present stand-in if it has one, and draws from the prior. Their
mean density counts as the row's density without a partner while the links move. A row left without
one then picks a candidate by its density. That is Gibbs sampling on a larger space, so it is exact.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import carray, cfunc

from pm_shuffle.permutation.core.likelihood import SIGNATURE, Likelihood, log_densities, score_pairs
from pm_shuffle.permutation.core.scores import Scores
from pm_shuffle.permutation.moves.neighbours import similarity_key
from pm_shuffle.permutation.moves.state import State
from pm_shuffle.permutation.moves.sweep import Sweeper

_CANDIDATES, _NUDGES = 8, 3


class Pool(NamedTuple):
    """Row i's stand-in is uniform on `members[first[i]:][:size[i]]`."""

    members: np.ndarray
    run: np.ndarray  # the block of each column
    first: np.ndarray
    size: np.ndarray
    but_own: bool  # whether the row's own column is left out

    def draw(self, rng: np.random.Generator, rows: np.ndarray, count: int) -> np.ndarray:
        first, others = self.first[rows], self.size[rows] - self.but_own
        drawn = self.members[first + (rng.random((count, len(rows))) * others).astype(np.intp)]
        return (
            np.where(drawn == rows, self.members[first + others], drawn) if self.but_own else drawn
        )

    def mean_density(self, likelihood: Likelihood) -> np.ndarray:
        """The log of each row's mean density over all of its pool, or −inf if that is empty."""
        rows = np.arange(len(self.first), dtype=np.int32)
        found = np.empty(len(rows))
        for some in np.array_split(rows, min(1 + self.size.sum() // 2**20, len(rows))):
            sizes = self.size[some]
            starts, each = sizes.cumsum() - sizes, np.repeat(some, sizes)
            columns = self.members[
                np.arange(len(each)) + np.repeat(self.first[some] - starts, sizes)
            ]
            density = log_densities(likelihood, each, columns)
            density[(columns == each) & self.but_own] = -np.inf
            found[some] = np.logaddexp.reduceat(density, starts)
        return found - np.log(np.maximum(self.size - self.but_own, 1))


@cache
def _alone_score() -> Any:
    """Wraps a model's score, so that the moves need no branch of their own for stand-ins."""

    def score(
        rows: Any, columns: Any, packed: Any, row_of: Any, column_of: Any, found: Any, count: Any
    ) -> None:
        address, unmatched, n = int(packed[0]), packed[1], int(packed[2])
        # Only the tables' addresses are read, so their lengths do not matter.
        tables = carray(rows, 1), carray(columns, 1), carray(packed, 4 + n)[3 + n :]
        inner = Likelihood(address, *tables, -np.inf, 1.0)
        score_pairs(
            inner, carray(row_of, count), carray(column_of, count), carray(found, count), count
        )
        for t in range(count):
            if column_of[t] == unmatched:
                found[t] = packed[3 + np.int64(row_of[t])]

    return cfunc(SIGNATURE)(score)


def with_unmatched(likelihood: Likelihood, alone: np.ndarray) -> Likelihood:
    """The likelihood with one more column, at which the rows score `alone`."""
    address, rows, columns, parameters, knee, stiffness = likelihood
    if knee > -np.inf:  # the knee has bounded `alone` already, and will again
        fall = stiffness * np.expm1(((knee - alone) / stiffness).clip(0, 600))
        alone = np.where(np.isfinite(alone) & (alone < knee), knee - fall, alone)
    packed = np.concatenate([[address, len(columns), len(alone)], alone, parameters])
    columns = np.concatenate([columns, columns[:1]])
    return Likelihood(_alone_score().address, rows, columns, packed, knee, stiffness)


class _StandIns:
    """One chain's choice of stand-ins."""

    def __init__(self, pool: Pool) -> None:
        self.pool, self.order, self.place = pool, pool.members, pool.members
        self.tuned = self.next_sort = 0

    def adapt(self, likelihood: Likelihood, rng: np.random.Generator, tune: bool) -> None:
        """Sort each block's columns by similarity, at ever longer intervals."""
        if self.tuned == 0 or (tune and self.tuned >= self.next_sort):
            self.next_sort = math.ceil(1.4 * self.tuned) + 2
            self.order = np.lexsort((similarity_key(likelihood.columns, rng), self.pool.run))
            self.place = np.argsort(self.order)
        self.tuned += tune or self.tuned == 0

    def candidates(
        self, likelihood: Likelihood, rng: np.random.Generator, rows: np.ndarray, held: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's pick, and its candidates' log mean density. `held` is −1 for a linked row."""
        drawn = self.pool.draw(rng, rows, _CANDIDATES)
        drawn[0] = np.where(held < 0, drawn[0], held)
        density = log_densities(likelihood, np.tile(rows, _CANDIDATES), drawn.ravel())
        density = density.reshape(drawn.shape)
        top = density.max(axis=0).clip(-1e300)
        totals = np.exp(density - top).cumsum(axis=0)
        pick = (totals[:-1] < rng.random(len(rows)) * totals[-1]).sum(axis=0)
        return drawn[pick, np.arange(len(rows))], top + np.log(totals[-1] / _CANDIDATES)

    def nudge(
        self, likelihood: Likelihood, rng: np.random.Generator, rows: np.ndarray, held: np.ndarray
    ) -> np.ndarray:
        """Metropolis steps to similar columns, since under a strong signal few random ones fit."""
        first, size = self.pool.first[rows], self.pool.size[rows]
        density = log_densities(likelihood, rows, held)
        for u in rng.uniform(-1, 1, (_NUDGES, len(rows))):
            step = np.copysign(size ** abs(u), u).astype(np.intp)
            new = self.order[first + (self.place[held] - first + step) % size]
            proposed = log_densities(likelihood, rows, new)
            taken = proposed > density - rng.exponential(size=len(rows))
            taken &= (new != rows) | (not self.pool.but_own)
            held, density = np.where(taken, new, held), np.where(taken, proposed, density)
        return held


class FalseLinkSweeper(Sweeper):
    """Rows are independent, so none of a permutation's moves is needed."""

    def __init__(self, scores: Scores, pool: Pool, known: np.ndarray) -> None:
        self.scores, self.n, self.stand_ins = scores, len(known), _StandIns(pool)
        self.rows, self.known = np.flatnonzero(known > -np.inf).astype(np.int32), known

    def forget(self) -> None:
        self.stand_ins.tuned = 0

    @np.errstate(divide="ignore", invalid="ignore")
    def sweep(
        self,
        pairing: np.ndarray,
        gamma: np.ndarray,
        likelihood: Likelihood,
        rng: np.random.Generator,
        tune: bool,
    ) -> State:
        self.stand_ins.adapt(likelihood, rng, tune)
        rows, everyone = self.rows, np.arange(self.n, dtype=np.int32)
        held = np.where(pairing[rows] == rows, -1, pairing[rows])
        picks, alone = self.stand_ins.candidates(likelihood, rng, rows, held)
        odds = alone - log_densities(likelihood, rows, rows) - gamma[self.scores.level[rows]]
        false = (odds > rng.logistic(size=len(rows))) | (self.known[rows] > 0)
        new = everyone.copy()
        new[rows[false]] = self.stand_ins.nudge(likelihood, rng, rows[false], picks[false])
        # As in a loop, a draw that changes nothing is no proposal.
        tally, unused = np.full(2, np.count_nonzero(new != pairing)), np.empty(0)
        density = log_densities(likelihood, everyone, new)
        return State(new, unused, density, unused, tally, unused, unused)

    def propose(
        self, pairing: np.ndarray, gamma: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        row, new = rng.integers(self.n, size=1), pairing.copy()
        false = self.known[row] - gamma[self.scores.level[row]] > rng.logistic()
        new[row] = np.where(false, self.stand_ins.pool.draw(rng, row, 1)[0], row)
        return new


class StandInSweeper(Sweeper):
    """A matching's moves. Among m columns, stand-in j is written j − m."""

    def __init__(self, scores: Scores, moves: Sequence[str] | None, pool: Pool) -> None:
        super().__init__(scores, moves)
        self.stand_ins = _StandIns(pool)

    def forget(self) -> None:
        self.tuned = self.stand_ins.tuned = 0

    @np.errstate(divide="ignore")
    def sweep(
        self,
        pairing: np.ndarray,
        gamma: np.ndarray,
        likelihood: Likelihood,
        rng: np.random.Generator,
        tune: bool,
    ) -> State:
        self.stand_ins.adapt(likelihood, rng, tune)
        m, everyone = self.scores.unmatched, np.arange(self.n, dtype=np.int32)
        held = np.where(pairing < 0, pairing + m, -1)
        picks, alone = self.stand_ins.candidates(likelihood, rng, everyone, held)
        extended = with_unmatched(likelihood, alone)
        state = super().sweep(np.where(pairing < 0, m, pairing), gamma, extended, rng, tune)
        rows = everyone[state.pairing == m]
        held = self.stand_ins.nudge(likelihood, rng, rows, picks[rows])
        state.pairing[rows], state.density[rows] = held - m, log_densities(likelihood, rows, held)
        return state

    def propose(
        self, pairing: np.ndarray, gamma: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        m = self.scores.unmatched
        fresh = rng.integers(-m, 0, self.n, dtype=np.int32)
        if rng.random() < 0.3:
            chosen = np.arange(self.n) == rng.integers(self.n)
            return np.where(chosen & (pairing < 0), fresh, pairing)
        new = super().propose(np.where(pairing < 0, m, pairing), gamma, rng)
        return np.where(new < m, new, np.where(pairing < 0, pairing, fresh))
