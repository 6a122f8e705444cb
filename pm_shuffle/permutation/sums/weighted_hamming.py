"""The Hamming prior with a gamma for each row.

With u = exp(−gamma), a block has Z = ∫ exp(−t) Π (1 + (t − 1) u) dt over t > 0. Given t, each
row joins a pool with probability t u / (1 + (t − 1) u), and the pool is shuffled uniformly.
"""

import math

import numpy as np
from numpy.polynomial.laguerre import laggauss
from numpy.polynomial.legendre import leggauss

from pm_shuffle.backend.jit import jit
from pm_shuffle.permutation.core.kernels import below, uniform
from pm_shuffle.permutation.sums.hamming import gamma_for_rate

_NODES = 48
_LAGUERRE = np.array(laggauss(_NODES))  # exact up to 2 × _NODES − 1 rows
_LEGENDRE = np.array(leggauss(_NODES))
_DROP = 34.0  # of the log integrand, from its peak to the ends of the window


@jit
def _log_integrand(u: np.ndarray, t: float) -> tuple[float, float, float]:
    """The log integrand and its first two derivatives, where every factor is positive."""
    value, slope, curvature, product = -t, -1.0, 0.0, 1.0
    for each in u:
        factor = 1 + (t - 1) * each
        ratio = each / factor
        slope += ratio
        curvature -= ratio * ratio
        product *= factor
        if not 1e-100 < product < 1e100:
            value, product = value + math.log(product), 1.0
    return value + math.log(product), slope, curvature


@jit
def _window(u: np.ndarray, floor: float) -> tuple[float, float, float]:
    """The ends of the range that holds the integral, and the peak, which is at `floor` or above.

    The log integrand is concave there, so a tangent bounds it from above.
    """
    low, high = floor, len(u) + 2.0
    mode = floor
    peak, slope, curvature = _log_integrand(u, mode)
    if slope > 0:
        mode = (low + high) / 2
        for _ in range(100):
            peak, slope, curvature = _log_integrand(u, mode)
            if slope * slope < -1e-3 * curvature:
                break
            low, high = (mode, high) if slope > 0 else (low, mode)
            mode -= slope / curvature
            if not low < mode < high:
                mode = (low + high) / 2
    reach = 2 * _DROP / (math.sqrt(slope * slope - 2 * _DROP * curvature) + abs(slope))
    low, high = mode - reach, mode + reach
    for _ in range(2):
        value, slope, _ = _log_integrand(u, high)
        high -= (value - peak + _DROP) / slope
    if low > floor:
        value, slope, _ = _log_integrand(u, low)
        low -= (value - peak + _DROP) / slope
    return low if low > floor else 0.0, high, peak


