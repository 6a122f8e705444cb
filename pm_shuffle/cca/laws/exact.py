"""The exact log probability of rows of answers given their factors, and its gradient.

An item of degree h turns its answer into an interval (low, high] of the copulas' scale, with
high = P(Y ≤ y)^(1/h) and low = P(Y < y)^(1/h). With ρ = low / high,

    P(row) = Π_i P(y_i) / (1 + ρ_i + … + ρ_i^(h−1)) × the circuit's result,

where an edge's table holds the copula's mean density over "below" or "at" for each end, times
ρ for each end that lies below. All the small numbers are thus in the margins P(y_i).
"""

import math

import numpy as np

from pm_shuffle.backend.jit import jit
from pm_shuffle.cca.families.frank_copula import frank_table
from pm_shuffle.cca.laws.elimination import Circuit
from pm_shuffle.cca.laws.probit import answer_bounds, normal_interval, predict

# Columns of the work space that describes each item of one row. BY_ marks a derivative.
_LOW, _HIGH, _RATIO, _MILLS_LOW, _MILLS_HIGH = range(5)
_BY_LOWER, _BY_UPPER, _BY_LOW, _BY_HIGH, _BY_LOG_RATIO = range(5, 10)


@jit
def exact_logp(
    answers: np.ndarray,
    latent: np.ndarray,
    slope: np.ndarray,
    cutpoints: np.ndarray,
    dependence: np.ndarray,
    row_weights: np.ndarray,
    circuit: Circuit,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's log probability, and the gradient of their weighted sum.

    The gradient is in ``latent``, ``slope``, ``cutpoints`` and ``dependence``. It is skipped
    if ``row_weights`` is empty.
    """
    loadings, edge_items, degree, is_reversed, products, stages = circuit
    n_rows, n_items, n_edges = len(answers), len(degree), len(edge_items)
    if not n_items == answers.shape[1] == len(cutpoints) or len(slope) != loadings.shape[1]:
        raise ValueError("The answers, slope and cutpoints need one entry for each item.")
    if latent.shape != (n_rows, loadings[1].max() + 1):
        raise ValueError("latent needs a row for each row of answers, and a column a factor.")
    if len(dependence) != n_edges:
        raise ValueError("dependence needs one entry for each edge.")

    logp = np.empty(n_rows)
    by_latent = np.zeros((len(row_weights), latent.shape[1]))
    by_slope, by_cutpoints = np.zeros(len(slope)), np.zeros(cutpoints.shape)
    by_dependence = np.zeros(n_edges)
    work, by_table = np.zeros((n_items, 10)), np.zeros((4 * n_edges, 6))
    slots, by_slots = np.zeros(stages[-1, 1]), np.zeros(stages[-1, 1])
    scales, predictor = np.ones(len(stages)), np.empty(n_items)

    for row in range(n_rows):
        total = 0.0
        predict(loadings, slope, latent, row, predictor)
        for item in range(n_items):
            lower, upper = answer_bounds(cutpoints, item, answers[row, item])
            if not lower < upper:
                total = -np.inf
                break
            lower, upper = lower - predictor[item], upper - predictor[item]
            if is_reversed[item]:
                lower, upper = -upper, -lower
            total += _describe_item(lower, upper, degree[item], work, item)
            slots[1 + item] = 1 - work[item, _RATIO]
        if n_edges and total > -np.inf:
            _fill_tables(work, edge_items, degree, dependence, slots, by_table)
            total += _pass_messages(products, stages, slots, scales)
        logp[row] = total
        if not (len(row_weights) and total > -np.inf):
            continue

        weight = row_weights[row]
        if n_edges:
            _pass_back(products, stages, slots, scales, by_slots)
            _spread_tables(work, edge_items, slots, by_slots, by_table, weight, by_dependence)
        for item in range(n_items):
            by_lower, by_upper = _item_gradient(work, item, degree[item], by_slots[1 + item])
            if is_reversed[item]:
                by_lower, by_upper = -by_upper, -by_lower
            code = answers[row, item]
            if code > 0:
                by_cutpoints[item, code - 1] += weight * by_lower
            if 0 <= code < cutpoints.shape[1]:
                by_cutpoints[item, code] += weight * by_upper
            predictor[item] = -weight * (by_lower + by_upper)  # from here on, the slope in it
        for at in range(len(slope)):
            by_predictor, factor = predictor[loadings[0, at]], loadings[1, at]
            by_latent[row, factor] += by_predictor * slope[at]
            by_slope[at] += by_predictor * latent[row, factor]
    return logp, by_latent, by_slope, by_cutpoints, by_dependence


@jit(inline="always")
def _describe_item(lower: float, upper: float, degree: int, work: np.ndarray, item: int) -> float:
    """Fill an item's row of the work space, and return its own term of the log probability."""
    term, by_lower, by_upper, ratio, high, mills_low, mills_high = normal_interval(lower, upper)
    by_log_ratio = 0.0
    if degree > 1:
        if high < 1:
            high = math.sqrt(high) if degree == 2 else high ** (1 / degree)
        if ratio > 0:
            ratio = math.sqrt(ratio) if degree == 2 else ratio ** (1 / degree)
            power, series = 1.0, 1.0
            for exponent in range(1, degree):
                power *= ratio
                series += power
                by_log_ratio -= exponent * power
            term -= math.log(series)
            by_log_ratio /= series
    work[item, _LOW], work[item, _HIGH], work[item, _RATIO] = ratio * high, high, ratio
    work[item, _MILLS_LOW], work[item, _MILLS_HIGH] = mills_low, mills_high
    work[item, _BY_LOWER], work[item, _BY_UPPER] = by_lower, by_upper
    work[item, _BY_LOW], work[item, _BY_HIGH], work[item, _BY_LOG_RATIO] = 0.0, 0.0, by_log_ratio
    return term


@jit(inline="always")
def _item_gradient(
    work: np.ndarray, item: int, degree: int, by_epsilon: float
) -> tuple[float, float]:
    """Return the derivatives in the two ends of an item's interval."""
    by_lower, by_upper = work[item, _BY_LOWER], work[item, _BY_UPPER]
    if degree:
        by_log_ratio = work[item, _BY_LOG_RATIO] - by_epsilon * work[item, _RATIO]
        by_log_low = work[item, _LOW] * work[item, _BY_LOW] + by_log_ratio
        by_log_high = work[item, _HIGH] * work[item, _BY_HIGH] - by_log_ratio
        by_lower += by_log_low * work[item, _MILLS_LOW] / degree
        by_upper += by_log_high * work[item, _MILLS_HIGH] / degree
    return by_lower, by_upper


@jit
def _fill_tables(
    work: np.ndarray,
    edge_items: np.ndarray,
    degree: np.ndarray,
    dependence: np.ndarray,
    slots: np.ndarray,
    by_table: np.ndarray,
) -> None:
    """Write each edge's table into the slots, and keep the derivatives of its logarithm."""
    for edge in range(len(edge_items)):
        first, second = edge_items[edge, 0], edge_items[edge, 1]
        # An item's only draw cannot lie below its answer.
        first_below = work[first, _RATIO] if degree[first] > 1 else 0.0
        second_below = work[second, _RATIO] if degree[second] > 1 else 0.0
        weights = first_below * second_below, first_below, second_below, 1.0
        u, v = (work[first, _LOW], work[first, _HIGH]), (work[second, _LOW], work[second, _HIGH])
        frank_table(u, v, dependence[edge], weights, by_table, 4 * edge)
        for cell in range(4):
            density = by_table[4 * edge + cell, 0] if weights[cell] else 0.0
            slots[1 + len(work) + 4 * edge + cell] = weights[cell] * density


@jit
def _spread_tables(
    work: np.ndarray,
    edge_items: np.ndarray,
    slots: np.ndarray,
    by_slots: np.ndarray,
    by_table: np.ndarray,
    weight: float,
    by_dependence: np.ndarray,
) -> None:
    """Carry the derivatives in the edges' tables on to the items and to the dependence."""
    for cell in range(len(by_table)):
        share = slots[1 + len(work) + cell] * by_slots[1 + len(work) + cell]
        if share == 0:
            continue
        by_dependence[cell >> 2] += weight * share * by_table[cell, 5]
        for end in range(2):
            item = edge_items[cell >> 2, end]
            if cell & (2 >> end):
                work[item, _BY_LOW] += share * by_table[cell, 2 * end + 1]
                work[item, _BY_HIGH] += share * by_table[cell, 2 * end + 2]
            else:
                work[item, _BY_LOW] += share * by_table[cell, 2 * end + 2]
                work[item, _BY_LOG_RATIO] += share


@jit
def _pass_messages(
    products: np.ndarray, stages: np.ndarray, slots: np.ndarray, scales: np.ndarray
) -> float:
    """Run the circuit, and return the logarithm of its result."""
    slots[0] = 1.0
    for slot in range(stages[0, 1], len(slots)):
        slots[slot] = 0.0
    log_scale = 0.0
    for stage in range(len(stages) - 1):
        end = stages[stage + 1, 0]
        for index in range(stages[stage, 0], end):
            slots[products[index, 0]] += slots[products[index, 1]] * slots[products[index, 2]]
        # A long chain of unlikely answers would underflow. The last entry, with every item
        # at its answer, is never zero and so sets the message's scale.
        size = slots[products[end - 1, 0]]
        scales[stage] = 1.0
        if not 1e-50 < size < 1e50:
            scales[stage] = 1 / size
            log_scale += math.log(size)
            for slot in range(stages[stage, 1], stages[stage + 1, 1]):
                slots[slot] *= scales[stage]
    return log_scale + math.log(slots[-1])


@jit
def _pass_back(
    products: np.ndarray,
    stages: np.ndarray,
    slots: np.ndarray,
    scales: np.ndarray,
    by_slots: np.ndarray,
) -> None:
    """Find the derivative of the result's logarithm in every slot."""
    for slot in range(len(slots)):
        by_slots[slot] = 0.0
    by_slots[-1] = 1 / slots[-1]
    for stage in range(len(stages) - 2, -1, -1):
        if scales[stage] != 1.0:
            for slot in range(stages[stage, 1], stages[stage + 1, 1]):
                by_slots[slot] *= scales[stage]
                slots[slot] /= scales[stage]
        for index in range(stages[stage + 1, 0] - 1, stages[stage, 0] - 1, -1):
            out, a, b = products[index, 0], products[index, 1], products[index, 2]
            by_slots[a] += by_slots[out] * slots[b]
            by_slots[b] += by_slots[out] * slots[a]
