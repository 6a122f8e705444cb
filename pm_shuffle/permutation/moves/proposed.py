"""A row proposes a column in proportion to its prior weights, and trades with the holder.

The row's own weights then cancel, so a displaced row finds its way back in a few visits.
"""

import math
from typing import NamedTuple

import numpy as np

from pm_shuffle.backend.jit import inline, jit, kernel
from pm_shuffle.permutation.core.kernels import accept, below, exponentiate, scale, uniform
from pm_shuffle.permutation.core.likelihood import Likelihood
from pm_shuffle.permutation.core.scores import (
    INSIDE,
    OUTSIDE,
    Scores,
    listed_column,
    look_up,
)
from pm_shuffle.permutation.moves.exchange import exchange, prior_gain
from pm_shuffle.permutation.moves.state import FREE, State, assign, score_two


class Proposal(NamedTuple):
    cumulative: np.ndarray  # beside `values`: each row's distribution over its listed pairs
    tiers: np.ndarray  # for each row, P(listed) and P(listed or inside)


@inline
def _whole_range(scores: Scores, row: int) -> tuple[int, int]:
    """Like `listed_range`, but a band runs past the file's ends, so that rows can share it."""
    if len(scores.indptr):
        return scores.indptr[row], scores.indptr[row + 1]
    return 0, len(scores.values)


@jit
def prior_proposal(scores: Scores, gamma: np.ndarray) -> Proposal:
    n = len(scores.block)
    cumulative, tiers, masses = np.empty(len(scores.values)), np.empty((n, 2)), np.empty(3)
    listed, last_gamma, last_size = -np.inf, np.nan, 0
    for row in range(n):
        own_gamma = gamma[scores.level[row]]
        size = scores.starts[scores.block[row] + 1] - scores.starts[scores.block[row]]
        if len(scores.indptr) or own_gamma != last_gamma or size != last_size:
            last_gamma, last_size = own_gamma, size
            first, end = _whole_range(scores, row)
            for t in range(first, end):
                cumulative[t] = scale(own_gamma, scores.values[t])
            largest, total = exponentiate(cumulative[first:end], end - first)
            listed, running = largest + math.log(total), 0.0
            for t in range(first, end):
                running += cumulative[t]
                cumulative[t] = running / total
            masses[0] = listed
            masses[1] = scale(own_gamma, scores.inside) + math.log(size)
            if scores.inside == scores.outside:
                masses[1] = -np.inf
            masses[2] = scale(own_gamma, scores.outside) + math.log(n)
            masses /= exponentiate(masses, 3)[1]
        tiers[row, 0], tiers[row, 1] = masses[0], 1 - masses[2]
    return Proposal(cumulative, tiers)


@inline
def _propose(stream: np.ndarray, scores: Scores, proposal: Proposal, row: int) -> int:
    """A column, or −1 if the draw fell outside its tier."""
    n = len(scores.block)
    u = uniform(stream)
    if u < proposal.tiers[row, 0]:
        u /= proposal.tiers[row, 0]
        low, end = _whole_range(scores, row)
        size = end - low
        while size > 1:  # a binary search with no branch on the data
            half = size >> 1
            low += half * (proposal.cumulative[np.uint64(low + half - 1)] <= u)
            size -= half
        column = listed_column(scores, row, low)
        return column if len(scores.indptr) or 0 <= column < n else -1
    if u < proposal.tiers[row, 1]:
        first, end = scores.starts[scores.block[row]], scores.starts[scores.block[row] + 1]
        column, tier = scores.members[first + below(stream, end - first)], INSIDE
    else:
        column, tier = below(stream, n), OUTSIDE
    return column if look_up(scores, row, column)[1] == tier else -1


@kernel
def proposed_swaps(
    state: State,
    scores: Scores,
    gamma: np.ndarray,
    likelihood: Likelihood,
    proposal: Proposal,
    rows: np.ndarray,
    passes: int,
) -> None:
    for _ in range(passes):
        for row in rows:
            held, column = state.pairing[row], _propose(state.stream, scores, proposal, row)
            if column < 0 or column == held:
                continue
            other = state.holder[column]
            if other == FREE:
                density = score_two(state, likelihood, (row, row), (column, column))[0]
                state.tally[1] += 1
                if accept(uniform(state.stream), density - state.density[row], 1.0):
                    assign(state, row, column, density)
                    state.holder[held] = state.holder[scores.unmatched] = FREE
                    state.tally[0] += 1
            elif held != scores.unmatched:  # this row could not undo a theft; loops make those
                log_ratio = prior_gain(state, scores, gamma, other, held)
                exchange(state, likelihood, row, other, log_ratio, 1.0, uniform(state.stream))
