"""The joint law of two items, with the factors integrated out, and its derivatives.

Without a Frank edge the distribution function is bivariate normal. A Frank edge adds

    E[(C(a, b; θ) − a b) (u / a) (v / b)],   a = u^(1/h₁),  b = v^(1/h₂),

where u and v are the items' distribution functions given the factors, and h their degrees.
The integrand is smooth and vanishes in every tail, so the trapezoid rule converges
geometrically. Its step follows the slopes, θ and the factors' correlation.
"""

import math

import numpy as np

from pm_shuffle.backend.jit import jit
from pm_shuffle.cca.families.bivariate_normal import bivariate_normal_cdf, normal_cdf, normal_pdf
from pm_shuffle.cca.item_graph import ItemGraph

# The layers of a pair's grid. A cutpoint's layer holds, at (k, l), the derivative in the
# k-th cutpoint of the first item or in the l-th of the second.
VALUE, SLOPE_1, SLOPE_2, CUT_1, CUT_2, CORR, DEPENDENCE = range(7)

# Differences of a distribution function cannot resolve a smaller cell.
SMALLEST_CELL = 1e-11

# An item's slope, cutpoints, degree and sign.
Side = tuple[float, np.ndarray, int, int]

_RADIUS = 5.0
_SMALLEST_STEP = 0.02
_SMALLEST_THETA = 1e-4
_LARGEST_CORR = 0.999


def make_links(
    first: np.ndarray, second: np.ndarray, degree: np.ndarray, is_reversed: np.ndarray
) -> np.ndarray:
    """Describe pairs for `pair_cdfs`: a row of two items, two degrees and two signs each.

    ``degree`` and ``is_reversed`` have an entry per item. Degrees of zero stand for a normal
    pair, whose dependence is a correlation of residuals.
    """
    sign = np.where(is_reversed, -1, 1)
    columns = [first, second, degree[first], degree[second], sign[first], sign[second]]
    return np.column_stack(columns).astype(np.int64)


def edge_links(graph: ItemGraph) -> np.ndarray:
    """Describe a graph's edges for `pair_cdfs`, the earlier item first."""
    first, second = np.sort(graph.edge_items, axis=1).T
    return make_links(first, second, graph.degree * graph.edge_family.is_copula, graph.is_reversed)


def cells(grid: np.ndarray) -> np.ndarray:
    """Turn a distribution function on the last two axes into the masses of its cells."""
    return np.diff(np.diff(grid, axis=-1), axis=-2)


def corners(table: np.ndarray) -> np.ndarray:
    """Return the weights on a grid that equal the weights ``table`` on its cells."""
    return cells(np.pad(table, [(0, 0)] * (table.ndim - 2) + [(1, 1), (1, 1)]))


@jit
def pair_cdfs(
    links: np.ndarray,
    factor_corr: np.ndarray,
    dependence: np.ndarray,
    slope: np.ndarray,
    cutpoints: np.ndarray,
) -> np.ndarray:
    """Return P(Y₁ < k, Y₂ < l) for k, l = 0, …, K and its derivatives, for each pair.

    Each pair has a row of ``links``, the correlation of its two factors (1 if they are one), and
    an edge's parameter. The result's axes are the pair, the layer, k and l.
    """
    size = cutpoints.shape[1] + 2
    grids = np.zeros((len(links), 7, size, size))
    for pair in range(len(links)):
        i, j, degree1, degree2, sign1, sign2 = links[pair]
        grid, rho = grids[pair], factor_corr[pair]
        one, other = (
            (slope[i], cutpoints[i], degree1, sign1),
            (slope[j], cutpoints[j], degree2, sign2),
        )
        _add_normal(grid, one, other, rho, dependence[pair])
        if degree1 > 0:
            _add_frank(grid, one, other, rho, dependence[pair])
    return grids


