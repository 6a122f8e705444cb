"""The exact log probability of rows of answers given their factors, and its gradient.

An item of degree h turns its answer into an interval (low, high] of the copulas' scale, with
high = P(Y ≤ y)^(1/h) and low = P(Y < y)^(1/h). With ρ = low / high,

    P(row) = Π_i P(y_i) / (1 + ρ_i + … + ρ_i^(h−1)) × the circuit's result,

where an edge's table holds the copula's mean density over "below" or "at" for each end, times
ρ for each end that lies below. All the small numbers are thus in the margins P(y_i).
"""

from typing import NamedTuple

import numpy as np

from pm_shuffle.backend.elementary import log
from pm_shuffle.backend.jit import jit, lanewise
from pm_shuffle.cca.laws import lanes
from pm_shuffle.cca.laws.elimination import Circuit
from pm_shuffle.cca.laws.lanes import BATCH, times
from pm_shuffle.cca.laws.probit import answer_bounds, predict


class _Work(NamedTuple):
    """One batch. The last axis of each array is a record of `lanes`, or else the rows."""

    items: np.ndarray
    cells: np.ndarray
    lengths: np.ndarray
    slots: np.ndarray
    by_slots: np.ndarray
    scales: np.ndarray
    predictors: np.ndarray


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
    loadings, stages = circuit.loadings, circuit.stages
    n_rows, n_items, n_edges = len(answers), len(circuit.degree), len(circuit.edge_items)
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
    work = _Work(
        np.empty((n_items, lanes.ITEM)),
        np.empty((4 * n_edges, lanes.CELL)),
        np.empty((lanes.LENGTHS, 4 * BATCH)),
        np.empty((stages[-1, 1], BATCH)),
        np.empty((stages[-1, 1], BATCH)),
        np.empty((len(stages), BATCH)),
        np.empty((n_items, BATCH)),
    )
    batch_weights = np.empty(BATCH)
    for start in range(0, n_rows, BATCH):
        rows = slice(start, start + BATCH)
        codes, total = answers[rows], logp[rows]
        _describe_items(work, circuit, codes, latent[rows], slope, cutpoints, total)
        if n_edges:
            _fill_tables(work, circuit, dependence, len(total))
            _pass_messages(work, circuit, total)
        if not len(row_weights):
            continue
        weights = batch_weights[: len(total)]
        for t in range(len(total)):
            weights[t] = row_weights[start + t] if total[t] > -np.inf else 0.0
        if n_edges:
            _pass_back(work, circuit, len(total))
            _spread_tables(work, circuit, weights, by_dependence)
        _spread_items(work, circuit, codes, weights, by_cutpoints)
        _spread_predictors(work, loadings, latent[rows], slope, by_latent[rows], by_slope)
    return logp, by_latent, by_slope, by_cutpoints, by_dependence


@lanewise
def _describe_items(
    work: _Work,
    circuit: Circuit,
    codes: np.ndarray,
    latent: np.ndarray,
    slope: np.ndarray,
    cutpoints: np.ndarray,
    total: np.ndarray,
) -> None:
    """Fill in the items' records and slots, and start the total with their own terms."""
    count, total[:] = len(total), 0.0
    predict(circuit.loadings, slope, latent, work.predictors)
    for index in range(len(work.items)):
        item, predictor, epsilon = work.items[index], work.predictors[index], work.slots[1 + index]
        is_reversed = circuit.is_reversed[index]
        for t in range(count):
            lower, upper = answer_bounds(cutpoints, index, codes[t, index])
            # An impossible answer counts as none, so that the others stay numbers.
            if not lower < upper:
                lower, upper, total[t] = -np.inf, np.inf, -np.inf
            lower, upper = lower - predictor[t], upper - predictor[t]
            item[lanes.LOWER + t] = -upper if is_reversed else lower
            item[lanes.UPPER + t] = -lower if is_reversed else upper
        lanes.describe_item(item, circuit.degree[index], count)
        for t in range(count):
            total[t] += item[lanes.TERM + t] + 0 * predictor[t]  # which passes on a NaN
            epsilon[t] = 1 - item[lanes.RATIO + t]


@lanewise
def _occurs(circuit: Circuit, edge: int, cell: int) -> bool:
    """An item's only draw cannot lie below its answer."""
    first, second = circuit.edge_items[edge, 0], circuit.edge_items[edge, 1]
    return (cell & 2 > 0 or circuit.degree[first] > 1) and (
        cell & 1 > 0 or circuit.degree[second] > 1
    )


@lanewise
def _fill_tables(work: _Work, circuit: Circuit, dependence: np.ndarray, count: int) -> None:
    """Write each edge's table into the slots, and keep the derivatives of its logarithm."""
    for edge in range(len(dependence)):
        first, second = (
            work.items[circuit.edge_items[edge, 0]],
            work.items[circuit.edge_items[edge, 1]],
        )
        lanes.measure_edge(first, second, dependence[edge], work.lengths, count)
        for cell in range(4):
            record = work.cells[4 * edge + cell]
            slot, u_at, v_at = (
                work.slots[1 + len(work.items) + 4 * edge + cell],
                cell & 2 > 0,
                cell & 1 > 0,
            )
            if not _occurs(circuit, edge, cell):
                slot[:count] = 0.0
                continue
            lanes.fill_cell(record, work.lengths, u_at, v_at, dependence[edge], count)
            for t in range(count):
                u, v = first[lanes.RATIO + t], second[lanes.RATIO + t]
                weight = (1.0 if u_at else u) * (1.0 if v_at else v)
                slot[t] = times(weight, record[lanes.DENSITY + t])