@jit
def _quadrature(u: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """A block's log Z, the nodes t − 1, and each node's share of Z."""
    if len(u) < 2 * _NODES:
        nodes, logs = _LAGUERRE[0] - 1, np.log(_LAGUERRE[1])
    else:
        low, high, _ = _window(u, 1.0)
        nodes = low + (high - low) / 2 * (_LEGENDRE[0] + 1) - 1
        logs = np.log((high - low) / 2 * _LEGENDRE[1]) - nodes - 1
    products = np.ones(_NODES)
    for row in range(len(u)):
        extreme = False
        for k in range(_NODES):
            products[k] *= 1 + nodes[k] * u[row]
            extreme |= (abs(products[k]) > 1e100) | (abs(products[k]) < 1e-100)
        if extreme or row == len(u) - 1:
            for k in range(_NODES):
                logs[k] += math.log(abs(products[k]))
                products[k] = math.copysign(1.0, products[k])
    largest = logs.max()
    terms = products * np.exp(logs - largest)
    total = terms.sum()
    return largest + math.log(total), nodes, terms / total


@jit
def _block(u: np.ndarray, displaced: np.ndarray) -> float:
    """Return a block's log Z, and fill in each row's chance of being displaced."""
    log_total, nodes, shares = _quadrature(u)
    terms, ratios = shares * nodes, np.empty(_NODES)
    for row in range(len(u)):
        for k in range(_NODES):
            ratios[k] = terms[k] / (1 + nodes[k] * u[row])
        displaced[row] = u[row] * ratios.sum()
    return log_total


@jit
def _count_moments(u: np.ndarray) -> tuple[float, np.ndarray]:
    """The mean number of displaced rows, and its covariance with each row's being one."""
    _, nodes, shares = _quadrature(u)
    counts, covariance, terms = np.zeros(_NODES), np.empty(len(u)), np.empty(_NODES)
    for each in u:
        for k in range(_NODES):
            counts[k] += nodes[k] * each / (1 + nodes[k] * each)
    mean = (shares * counts).sum()
    for row, each in enumerate(u):
        for k in range(_NODES):
            own = nodes[k] * each / (1 + nodes[k] * each)
            terms[k] = shares[k] * own * (counts[k] - mean + 1 - own)
        covariance[row] = terms.sum()
    return mean, covariance


@jit
def shift_for_rates(
    rate: np.ndarray, members: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The s at which gamma = s − logit(rate) makes each block expect the sum of its rates.

    Each row gets an equal part of its block's s, and the derivative of s in its own rate.
    """
    parts, derivative = np.zeros(len(rate)), np.zeros(len(rate))
    for block in range(len(starts) - 1):
        rows = members[starts[block] : starts[block + 1]]
        size, own = len(rows), rate[rows]
        if size < 2:
            continue
        target, odds = own.sum(), own / (1 - own)
        goal = math.log(target / (size - target))
        # Newton's method on the logit of the mean, from the answer for equal rates.
        shift = gamma_for_rate(np.full(1, target / size), np.full(1, size))[0][0] + goal
        for _ in range(50):
            mean, covariance = _count_moments(odds * math.exp(-shift))
            variance = covariance.sum()
            excess = np.log(mean / (size - mean)) - goal
            if not abs(excess) < np.inf or variance <= 0:  # so close to 0 or 1 that it rounds
                break
            shift += min(max(excess * mean * (size - mean) / (size * variance), -2.0), 2.0)
            derivative[rows] = (covariance / (own * (1 - own)) - 1) / variance
            if abs(excess) < 1e-5:
                break
        parts[rows] = shift / size
    return parts, derivative


@jit
def log_normaliser(
    gamma: np.ndarray, members: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """log Z and its gradient."""
    u, displaced = np.empty(len(gamma)), np.zeros(len(gamma))
    for t in range(len(gamma)):
        u[t] = math.exp(-gamma[members[t]])
    value, gradient = np.zeros(1), np.empty(len(gamma))
    for block in range(len(starts) - 1):
        first, end = starts[block], starts[block + 1]
        if end - first > 1:
            value[0] += _block(u[first:end], displaced[first:end])
    for t in range(len(gamma)):
        gradient[members[t]] = -displaced[t]
    return value, gradient


@jit
def draw(
    stream: np.ndarray, gamma: np.ndarray, members: np.ndarray, starts: np.ndarray, count: int
) -> np.ndarray:
    """Exact draws. Negative gammas are raised to 0, and rejection makes up for that."""
    drawn = np.empty((count, len(gamma)), np.int32)
    pool = np.empty(len(gamma), np.int32)
    for block in range(len(starts) - 1):
        rows = members[starts[block] : starts[block + 1]]
        u = np.empty(len(rows))
        for k, row in enumerate(rows):
            u[k] = math.exp(-max(gamma[row], 0.0))
        low, high, peak = _window(u, 1e-9)
        done = 0
        while done < count:
            t = low + (high - low) * uniform(stream)
            # The margin covers what the search for the peak left.
            if math.log(uniform(stream)) > _log_integrand(u, t)[0] - peak - 0.01:
                continue
            pairing, pooled = drawn[done], 0
            for k, row in enumerate(rows):
                pairing[row] = row
                if uniform(stream) * (1 + (t - 1) * u[k]) < t * u[k]:
                    pool[pooled] = row
                    pooled += 1
                    other = pool[below(stream, pooled)]
                    pairing[row], pairing[other] = pairing[other], row
            penalty = 0.0
            for row in pool[:pooled]:
                penalty += min(gamma[row], 0.0) if pairing[row] == row else 0.0
            done += math.log(uniform(stream)) < penalty
    return drawn