@jit
def _add_normal(grid: np.ndarray, one: Side, other: Side, corr: float, dependence: float) -> None:
    (slope1, cuts1, degree, sign1), (slope2, cuts2, _, sign2) = one, other
    sign = sign1 * sign2 if degree == 0 else 0
    shrink1, shrink2 = 1 / math.sqrt(1 + slope1**2), 1 / math.sqrt(1 + slope2**2)
    rho = (slope1 * slope2 * corr + sign * dependence) * shrink1 * shrink2
    spread = math.sqrt(max((1 - rho) * (1 + rho), 1e-16))
    for k in range(len(cuts1) + 1):
        h1 = cuts1[k] * shrink1 if k < len(cuts1) else np.inf
        for m in range(len(cuts2) + 1):
            h2 = cuts2[m] * shrink2 if m < len(cuts2) else np.inf
            by_h1 = by_h2 = by_rho = pull1 = pull2 = 0.0
            if h1 != np.inf:
                given = (h2 - rho * h1) / spread
                by_h1 = normal_pdf(h1) * normal_cdf(given)
                by_rho = normal_pdf(h1) * normal_pdf(given) / spread
                pull1 = (by_h1 * h1 + by_rho * rho) * slope1 * shrink1**2
            if h2 != np.inf:
                by_h2 = normal_pdf(h2) * normal_cdf((h1 - rho * h2) / spread)
                pull2 = (by_h2 * h2 + by_rho * rho) * slope2 * shrink2**2
            finite = h1 != np.inf and h2 != np.inf
            value = bivariate_normal_cdf(h1, h2, rho) if finite else normal_cdf(min(h1, h2))
            by_covariance = by_rho * shrink1 * shrink2
            grid[VALUE, k + 1, m + 1] = value
            grid[SLOPE_1, k + 1, m + 1] = by_covariance * slope2 * corr - pull1
            grid[SLOPE_2, k + 1, m + 1] = by_covariance * slope1 * corr - pull2
            grid[CUT_1, k + 1, m + 1] = by_h1 * shrink1
            grid[CUT_2, k + 1, m + 1] = by_h2 * shrink2
            grid[CORR, k + 1, m + 1] = by_covariance * slope1 * slope2
            grid[DEPENDENCE, k + 1, m + 1] = by_covariance * sign


@jit
def _step(curvature: float) -> float:
    """Return a step from a fixed ladder, so that nodes stay put when parameters move a little."""
    return max(2.0 ** (-math.ceil(4 * math.log2(curvature)) / 8), _SMALLEST_STEP)


@jit
def _tabulate(side: Side, step: float, theta: float) -> tuple[np.ndarray, np.ndarray]:
    """Tabulate one item's share of the integrand at the nodes n·step, n = −half, …, half.

    Also return, for each cutpoint, the range of nodes outside which the integrand vanishes.
    """
    slope, cuts, degree, sign = side
    half = int(_RADIUS / step)
    table = np.empty((len(cuts), 7, 2 * half + 1))
    window = np.zeros((len(cuts), 2), dtype=np.int64)
    floor, power = math.exp(-theta), 1 / degree
    for k in range(len(cuts)):
        for node in range(2 * half + 1):
            z = sign * (cuts[k] - slope * (node - half) * step)
            if not abs(z) < _RADIUS:
                continue
            if window[k, 1] == 0:
                window[k, 0] = node
            window[k, 1] = node + 1
            u = normal_cdf(z)
            a = u if degree == 1 else math.sqrt(u) if degree == 2 else math.exp(power * math.log(u))
            decay, hazard = math.exp(-theta * a), normal_pdf(z) / u
            table[k, 0, node] = a
            table[k, 1, node] = u / a
            table[k, 2, node] = decay
            table[k, 3, node] = 1 - decay
            table[k, 4, node] = decay - floor
            # The derivatives in z of a, and of log(u / a).
            table[k, 5, node] = a * hazard * power
            table[k, 6, node] = hazard * (1 - power)
            if abs(theta) < 0.1:
                table[k, 3, node] = -math.expm1(-theta * a)
                table[k, 4, node] = floor * math.expm1(theta * (1 - a))
    return table, window


