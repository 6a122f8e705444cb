"""Loops: a row gives up its column and draws another, evicting its holder, until one is free.

They turn cycles that no swap can. Each row draws in proportion to its posterior weights, so a
plain loop needs no acceptance step. A forced loop bars each row from the column it just lost,
which crosses long cycles and extreme scores, and pays with a Hastings ratio. A loop that
reaches its cap is undone; its reverse is as long, so that is exact.
"""

import math
from typing import NamedTuple

import numpy as np

from pm_shuffle.backend.jit import inline, jit, kernel
from pm_shuffle.permutation.core.kernels import accept, choose, exponentiate, scale, uniform
from pm_shuffle.permutation.core.likelihood import Likelihood, score_pairs
from pm_shuffle.permutation.core.scores import Scores, candidates
from pm_shuffle.permutation.moves.state import FREE, State


class Scratch(NamedTuple):
    rows: np.ndarray
    columns: np.ndarray
    density: np.ndarray
    weights: np.ndarray
    spare: np.ndarray
    path: np.ndarray  # each step's row, and the column that it lost


def new_scratch(most_candidates: int, longest_loop: int) -> Scratch:
    return Scratch(
        np.empty(most_candidates, np.int32),
        np.empty(most_candidates, np.int32),
        np.empty(most_candidates),
        np.empty(most_candidates),
        np.empty(most_candidates),
        np.empty((longest_loop, 2), np.int32),
    )


@inline
def _posterior_weights(
    scores: Scores,
    gamma: np.ndarray,
    likelihood: Likelihood,
    prices: np.ndarray,
    row: int,
    scratch: Scratch,
) -> int:
    count = candidates(scores, gamma, row, scratch.columns, scratch.weights)
    for t in range(count):
        scratch.rows[t] = row
    score_pairs(likelihood, scratch.rows, scratch.columns, scratch.density, count)
    for t in range(count):
        scratch.weights[t] += scratch.density[t] - prices[np.uint32(scratch.columns[t])]
    return count


@inline
def _without(scratch: Scratch, count: int, barred: int) -> tuple[float, float]:
    """Exponentiate the weights but one into `spare`."""
    for t in range(count):
        scratch.spare[t] = -np.inf if t == barred else scratch.weights[t]
    return exponentiate(scratch.spare, count)


def table_choices(
    scores: Scores, gamma: np.ndarray, likelihood: Likelihood, prices: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Beside a table's `values`, each row's cumulative weights. `rows` has each entry's row.

    Found all at once they cost a fifth as much, and a loop's step then only looks them up.
    """
    weights = _log_choices(scores, gamma, likelihood, prices, rows)
    _accumulate(scores.indptr, np.exp(weights, out=weights))
    return weights


@jit
def _log_choices(
    scores: Scores, gamma: np.ndarray, likelihood: Likelihood, prices: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    logs = np.empty(len(rows))
    score_pairs(likelihood, rows, scores.indices, logs, len(rows))
    for row in range(len(scores.block)):
        own_gamma, largest = gamma[scores.level[row]], -np.inf
        places = range(np.uint64(scores.indptr[row]), np.uint64(scores.indptr[row + 1]))
        for t in places:
            logs[t] += scale(own_gamma, scores.values[t]) - prices[np.uint32(scores.indices[t])]
            largest = max(largest, logs[t])
        for t in places:
            logs[t] -= largest
    return logs


@kernel
def _accumulate(indptr: np.ndarray, weights: np.ndarray) -> None:
    for row in range(len(indptr) - 1):
        running = 0.0
        for t in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            running += weights[t]
            weights[t] = running


@kernel
def loops(
    state: State,
    scores: Scores,
    gamma: np.ndarray,
    likelihood: Likelihood,
    prices: np.ndarray,
    origins: np.ndarray,
    forced: bool,
    scratch: Scratch,
    choices: np.ndarray,
    least_cap: int,
) -> int:
    """Run a loop from each origin, and count the pairs weighed. `state.density` goes stale.

    A permutation's loop and its reverse free the same column, so origins are columns, in any
    order. A matching's reverse starts at another row, so origins are rows drawn uniformly.
    `choices` is empty, or for plain loops the result of `table_choices`. A loop's cap is
    `least_cap` over a uniform draw.
    """
    work = 0
    for origin in origins:
        row = state.holder[origin] if scores.unmatched < 0 else origin
        state.holder[state.pairing[row]] = FREE
        cap = int(min(len(scratch.path), least_cap / uniform(state.stream)))
        steps, log_ratio = 0, 0.0
        while row != FREE and steps < cap:
            lost = state.pairing[row]
            work += 1
            if len(choices):
                first, count = scores.indptr[row], scores.indptr[row + 1] - scores.indptr[row]
                left = uniform(state.stream) * choices[first + count - 1]
                column = scores.indices[first]  # read beside the weights, so that the waits overlap
                if not left > 0:
                    break
                for t in range(np.uint64(first), np.uint64(first + count - 1)):
                    column += (scores.indices[t + np.uint64(1)] - column) * (choices[t] < left)
            else:
                count = _posterior_weights(scores, gamma, likelihood, prices, row, scratch)
                place = -1
                for t in range(count):
                    place = t if scratch.columns[t] == lost else place
                largest, total = _without(scratch, count, place if forced else -1)
                if place < 0 or total == 0:  # no loop could restore a pair from a further tier
                    break
                pick = choose(state.stream, scratch.spare, count, total)
                if forced:
                    back_largest, back_total = _without(scratch, count, pick)
                    log_ratio += largest - back_largest + math.log(total / back_total)
                column = scratch.columns[pick]
            work += count
            scratch.path[steps, 0], scratch.path[steps, 1] = row, lost
            steps += 1
            evicted = state.holder[column]
            state.pairing[row] = column
            state.holder[column] = FREE if column == scores.unmatched else row
            row = evicted

        stayed = row == FREE and steps == 1 and column == lost
        state.tally[1] += not stayed
        if row == FREE and (not forced or accept(uniform(state.stream), log_ratio, 1.0)):
            state.tally[0] += not stayed
            continue
        for t in range(steps - 1, -1, -1):
            mover = scratch.path[t, 0]
            state.holder[state.pairing[mover]] = row
            state.pairing[mover], row = scratch.path[t, 1], mover
        if state.pairing[row] != scores.unmatched:
            state.holder[state.pairing[row]] = row
    return work


@jit
def balance_prices(
    scores: Scores,
    gamma: np.ndarray,
    likelihood: Likelihood,
    prices: np.ndarray,
    rows: np.ndarray,
    rounds: int,
    scratch: Scratch,
) -> None:
    """Sinkhorn steps towards equal demand for all columns, which shortens loops.

    A permutation pays every column's price once, so prices leave its law unchanged.
    """
    for _ in range(rounds):
        demand = np.full(len(prices), 1e-300)
        wanted = np.zeros(len(prices), np.bool_)
        for row in rows:
            count = _posterior_weights(scores, gamma, likelihood, prices, row, scratch)
            largest, total = _without(scratch, count, -1)
            for t in range(count):
                if scratch.weights[t] > -np.inf:
                    wanted[scratch.columns[t]] = True
                    share = scratch.spare[t] or math.exp(scratch.weights[t] - largest)
                    demand[scratch.columns[t]] += share / total
        for column in range(len(prices)):
            if wanted[column]:
                prices[column] += math.log(demand[column])
