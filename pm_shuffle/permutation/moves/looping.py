"""How many loops a sweep runs, and what they keep from one sweep to the next."""

import math

import numpy as np

from pm_shuffle.permutation.core.scores import Scores, candidate_counts
from pm_shuffle.permutation.moves import loop
from pm_shuffle.permutation.moves.state import Target, rescore

MANY_CANDIDATES = 64
_LEAST_PAIRS = 1000  # fewer would cost less than the call
_LEAST_CAP, _TANGLE = 8, 200


class Looper:
    def __init__(self, scores: Scores, rows: np.ndarray, repeats: int, light: bool) -> None:
        """Loops start from `rows`. If `light`, another move does nearly all of the work."""
        n, counts = len(scores.block), candidate_counts(scores)
        listed, self.table = scores.inside == scores.outside, len(scores.indptr) > 0
        # In a large block a loop costs much and adds nothing to the swaps.
        self.rows = rows[((counts > 0) & ((counts <= MANY_CANDIDATES) | listed))[rows]]
        self.pairs, self.most = int(counts[self.rows].sum()), len(self.rows) * repeats
        self.prices = np.zeros(max(n, scores.unmatched + 1))
        self.costs = [4.0 * counts.mean() + 1] * 2  # pairs weighed in a plain and a forced loop

        # Whether to weigh the whole table once a sweep, which makes plain loops cheap.
        self.tabled = self.table and scores.outside == -np.inf
        self.tabled &= len(scores.values) <= min(2 * self.pairs, MANY_CANDIDATES * n)
        self.entry_rows = np.repeat(np.arange(n, dtype=np.int32), counts * self.tabled)

        # In a large tangle of candidates there are no short cycles. A loop that leaves its column
        # walks about as many steps as there are rows before it finds it again, so some get no cap.
        largest = int(np.diff(scores.starts).max())
        tangled = self.tabled and scores.unmatched < 0 and largest > _TANGLE
        self.n_long = 2.0 * tangled
        self.scratch = loop.new_scratch(int(counts.max()) + 1, (6 if tangled else 2) * n + 256)

        # Swaps suit a block; a table's support may need loops to be crossed at all.
        budget = len(self.rows) * (0.5 if light else 4.0 if listed else 1.0)
        if self.table:
            budget = min(2 * self.pairs, MANY_CANDIDATES * len(self.rows))
        plain, forced = (2 * budget, budget / 2) if self.tabled else (budget, budget)
        self.long_budget = 1.5 * plain
        plain, forced = (plain / 4, forced / 2) if tangled else (plain, forced)
        self.budgets = plain + _LEAST_PAIRS, (forced + _LEAST_PAIRS) / 4

    def balance(self, target: Target) -> None:
        # Weighing every pair of a wide band would take longer than all the sweeps.
        affordable = self.table or self.pairs <= MANY_CANDIDATES * len(self.prices) + 1e6
        if target.scores.unmatched < 0 and affordable:
            rounds = int(np.clip((20 * len(self.prices) + 1e5) // (self.pairs + 1), 1, 50))
            loop.balance_prices(*target[1:], self.prices, self.rows, rounds, self.scratch)

    def sweep(self, target: Target, rng: np.random.Generator, tune: bool, forced: bool) -> None:
        count = min(math.ceil(self.budgets[forced] / self.costs[forced]), self.most)
        if target.scores.unmatched >= 0:
            origins = self.rows[rng.integers(len(self.rows), size=count)]
        else:  # a block's rows and columns have the same numbers, but not a table's
            pool = np.arange(len(self.prices), dtype=np.int32) if self.table else self.rows
            origins = pool[(int(rng.random() * len(pool)) + np.arange(count)) % len(pool)]
        choices = np.empty(0)
        if self.tabled and not forced:
            choices = loop.table_choices(*target[1:], self.prices, self.entry_rows)
        work = loop.loops(*target, self.prices, origins, forced, self.scratch, choices, _LEAST_CAP)
        if self.n_long and not forced:
            self._long_loops(target, rng, tune, choices)
        rescore(target.state, target.likelihood)
        if tune:
            self.costs[forced] += 0.3 * (work / count - self.costs[forced])

    def _long_loops(
        self, target: Target, rng: np.random.Generator, tune: bool, choices: np.ndarray
    ) -> None:
        origins = rng.integers(len(self.prices), size=math.ceil(self.n_long), dtype=np.int32)
        cap = len(self.scratch.path)
        work = loop.loops(*target, self.prices, origins, False, self.scratch, choices, cap)
        if tune:  # most of the work is in a few loops, so their number grows with care
            growth = np.clip(self.long_budget / work, 0.1, 3.0) ** 0.5
            self.n_long = float(np.clip(self.n_long * growth, 1, self.most))

    def once(self, target: Target, origin: np.ndarray, forced: bool) -> None:
        loop.loops(*target, self.prices, origin, forced, self.scratch, np.empty(0), _LEAST_CAP)
