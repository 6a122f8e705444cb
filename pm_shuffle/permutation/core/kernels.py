"""What all compiled code shares: random numbers and the acceptance rule."""

import math

import numpy as np

from pm_shuffle.backend.jit import inline

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
NEGLIGIBLE = -40.0  # a log ratio that vanishes beside 1 in double precision


def new_stream(rng: np.random.Generator) -> np.ndarray:
    """Seed the state of `uniform`. A Generator is slow to hand to a kernel and to call in one."""
    return rng.bit_generator.random_raw(1)


@inline
def _mix(z: np.uint64) -> float:
    """SplitMix64's draw from (0, 1), at the state `z`."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(12)) + 0.5) * 2.0**-52


@inline
def uniform(stream: np.ndarray) -> float:
    stream[0] += _GOLDEN
    return _mix(stream[0])


@inline
def fill_uniforms(stream: np.ndarray, out: np.ndarray, count: int) -> None:
    z = stream[0]
    for t in range(count):
        z += _GOLDEN
        out[t] = _mix(z)
    stream[0] = z


@inline
def below(stream: np.ndarray, count: int) -> int:
    """Draw from 0, ..., count − 1."""
    return int(uniform(stream) * count)


@inline
def accept(u: float, log_ratio: float, factor: float) -> bool:
    """For a uniform u, accept with probability min(1, factor × exp(log_ratio)). NaN rejects."""
    return u < factor * math.exp(log_ratio)


@inline
def scale(gamma: float, score: float) -> float:
    """A forbidden pair stays forbidden whatever the sign of gamma."""
    return score if score == -np.inf else gamma * score


@inline
def exponentiate(terms: np.ndarray, count: int) -> tuple[float, float]:
    """Replace the first terms by exp(term − largest). Return the largest, and their new sum."""
    largest = -np.inf
    for t in range(count):
        largest = max(largest, terms[t])
    total = 0.0
    for t in range(count):
        gap = terms[t] - largest
        terms[t] = 1.0 if gap == 0 else math.exp(gap) if gap > NEGLIGIBLE else 0.0
        total += terms[t]
    return largest, total


@inline
def choose(stream: np.ndarray, weights: np.ndarray, count: int, total: float) -> int:
    """Draw one of the first `count` positions in proportion to its weight."""
    left = uniform(stream) * total
    chosen = 0
    for t in range(count):
        if weights[t] > 0:
            chosen = t
            left -= weights[t]
            if left < 0:
                break
    return chosen
