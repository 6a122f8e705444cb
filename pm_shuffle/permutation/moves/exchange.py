"""Two rows trade columns: the Metropolis–Hastings step under all the swapping moves."""

import numpy as np

from pm_shuffle.backend.jit import inline, kernel
from pm_shuffle.permutation.core.kernels import accept, below, uniform
from pm_shuffle.permutation.core.likelihood import Likelihood
from pm_shuffle.permutation.core.scores import Scores, log_weight
from pm_shuffle.permutation.moves.state import State, assign, score_two


@inline
def exchange(
    state: State,
    likelihood: Likelihood,
    row: int,
    other: int,
    log_ratio: float,
    factor: float,
    u: float,
) -> bool:
    """`log_ratio` and `factor` hold all of the acceptance ratio but the likelihood."""
    state.tally[1] += 1
    if log_ratio == -np.inf:
        return False
    column, other_column = state.pairing[row], state.pairing[other]
    density, other_density = score_two(state, likelihood, (row, other), (other_column, column))
    log_ratio += density + other_density - state.density[row] - state.density[other]
    if not accept(u, log_ratio, factor):
        return False
    assign(state, row, other_column, density)
    assign(state, other, column, other_density)
    state.tally[0] += 1
    return True


@inline
def prior_gain(state: State, scores: Scores, gamma: np.ndarray, row: int, column: int) -> float:
    """The change in the log prior if `row` moves to `column`."""
    before = log_weight(scores, gamma, row, state.pairing[row])
    return log_weight(scores, gamma, row, column) - before


@inline
def symmetric_exchange(
    state: State, scores: Scores, gamma: np.ndarray, likelihood: Likelihood, row: int, other: int
) -> bool:
    log_ratio = prior_gain(state, scores, gamma, row, state.pairing[other])
    log_ratio += prior_gain(state, scores, gamma, other, state.pairing[row])
    return exchange(state, likelihood, row, other, log_ratio, 1.0, uniform(state.stream))


@kernel
def blind_swaps(
    state: State, scores: Scores, gamma: np.ndarray, likelihood: Likelihood, count: int
) -> None:
    """The baseline of Wang, Ben-David and Slawski: swap two rows drawn uniformly."""
    n = len(state.pairing)
    for _ in range(count):
        row, other = below(state.stream, n), below(state.stream, n)
        if row != other:
            symmetric_exchange(state, scores, gamma, likelihood, row, other)
