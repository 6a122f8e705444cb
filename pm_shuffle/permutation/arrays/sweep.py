"""Which moves a prior needs, how many of each, and their tuning."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pm_shuffle.permutation.arrays.kernels import new_stream
from pm_shuffle.permutation.arrays.likelihood import FLAT, Likelihood
from pm_shuffle.permutation.arrays.moves import cycle, loop, neighbours, small_blocks, windows
from pm_shuffle.permutation.arrays.moves.batch import new_batch
from pm_shuffle.permutation.arrays.moves.exchange import blind_swaps
from pm_shuffle.permutation.arrays.moves.proposed import Proposal, prior_proposal, proposed_swaps
from pm_shuffle.permutation.arrays.moves.state import State, new_state, rescore
from pm_shuffle.permutation.arrays.scores import Scores

MOVES = (
    "small_blocks",
    "windows",
    "cycles",
    "proposed",
    "neighbours",
    "loops",
    "forced_loops",
    "blind",
)
_LEAST_PROPOSALS = 200  # fewer would cost less than the call
_MANY_CANDIDATES = 64
_MOST_ORDERS = 8


def is_hamming(scores: Scores) -> bool:
    return scores.width == 0 and scores.inside != scores.outside


def is_blockwise(scores: Scores) -> bool:
    """Whether the allowed pairings are exactly those that keep to the blocks."""
    return scores.outside == -np.inf < scores.inside


def is_narrow_band(scores: Scores) -> bool:
    return 0 < scores.width <= windows.MOST_WIDTH and scores.outside == -np.inf


def candidate_counts(scores: Scores) -> np.ndarray:
    """At most how many columns `candidates` gives each row."""
    if len(scores.indptr):
        return np.diff(scores.indptr)
    if scores.inside == scores.outside:
        return np.full(len(scores.block), len(scores.values))
    return np.diff(scores.starts)[scores.block]


def move_names(moves: str | Sequence[str], scores: Scores) -> list[str] | None:
    """Check a user's choice of moves. None stands for those that suit the prior."""
    if moves == "informed":
        return None
    names = [moves] if isinstance(moves, str) else list(moves)
    special = {"cycles": is_hamming(scores), "windows": is_narrow_band(scores)}
    allowed = [name for name in MOVES if special.get(name, True)]
    if scores.unmatched >= 0:
        allowed = ["proposed", "loops", "forced_loops"]
    if not names or not set(names) <= set(allowed):
        raise ValueError(f'For this prior, `moves` is "informed" or among {allowed}; got {moves}.')
    return names


class Target(NamedTuple):
    """What the moves of one sweep act on. These open every kernel's arguments."""

    state: State
    scores: Scores
    gamma: np.ndarray
    likelihood: Likelihood