@lanewise
def _spread_tables(
    work: _Work, circuit: Circuit, weights: np.ndarray, by_dependence: np.ndarray
) -> None:
    """Carry the derivatives in the edges' tables on to the items and to the dependence."""
    count = len(weights)
    for place in range(len(work.cells)):
        edge, cell, slot = place >> 2, place & 3, 1 + len(work.items) + place
        if not _occurs(circuit, edge, cell):
            continue
        record, share, value = work.cells[place], work.by_slots[slot], work.slots[slot]
        for t in range(count):
            share[t] = times(value[t], share[t])
        for end in range(2):
            item, by_ends = work.items[circuit.edge_items[edge, end]], record[lanes.BY_U1 :]
            by_ends = record[lanes.BY_V1 :] if end else by_ends
            lanes.pull_back_side(item, by_ends, share, cell & (2 >> end) > 0, count)
        total = 0.0
        for t in range(count):
            total += times(times(weights[t], share[t]), record[lanes.BY_THETA + t])
        by_dependence[edge] += total


@lanewise
def _spread_items(
    work: _Work, circuit: Circuit, codes: np.ndarray, weights: np.ndarray, by_cutpoints: np.ndarray
) -> None:
    """Add to the gradient in the cutpoints, and leave that in the predictors in their place."""
    count, n_cutpoints = len(weights), by_cutpoints.shape[1]
    for index in range(len(work.items)):
        item, by_predictor = work.items[index], work.predictors[index]
        if circuit.degree[index]:
            lanes.pull_back_item(item, circuit.degree[index], work.by_slots[1 + index], count)
        by_lower, by_upper, sign = item[lanes.LOWER :], item[lanes.UPPER :], 1.0
        if circuit.is_reversed[index]:
            by_lower, by_upper, sign = by_upper, by_lower, -1.0
        for t in range(count):
            below, above = (
                times(sign * weights[t], by_lower[t]),
                times(sign * weights[t], by_upper[t]),
            )
            # An infinite end has no derivative, so any cutpoint may take its zero.
            code = codes[t, index]
            by_cutpoints[index, np.uint32(min(max(code - 1, 0), n_cutpoints - 1))] += below
            by_cutpoints[index, np.uint32(min(max(code, 0), n_cutpoints - 1))] += above
            by_predictor[t] = -(below + above)


@lanewise
def _spread_predictors(
    work: _Work,
    loadings: np.ndarray,
    latent: np.ndarray,
    slope: np.ndarray,
    by_latent: np.ndarray,
    by_slope: np.ndarray,
) -> None:
    for at in range(len(slope)):
        by_predictor, factor = work.predictors[loadings[0, at]], np.uint32(loadings[1, at])
        total, own = 0.0, slope[at]
        for t in range(len(latent)):
            by_latent[t, factor] += by_predictor[t] * own
            total += by_predictor[t] * latent[t, factor]
        by_slope[at] += total


@lanewise
def _add_product(out: np.ndarray, first: np.ndarray, second: np.ndarray, count: int) -> None:
    for t in range(count):
        out[t] += first[t] * second[t]


@lanewise
def _pass_messages(work: _Work, circuit: Circuit, total: np.ndarray) -> None:
    """Run the circuit, and add the logarithm of its result to the total."""
    slots, products, stages, count = work.slots, circuit.products, circuit.stages, len(total)
    slots[0, :count], slots[stages[0, 1] :, :count] = 1.0, 0.0
    for stage in range(len(stages) - 1):
        end = stages[stage + 1, 0]
        for index in range(stages[stage, 0], end):
            out, a, b = products[index, 0], products[index, 1], products[index, 2]
            _add_product(slots[out], slots[a], slots[b], count)
        # A long chain of unlikely answers would underflow. The last entry, with every item
        # at its answer, is never zero and so sets the message's scale.
        for t in range(count):
            size, work.scales[stage, t] = slots[products[end - 1, 0], t], 1.0
            if not 1e-50 < size < 1e50:
                work.scales[stage, t] = 1 / size
                total[t] += log(size)
                for slot in range(stages[stage, 1], stages[stage + 1, 1]):
                    slots[slot, t] *= work.scales[stage, t]
    result = slots[-1]
    for t in range(count):
        total[t] += log(result[t])


@lanewise
def _pass_back(work: _Work, circuit: Circuit, count: int) -> None:
    """Find the derivative of the result's logarithm in every slot."""
    slots, by_slots, products, stages = work.slots, work.by_slots, circuit.products, circuit.stages
    by_slots[:, :count] = 0.0
    for t in range(count):
        by_slots[-1, t] = 1 / slots[-1, t]
    for stage in range(len(stages) - 2, -1, -1):
        for t in range(count):
            scale = work.scales[stage, t]
            if scale != 1.0:
                for slot in range(stages[stage, 1], stages[stage + 1, 1]):
                    by_slots[slot, t] *= scale
                    slots[slot, t] /= scale
        for index in range(stages[stage + 1, 0] - 1, stages[stage, 0] - 1, -1):
            out, a, b = products[index, 0], products[index, 1], products[index, 2]
            _add_product(by_slots[a], by_slots[out], slots[b], count)
            _add_product(by_slots[b], by_slots[out], slots[a], count)
