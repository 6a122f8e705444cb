"""The state that the moves change."""

from typing import NamedTuple

import numpy as np

from pm_shuffle.backend.jit import inline, jit
from pm_shuffle.permutation.core.likelihood import Likelihood, score_pairs
from pm_shuffle.permutation.core.scores import Scores

FREE = -1


class State(NamedTuple):
    pairing: np.ndarray  # the column of each row
    holder: np.ndarray  # the row of each column, or FREE; the unmatched column is always free
    density: np.ndarray  # the likelihood's score of each row's pair
    stream: np.ndarray
    tally: np.ndarray  # proposals accepted, and made
    two_pairs: np.ndarray  # room for `score_two`
    two_densities: np.ndarray


class Target(NamedTuple):
    """What the moves of one sweep act on. These open every kernel's arguments."""

    state: State
    scores: Scores
    gamma: np.ndarray
    likelihood: Likelihood


@jit
def holders(pairing: np.ndarray, unmatched: int) -> np.ndarray:
    holder = np.full(len(pairing) if unmatched < 0 else unmatched + 1, FREE, np.int32)
    for row in range(len(pairing)):
        holder[np.uint32(pairing[row])] = row
    if unmatched >= 0:
        holder[unmatched] = FREE
    return holder


@jit
def rescore(state: State, likelihood: Likelihood) -> None:
    rows = np.arange(len(state.pairing), dtype=np.int32)
    score_pairs(likelihood, rows, state.pairing, state.density, len(rows))


def new_state(
    pairing: np.ndarray, likelihood: Likelihood, unmatched: int, stream: np.ndarray
) -> State:
    """A state on a copy of `pairing`."""
    pairing = pairing.astype(np.int32)
    holder, density = holders(pairing, unmatched), np.empty(len(pairing))
    state = State(pairing, holder, density, stream, np.zeros(2), np.empty(4, np.int32), np.empty(2))
    rescore(state, likelihood)
    return state


@inline
def score_two(
    state: State, likelihood: Likelihood, rows: tuple[int, int], columns: tuple[int, int]
) -> tuple[float, float]:
    pairs, found = state.two_pairs, state.two_densities
    (pairs[0], pairs[1]), (pairs[2], pairs[3]) = rows, columns
    score_pairs(likelihood, pairs, pairs[2:], found, 2)
    return found[0], found[1]


@inline
def assign(state: State, row: int, column: int, density: float) -> None:
    state.pairing[row] = column
    state.holder[column] = row
    state.density[row] = density