class Sweeper:
    """One chain's moves. A sweep takes time linear in the rows, and adapts only when told to."""

    def __init__(self, scores: Scores, moves: Sequence[str] | None = None) -> None:
        self.scores = scores
        self.n = len(scores.block)
        sizes = np.diff(scores.starts)
        hard, matching = scores.outside == -np.inf, scores.unmatched >= 0
        small = (sizes <= small_blocks.MOST_ROWS) & (not matching)
        self.small = np.flatnonzero(small & (sizes > 1))
        large = ~small if hard and moves is None else np.ones(len(sizes), bool)
        self.large = np.flatnonzero(large)
        self.rows = np.flatnonzero(large[scores.block]).astype(np.int32)
        counts = candidate_counts(scores)
        # In a large block a loop costs much and adds nothing to the swaps.
        loopable = (counts > 0) & ((counts <= _MANY_CANDIDATES) | (scores.inside == scores.outside))
        self.loop_rows = self.rows[loopable[self.rows]]
        self.loop_pairs = int(counts[self.loop_rows].sum())
        self.loop_scratch = loop.new_scratch(int(counts.max()) + 1, 2 * self.n + 256)
        tabled = hard and len(scores.indptr) and 2 * self.loop_pairs > len(scores.values)
        tabled = tabled and len(scores.values) <= _MANY_CANDIDATES * self.n
        self.entry_rows = np.repeat(np.arange(self.n, dtype=np.int32), counts) if tabled else None
        self.scratch = np.empty((2, self.n), np.int32)
        self.batch, self.line = new_batch(), neighbours.new_line(self.n)
        self.padded = np.zeros(len(sizes), np.int64)
        self.repeats = max(1, _LEAST_PROPOSALS // self.n)

        self.plan = list(self._default_moves(counts) if moves is None else moves)
        self.proposal: tuple[np.ndarray, Proposal] | None = None
        self.orders: list[tuple[np.ndarray, np.ndarray]] = []
        self.prices = np.zeros(max(self.n, scores.unmatched + 1))
        self.reach = float(min(sizes.max(), 64))
        self.swap_acceptance = 0.5
        self.loop_costs = [4.0 * counts.mean() + 1] * 2
        self.tuned, self.next_refresh = 0, 0

    def _default_moves(self, counts: np.ndarray) -> list[str]:
        scores, moves = self.scores, []
        if len(self.small):
            moves.append("small_blocks")
        if len(self.rows) == 0:
            return moves
        if is_hamming(scores):
            # Further rounds are cheaper than the share of a NUTS draw that they save.
            moves += ["cycles", "neighbours"] * 3
        elif is_blockwise(scores):
            moves.append("neighbours")
        elif is_narrow_band(scores):
            moves.append("windows")
        else:
            moves.append("proposed")
            wide = scores.outside > -np.inf or float(counts.mean()) > _MANY_CANDIDATES
            moves += ["neighbours"] * (wide and scores.unmatched < 0)
        if len(self.loop_rows):
            moves += ["loops"] + ["forced_loops"] * (scores.inside == scores.outside)
        return moves

    def sweep(
        self,
        pairing: np.ndarray,
        gamma: np.ndarray,
        likelihood: Likelihood,
        rng: np.random.Generator,
        tune: bool,
    ) -> State:
        """Return the state after one sweep from `pairing`, which is left as it was."""
        state = new_state(pairing, likelihood, self.scores.unmatched, new_stream(rng))
        if self.tuned == 0 or (tune and self.tuned >= self.next_refresh):
            self._refresh(state, gamma, likelihood, rng)
        self.tuned += tune or self.tuned == 0
        target = Target(state, self.scores, gamma, likelihood)
        for move in self.plan:
            getattr(self, "_" + move)(target, rng, tune)
        return state

    def forget(self) -> None:
        """Tune afresh, after the parameters have jumped."""
        self.tuned = 0

    def _refresh(
        self, state: State, gamma: np.ndarray, likelihood: Likelihood, rng: np.random.Generator
    ) -> None:
        """Sort the columns and balance their prices, at ever longer intervals."""
        self.next_refresh = math.ceil(1.4 * self.tuned) + 2
        if "cycles" in self.plan:
            self.padded = cycle.padded_choices(state.pairing, self.scores)
        if "neighbours" in self.plan:
            self.orders = [*self.orders, self._order(state, likelihood, rng)][-_MOST_ORDERS:]
        if self.scores.unmatched < 0 and {"loops", "forced_loops"} & set(self.plan):
            rounds = int(np.clip((20 * self.n + 1e5) // (self.loop_pairs + 1), 1, 50))
            loop.balance_prices(
                self.scores,
                gamma,
                likelihood,
                self.prices,
                self.loop_rows,
                rounds,
                self.loop_scratch,
            )

    def _order(
        self, state: State, likelihood: Likelihood, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Columns in runs that may trade holders, each run sorted by similarity."""
        scores = self.scores
        if scores.outside == -np.inf:
            columns, run = state.pairing[self.rows], scores.block[self.rows]
        else:
            columns, run = np.arange(self.n, dtype=np.int32), scores.block
        if scores.width > 0:
            run = (columns + rng.integers(scores.width + 1)) // (scores.width + 1)
        features = likelihood.columns if likelihood.address else np.empty((self.n, 0))
        order = np.argsort(neighbours.similarity_key(features, rng)[columns])
        order = order[np.argsort(run[order], kind="stable")]
        edges = np.flatnonzero(np.diff(run[order], prepend=-1, append=-1))
        return columns[order], edges

    def prior_proposal(self, gamma: np.ndarray) -> Proposal:
        if self.proposal is None or not np.array_equal(self.proposal[0], gamma):
            self.proposal = gamma.copy(), prior_proposal(self.scores, gamma)
        return self.proposal[1]

    def _small_blocks(self, target: Target, rng: np.random.Generator, tune: bool) -> None:
        small_blocks.redraw_blocks(*target, self.small)

    def _windows(self, target: Target, rng: np.random.Generator, tune: bool) -> None:
        windows.redraw_windows(*target, windows.steps_of(self.scores.width))

    def _cycles(self, target: Target, rng: np.random.Generator, tune: bool) -> None:
        for _ in range(min(self.repeats, 4)):
            cycle.cycle_moves(*target, self.large, self.padded, self.scratch, self.batch)

    def _proposed(self, target: Target, rng: np.random.Generator, tune: bool) -> None:
        passes = (2 if self.entry_rows is None else 1) * self.repeats
        proposed_swaps(*target, self.prior_proposal(target.gamma), self.rows, passes)

    def _blind(self, target: Target, rng: np.random.Generator, tune: bool) -> None:
        blind_swaps(*target, 2 * self.n * self.repeats)

    def _neighbours(self, target: Target, rng: np.random.Generator, tune: bool) -> None:
        among = neighbours.UNIFORM if is_blockwise(self.scores) else neighbours.ANY
        among = neighbours.DISPLACED if is_hamming(self.scores) else among
        order, edges = self.orders[int(rng.random() * len(self.orders))]
        passes = round(2.4 / max(self.swap_acceptance, 0.25)) * self.repeats
        tally = target.state.tally
        accepted, made = tally
        neighbours.neighbour_swaps(
            *target, order, edges, among, self.reach, passes, self.line, self.batch
        )
        if tune and tally[1] > made:
            acceptance = float((tally[0] - accepted) / (tally[1] - made))
            self.swap_acceptance += 0.2 * (acceptance - self.swap_acceptance)
            self.reach = min(max(self.reach * math.exp(2 * (acceptance - 0.4)), 3.0), self.n + 3.0)

    def _loops(
        self, target: Target, rng: np.random.Generator, tune: bool, forced: bool = False
    ) -> None:
        rows, table = self.loop_rows, len(self.scores.indptr) > 0
        # Swaps suit a block; a table's support may need loops to be crossed at all.
        pairs_per_row = 1.0 if self.scores.inside != self.scores.outside else 4.0
        if "windows" in self.plan:  # loops only free the windows that extreme scores hold still
            pairs_per_row = 0.5
        if table:
            pairs_per_row = min(2 * self.loop_pairs / len(rows), _MANY_CANDIDATES)
        if self.entry_rows is not None:
            pairs_per_row *= 0.5 if forced else 2
        budget = (pairs_per_row * len(rows) + 5 * _LEAST_PROPOSALS) / (4 if forced else 1)
        count = min(math.ceil(budget / self.loop_costs[forced]), len(rows) * self.repeats)
        if self.scores.unmatched >= 0:
            origins = rows[rng.integers(len(rows), size=count)]
        else:  # a block's rows and columns have the same numbers, but not a table's
            pool = np.arange(self.n, dtype=np.int32) if table else rows
            origins = pool[(int(rng.random() * len(pool)) + np.arange(count)) % len(pool)]
        choices = np.empty(0)
        if self.entry_rows is not None and not forced:
            choices = loop.table_choices(*target[1:], self.prices, self.entry_rows)
        work = loop.loops(*target, self.prices, origins, forced, self.loop_scratch, choices)
        rescore(target.state, target.likelihood)
        if tune:
            self.loop_costs[forced] += 0.3 * (work / count - self.loop_costs[forced])

    def _forced_loops(self, target: Target, rng: np.random.Generator, tune: bool) -> None:
        self._loops(target, rng, tune, forced=True)

    def propose(
        self, pairing: np.ndarray, gamma: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """One move that is reversible under the prior, for the caller to accept by likelihood."""
        state = new_state(pairing, FLAT, self.scores.unmatched, new_stream(rng))
        target = Target(state, self.scores, gamma, FLAT)
        origin, kind = rng.integers(self.n, size=1, dtype=np.int32), rng.random()
        if kind < 0.7 or self.scores.inside != self.scores.outside:
            proposed_swaps(*target, self.prior_proposal(gamma), origin, 1)
        else:
            loop.loops(*target, self.prices, origin, kind < 0.85, self.loop_scratch, np.empty(0))
        return state.pairing