@jit
def _node_weights(step1: float, step2: float, rho: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the factors' mass at each node, and each row's range of nodes within the radius."""
    half1, half2 = int(_RADIUS / step1), int(_RADIUS / step2)
    weights = np.empty((2 * half1 + 1, 2 * half2 + 1))
    band = np.empty((2 * half1 + 1, 2), dtype=np.int64)
    room = 1 - rho * rho
    for row in range(2 * half1 + 1):
        x = (row - half1) * step1
        if rho == 1:
            band[row, 0], band[row, 1] = row, row + 1
            weights[row, row] = normal_pdf(x) * step1
            continue
        reach = math.sqrt(room * max(_RADIUS**2 - x * x, 0.0))
        start = max(math.ceil((rho * x - reach) / step2) + half2, 0)
        stop = min(math.floor((rho * x + reach) / step2) + half2 + 1, 2 * half2 + 1)
        band[row, 0], band[row, 1] = start, stop
        gap = (start - half2) * step2 - rho * x
        weight = math.exp(-(x * x + gap * gap / room) / 2) * step1 * step2
        weight /= 2 * math.pi * math.sqrt(room)
        # A normal density on an even grid follows from two multiplications a node.
        ratio = math.exp(-(gap + step2 / 2) * step2 / room)
        decay = math.exp(-step2 * step2 / room)
        for column in range(start, stop):
            weights[row, column] = weight
            weight *= ratio
            ratio *= decay
    return weights, band


@jit(fastmath={"contract", "reassoc", "arcp"})
def _add_frank(grid: np.ndarray, one: Side, other: Side, rho: float, theta: float) -> None:
    if not math.isfinite(one[0] + other[0] + rho + theta):
        grid[:] = np.nan
        return
    # Near zero the excess is linear in θ, and its formula is 0 / 0.
    linear = 1.0
    if abs(theta) < _SMALLEST_THETA:
        linear, theta = theta / _SMALLEST_THETA, _SMALLEST_THETA
    sharpness = 1.1 + theta * theta / 110
    if rho >= 1:
        rho, room = 1.0, np.inf
        step1 = step2 = _step(2 + 3 * sharpness * (one[0] ** 2 + other[0] ** 2))
    else:
        rho = min(max(rho, -_LARGEST_CORR), _LARGEST_CORR)
        room = 1 - rho * rho
        step1 = _step(0.65 / room + sharpness * one[0] ** 2)
        step2 = _step(0.65 / room + sharpness * other[0] ** 2)
    half1, half2 = int(_RADIUS / step1), int(_RADIUS / step2)
    table1, window1 = _tabulate(one, step1, theta)
    table2, window2 = _tabulate(other, step2, theta)
    weights, band = _node_weights(step1, step2, rho)
    floor, whole = math.exp(-theta), -math.expm1(-theta)
    sign1, sign2 = one[3], other[3]

    for k in range(len(table1)):
        for m in range(len(table2)):
            value = by_slope1 = by_slope2 = by_cut1 = by_cut2 = by_rho = by_theta = 0.0
            for row in range(window1[k, 0], window1[k, 1]):
                x1 = (row - half1) * step1
                a, decay_a, rise_a = table1[k, 0, row], table1[k, 2, row], table1[k, 3, row]
                for column in range(
                    max(window2[m, 0], band[row, 0]), min(window2[m, 1], band[row, 1])
                ):
                    x2 = (column - half2) * step2
                    b, rise_b = table2[m, 0, column], table2[m, 3, column]
                    inside = decay_a * rise_b + table2[m, 4, column]
                    inverse = 1 / inside
                    copula = -math.log(inside / whole) / theta
                    by_a = decay_a * rise_b * inverse
                    by_b = table2[m, 2, column] * rise_a * inverse
                    weight = weights[row, column] * table1[k, 1, row] * table2[m, 1, column]
                    excess = weight * (copula - a * b)
                    by_z1 = weight * (by_a - b) * table1[k, 5, row] + excess * table1[k, 6, row]
                    by_z2 = weight * (by_b - a) * table2[m, 5, column]
                    by_z2 += excess * table2[m, 6, column]
                    value += excess
                    by_cut1 += by_z1
                    by_cut2 += by_z2
                    by_slope1 -= by_z1 * x1
                    by_slope2 -= by_z2 * x2
                    by_rho += excess * (rho + (x1 - rho * x2) * (x2 - rho * x1) / room)
                    by_theta += weight * (
                        a * by_a + b * by_b - copula + floor / whole - floor * inverse
                    )
            sign = sign1 * sign2
            grid[VALUE, k + 1, m + 1] += linear * sign * value
            grid[SLOPE_1, k + 1, m + 1] += linear * sign2 * by_slope1
            grid[SLOPE_2, k + 1, m + 1] += linear * sign1 * by_slope2
            grid[CUT_1, k + 1, m + 1] += linear * sign2 * by_cut1
            grid[CUT_2, k + 1, m + 1] += linear * sign1 * by_cut2
            grid[CORR, k + 1, m + 1] += linear * sign * by_rho / room
            grid[DEPENDENCE, k + 1, m + 1] += sign * by_theta / theta
