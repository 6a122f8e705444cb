"""The steps of the exact likelihood, each on a batch of rows in the processor's vector lanes.

A *record* describes one item, or one cell of an edge's table, in every row of a batch. It is a
flat array with each field at a constant offset, which lets the compiler see that no two overlap.
BY_ marks a derivative of the row's log probability.
"""

import math

import numpy as np

from pm_shuffle.backend.elementary import exp, log
from pm_shuffle.backend.jit import lanewise
from pm_shuffle.cca.families.frank_copula import ZERO, Length, length, mean_density
from pm_shuffle.cca.laws.probit import normal_interval

BATCH = 64

# An item's record. LOWER and UPPER bound its residual, and in the end hold their derivatives.
LOWER, UPPER, TERM, LOW, HIGH, RATIO, MILLS_LOW, MILLS_HIGH = range(0, 8 * BATCH, BATCH)
POWER, SERIES, BY_LOW, BY_HIGH, BY_LOG_RATIO, ITEM = range(8 * BATCH, 14 * BATCH, BATCH)
# A cell's: its density, and the derivatives of the logarithm in both ends of both sides, and in θ.
DENSITY, BY_U1, BY_U2, BY_V1, BY_V2, BY_THETA, CELL = range(0, 7 * BATCH, BATCH)
# The rows of an edge's lengths, each a record of four fields.
U_LOW, U_HIGH, WIDTH, V_LOW, V_HIGH, HEIGHT, ABOVE_LOW, ABOVE_HIGH, NONE, WHOLE, LENGTHS = range(11)


@lanewise
def describe_item(item: np.ndarray, degree: int, count: int) -> None:
    """From the bounds, fill in the item's own term, and its interval on the copulas' scale."""
    for t in range(count):
        found = normal_interval(item[LOWER + t], item[UPPER + t])
        item[TERM + t], item[LOWER + t], item[UPPER + t] = found[0], found[1], found[2]
        item[RATIO + t], item[HIGH + t] = found[3], found[4]
        item[MILLS_LOW + t], item[MILLS_HIGH + t] = found[5], found[6]
        item[BY_LOW + t] = item[BY_HIGH + t] = item[BY_LOG_RATIO + t] = 0.0
    if degree > 1:
        _share_among_edges(item, degree, count)
    for t in range(count):
        item[LOW + t] = item[RATIO + t] * item[HIGH + t]


@lanewise
def _share_among_edges(item: np.ndarray, degree: int, count: int) -> None:
    for field in HIGH, RATIO:
        own = item[field:]
        for t in range(count if degree == 2 else 0):
            own[t] = math.sqrt(own[t])
        for t in range(count if degree > 2 else 0):
            own[t] = exp(log(own[t]) * (1 / degree))
    for t in range(count):
        item[POWER + t] = item[SERIES + t] = 1.0
    for exponent in range(1, degree):
        for t in range(count):
            item[POWER + t] *= item[RATIO + t]
            item[SERIES + t] += item[POWER + t]
            item[BY_LOG_RATIO + t] -= exponent * item[POWER + t]
    for t in range(count):
        item[TERM + t] -= log(item[SERIES + t])
        item[BY_LOG_RATIO + t] /= item[SERIES + t]


@lanewise
def pull_back_item(item: np.ndarray, degree: int, by_epsilon: np.ndarray, count: int) -> None:
    """Add what its edges give to the derivatives in the item's bounds."""
    for t in range(count):
        by_log_ratio = item[BY_LOG_RATIO + t] - by_epsilon[t] * item[RATIO + t]
        by_log_low = item[LOW + t] * item[BY_LOW + t] + by_log_ratio
        by_log_high = item[HIGH + t] * item[BY_HIGH + t] - by_log_ratio
        item[LOWER + t] += by_log_low * item[MILLS_LOW + t] * (1 / degree)
        item[UPPER + t] += by_log_high * item[MILLS_HIGH + t] * (1 / degree)


@lanewise
def measure_edge(
    first: np.ndarray, second: np.ndarray, theta: float, lengths: np.ndarray, count: int
) -> None:
    """Fill in the lengths that an edge's four cells share."""
    for t in range(count):
        low, high = first[LOW + t], first[HIGH + t]
        lengths[U_LOW, t], lengths[U_HIGH, t], lengths[WIDTH, t] = low, high, high - low
    for t in range(count):
        low, high = second[LOW + t], second[HIGH + t]
        lengths[V_LOW, t], lengths[V_HIGH, t], lengths[HEIGHT, t] = low, high, high - low
        lengths[ABOVE_LOW, t], lengths[ABOVE_HIGH, t] = 1 - low, 1 - high
    for row in range(NONE):
        own = lengths[row]
        for t in range(count):
            _store(own, t, length(own[t], theta))
    for row, fixed in (NONE, ZERO), (WHOLE, length(1.0, theta)):
        own = lengths[row]
        for t in range(count):
            _store(own, t, fixed)


@lanewise
def _store(record: np.ndarray, t: int, value: Length) -> None:
    record[t], record[BATCH + t], record[2 * BATCH + t], record[3 * BATCH + t] = value


@lanewise
def _load(record: np.ndarray, t: int) -> Length:
    return record[t], record[BATCH + t], record[2 * BATCH + t], record[3 * BATCH + t]


@lanewise
def fill_cell(
    cell: np.ndarray, lengths: np.ndarray, u_at: bool, v_at: bool, theta: float, count: int
) -> None:
    """Each side runs from 0 to its item's low end, or if it is *at* the answer, on to the high."""
    u = (U_LOW, U_HIGH, WIDTH) if u_at else (NONE, U_LOW, U_LOW)
    v = (V_LOW, ABOVE_LOW, V_HIGH, ABOVE_HIGH, HEIGHT)
    v = v if v_at else (NONE, WHOLE, V_LOW, ABOVE_LOW, V_LOW)
    u1, u2, width, whole = lengths[u[0]], lengths[u[1]], lengths[u[2]], length(1.0, theta)
    v1, above1, v2, above2 = lengths[v[0]], lengths[v[1]], lengths[v[2]], lengths[v[3]]
    height = lengths[v[4]]
    for t in range(count):
        across = _load(u1, t), _load(u2, t), _load(width, t)
        up = (_load(v1, t), _load(above1, t)), (_load(v2, t), _load(above2, t)), _load(height, t)
        found = mean_density(across, up, whole, theta)
        cell[DENSITY + t], cell[BY_U1 + t], cell[BY_U2 + t] = found[0], found[1], found[2]
        cell[BY_V1 + t], cell[BY_V2 + t], cell[BY_THETA + t] = found[3], found[4], found[5]


@lanewise
def pull_back_side(
    item: np.ndarray, by_ends: np.ndarray, share: np.ndarray, is_at: bool, count: int
) -> None:
    """Carry a cell's derivatives in the two ends of one side on to that side's item."""
    for t in range(count if is_at else 0):
        item[BY_LOW + t] += times(share[t], by_ends[t])
        item[BY_HIGH + t] += times(share[t], by_ends[BATCH + t])
    for t in range(0 if is_at else count):
        item[BY_LOW + t] += times(share[t], by_ends[BATCH + t])
        item[BY_LOG_RATIO + t] += share[t]


@lanewise
def times(weight: float, value: float) -> float:
    """What has no weight counts for nothing, even if it is no number."""
    product = weight * value
    return product if weight != 0 else 0.0
