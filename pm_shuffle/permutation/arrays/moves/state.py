"""The state that the moves change."""

from typing import NamedTuple

import numpy as np

from pm_shuffle.permutation.arrays.kernels import compiled, inline
from pm_shuffle.permutation.arrays.likelihood import Likelihood, log_density

FREE = -1


class State(NamedTuple):
    pairing: np.ndarray  # the column of each row
    holder: np.ndarray  # the row of each column, or FREE; the unmatched column is always free
    density: np.ndarray  # the likelihood's score of each row's pair
    stream: np.ndarray
    tally: np.ndarray  # proposals accepted, and made


@compiled
def state_arrays(
    pairing: np.ndarray, likelihood: Likelihood, unmatched: int
) -> tuple[np.ndarray, np.ndarray]:
    holder = np.full(len(pairing) if unmatched < 0 else unmatched + 1, FREE, np.int32)
    density = np.empty(len(pairing))
    for row in range(len(pairing)):
        holder[pairing[row]] = row
        density[row] = log_density(likelihood, row, pairing[row])
    if unmatched >= 0:
        holder[unmatched] = FREE
    return holder, density


def new_state(
    pairing: np.ndarray, likelihood: Likelihood, unmatched: int, stream: np.ndarray
) -> State:
    """A state on a copy of `pairing`."""
    pairing = pairing.astype(np.int32)
    holder, density = state_arrays(pairing, likelihood, unmatched)
    return State(pairing, holder, density, stream, np.zeros(2))


@inline
def assign(state: State, row: int, column: int, density: float) -> None:
    state.pairing[row] = column
    state.holder[column] = row
    state.density[row] = density
