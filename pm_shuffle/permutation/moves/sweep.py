"""Which moves a prior needs, how many of each, and their tuning."""

import math
from collections.abc import Sequence

import numpy as np

from pm_shuffle.permutation.core.kernels import new_stream
from pm_shuffle.permutation.core.likelihood import FLAT, Likelihood
from pm_shuffle.permutation.core.scores import Scores, candidate_counts
from pm_shuffle.permutation.moves import neighbours, small_blocks, windows
from pm_shuffle.permutation.moves.exchange import blind_swaps
from pm_shuffle.permutation.moves.hamming import Cycler
from pm_shuffle.permutation.moves.looping import MANY_CANDIDATES, Looper
from pm_shuffle.permutation.moves.proposed import Proposal, prior_proposal, proposed_swaps
from pm_shuffle.permutation.moves.state import State, Target, new_state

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
_MOST_ORDERS = 8
_SWAPS = 2.4  # that each column should have accepted in a round
ROUNDS, ROUNDS_ALONE = 4, 3  # of a Hamming prior's moves, between draws of NUTS or cheaper ones


def is_hamming(scores: Scores) -> bool:
    return scores.width == 0 and scores.inside != scores.outside


def is_blockwise(scores: Scores) -> bool:
    """Whether the allowed pairings are exactly those that keep to the blocks."""
    return scores.outside == -np.inf < scores.inside


def is_narrow_band(scores: Scores) -> bool:
    return 0 < scores.width <= windows.MOST_WIDTH and scores.outside == -np.inf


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
        self.rows = np.flatnonzero(large[scores.block]).astype(np.int32)
        self.repeats = max(1, _LEAST_PROPOSALS // self.n)
        # Beside windows, loops only free those that extreme scores hold still.
        light = moves is None and is_narrow_band(scores)
        self.looper = Looper(scores, self.rows, self.repeats, light)
        self.plan, self.rounds = self._default_moves() if moves is None else moves, ROUNDS

        self.cycler: Cycler | None = None
        self.proposal: tuple[np.ndarray, Proposal] | None = None
        self.orders: list[tuple[np.ndarray, np.ndarray]] = []
        self.reach, self.swap_acceptance = float(min(sizes.max(), 64)), 0.5
        self.tuned, self.next_refresh = 0, 0

    def _default_moves(self) -> list[str]:
        scores, moves = self.scores, []
        if len(self.small):
            moves.append("small_blocks")
        if len(self.rows) == 0:
            return moves
        if is_hamming(scores):
            moves.append("cycles")
        elif is_blockwise(scores):
            moves.append("neighbours")
        elif is_narrow_band(scores):
            moves.append("windows")
        else:
            moves += ["proposed"] * (1 if self.looper.tabled else 2)
            wide = (
                scores.outside > -np.inf or float(candidate_counts(scores).mean()) > MANY_CANDIDATES
            )
            moves += ["neighbours"] * (wide and scores.unmatched < 0)
        if len(self.looper.rows):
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
        target = Target(state, self.scores, gamma, likelihood)
        if self.tuned == 0 or (tune and self.tuned >= self.next_refresh):
            self._refresh(target, rng)
        self.tuned += tune or self.tuned == 0
        for move in self.plan:
            getattr(self, "_" + move)(target, rng, tune)
        return state

    def forget(self) -> None:
        """Tune afresh, after the parameters have jumped."""
        self.tuned = 0

    def _refresh(self, target: Target, rng: np.random.Generator) -> None:
        """Sort the columns and balance their prices, at ever longer intervals."""
        self.next_refresh = math.ceil(1.4 * self.tuned) + 2
        if {"neighbours", "cycles"} & set(self.plan):
            order = self._order(target.state, target.likelihood, rng)
            self.orders = [*self.orders, order][-_MOST_ORDERS:]
        if {"loops", "forced_loops"} & set(self.plan):
            self.looper.balance(target)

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
        self.cycler = self.cycler or Cycler(self.scores)
        (order, edges), rounds = self._any_order(rng), self.rounds * min(self.repeats, 4)
        swaps = self.cycler.sweep(target, order, edges, rounds, self._passes(), self.reach, tune)
        self._count_swaps(target.state, swaps, tune)

    def _proposed(self, target: Target, rng: np.random.Generator, tune: bool) -> None:
        passes = (1 if self.looper.tabled else 2) * self.repeats
        proposed_swaps(*target, self.prior_proposal(target.gamma), self.rows, passes)

    def _blind(self, target: Target, rng: np.random.Generator, tune: bool) -> None:
        blind_swaps(*target, 2 * self.n * self.repeats)

    def _neighbours(self, target: Target, rng: np.random.Generator, tune: bool) -> None:
        state, scores, gamma, likelihood = target
        cancels = is_blockwise(scores) and not is_hamming(scores)
        law = neighbours.Law(likelihood, None if cancels else (scores, gamma), None)
        # More passes make up for a low acceptance, unless the prior leaves them no chance.
        passes = self._passes() if cancels or self.swap_acceptance >= 0.05 else 2
        (order, edges), passes = self._any_order(rng), passes * self.repeats
        line = neighbours.new_line(len(order))
        swaps = neighbours.neighbour_swaps(state, law, line, order, edges, self.reach, passes)
        self._count_swaps(state, swaps, tune)

    def _any_order(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return self.orders[int(rng.random() * len(self.orders))]

    def _passes(self) -> int:
        return round(_SWAPS / max(self.swap_acceptance, 0.25))

    def _count_swaps(self, state: State, swaps: tuple[int, int], tune: bool) -> None:
        accepted, made = swaps
        state.tally[0] += accepted
        state.tally[1] += made
        if tune and made:
            acceptance = accepted / made
            self.swap_acceptance += 0.2 * (acceptance - self.swap_acceptance)
            self.reach = min(max(self.reach * math.exp(2 * (acceptance - 0.4)), 3.0), self.n + 3.0)

    def _loops(self, target: Target, rng: np.random.Generator, tune: bool) -> None:
        self.looper.sweep(target, rng, tune, forced=False)

    def _forced_loops(self, target: Target, rng: np.random.Generator, tune: bool) -> None:
        self.looper.sweep(target, rng, tune, forced=True)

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
            self.looper.once(target, origin, forced=kind < 0.85)
        return state.pairing
