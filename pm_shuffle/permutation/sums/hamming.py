"""The Hamming prior with one gamma in a block: p(perm) ∝ exp(−gamma × displaced rows).

In a block of m rows, d displaced rows have weight m!/(m − d)! × exp(−gamma d) × D(d)/d!,
where D counts derangements. All terms are positive, whatever the sign of gamma.
"""

import math

import numpy as np

from pm_shuffle.backend.jit import jit
from pm_shuffle.permutation.core.kernels import NEGLIGIBLE

_DERANGED_SHARE = np.cumsum([(-1) ** k / math.factorial(k) for k in range(20)])


@jit
def log_count_weight(size: int, gamma: float, displaced: int) -> float:
    return (
        math.lgamma(size + 1.0)
        - math.lgamma(size - displaced + 1.0)
        - gamma * displaced
        + math.log(_DERANGED_SHARE[min(displaced, 19)])
    )


@jit
def moments(size: int, gamma: float) -> tuple[float, float, float]:
    """log Z, and the mean and variance of the number of displaced rows."""
    if size < 2:
        return 0.0, 0.0, 0.0
    fixed = math.exp(gamma)
    if size - fixed > 10 * math.sqrt(size) + 30:  # the fixed rows are Poisson, to rounding error
        return math.lgamma(size + 1.0) - gamma * size + fixed - 1, size - fixed, fixed
    # Sum outwards from the largest term with d >= 2, then add d = 0.
    peak = int(max(2.0, size - np.floor(fixed)))
    total = first = second = 0.0
    for direction in (1, -1):
        displaced, term = peak, 1.0
        while 2 <= displaced <= size and term > math.exp(NEGLIGIBLE):
            if direction == 1 or displaced < peak:
                weight = term * _DERANGED_SHARE[min(displaced, 19)]
                total += weight
                first += weight * (displaced - peak)
                second += weight * (displaced - peak) ** 2
            term *= (size - displaced) / fixed if direction == 1 else fixed / (size - displaced + 1)
            displaced += direction
    log_some = log_count_weight(size, gamma, peak)
    log_some += math.log(total / _DERANGED_SHARE[min(peak, 19)])
    log_total = np.logaddexp(0.0, log_some)
    some, none = math.exp(log_some - log_total), math.exp(-log_total)
    mean = peak + first / total
    variance = second / total - (first / total) ** 2
    return log_total, some * mean, some * (variance + none * mean**2)


@jit
def log_normaliser(
    gamma: np.ndarray, sizes: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """log Z and its gradient, where counts[k] blocks of sizes[k] rows have gamma[k]."""
    value, gradient = np.zeros(1), np.empty(len(gamma))
    for k in range(len(gamma)):
        log_total, mean, _ = moments(sizes[k], gamma[k])
        value[0] += counts[k] * log_total
        gradient[k] = -counts[k] * mean
    return value, gradient


@jit
def gamma_for_rate(rate: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gamma at which each block expects this share displaced, and its derivative."""
    gamma, derivative = np.zeros(len(rate)), np.zeros(len(rate))
    for k in range(len(rate)):
        size = sizes[k]
        if not 0 <= rate[k] <= 1:
            gamma[k] = np.nan
        elif size > 1:
            # A sampler's logistic transform can round to either end.
            share = min(max(rate[k], 1e-200), 1 - 1e-12)
            gamma[k], variance = _solve(size, share)
            derivative[k] = -size / variance
    return gamma, derivative


@jit
def _solve(size: int, rate: float) -> tuple[float, float]:
    """Newton's method on the logit of the rate, inside a shrinking bracket."""
    low, high = -40.0, 300.0
    gamma = math.log(size * (1 - rate))
    if rate * size < 1:  # one swap at most
        gamma = 0.5 * math.log((size - 1) * (1 - rate) / rate)
    variance = 1.0
    for _ in range(100):
        _, mean, variance = moments(size, gamma)
        excess = math.log(mean / (size - mean) * (1 - rate) / rate)
        if abs(excess) < 1e-11 or high - low < 1e-14:
            break
        if excess > 0:
            low = gamma
        else:
            high = gamma
        gamma += excess * mean * (size - mean) / (size * variance)
        if not low < gamma < high:
            gamma = (low + high) / 2
    return gamma, variance


@jit
def count_probabilities(size: int, gamma: float) -> np.ndarray:
    """P(d rows of one block are displaced), for d = 0, ..., size."""
    log_total = moments(size, gamma)[0]
    law = np.empty(size + 1)
    for displaced in range(size + 1):
        law[displaced] = math.exp(log_count_weight(size, gamma, displaced) - log_total)
    return law / law.sum()
