"""The model's definition in high precision, with no code shared with the package."""

from itertools import product

import mpmath as mp
import numpy as np

from pm_shuffle import ItemGraph


def frank(u, v, theta):
    if theta == 0:
        return u * v
    return -mp.log1p(mp.expm1(-theta * u) * mp.expm1(-theta * v) / mp.expm1(-theta)) / theta


def row_logp(graph, answers, latent, slope, cutpoints, dependence, digits=120):
    """Inclusion–exclusion over the corners of the answers' box."""
    with mp.workdps(digits):
        corners = []
        for item, code in enumerate(answers):
            predictor = mp.mpf(slope[item]) * mp.mpf(latent[graph.item_factor[item]])
            cdf = [0, *(mp.ncdf(mp.mpf(c) - predictor) for c in cutpoints[item]), 1]
            low, high = (0, 1) if code < 0 else (cdf[code], cdf[code + 1])
            if graph.is_reversed[item]:
                low, high = 1 - high, 1 - low
            power = mp.mpf(1) / max(int(graph.degree[item]), 1)
            ends = [(mp.mpf(high) ** power, 1), (mp.mpf(low) ** power, -1)]
            corners.append([end for end in ends if end[0] > 0])
        total = mp.mpf(0)
        for corner in product(*corners):
            term = mp.fprod(sign for _, sign in corner)
            term *= mp.fprod(corner[item][0] for item in np.flatnonzero(graph.degree == 0))
            for (i, j), theta in zip(graph.edge_items, dependence, strict=True):
                term *= frank(corner[i][0], corner[j][0], mp.mpf(theta))
            total += term
        return mp.log(total)


def row_gradient(graph, answers, *parameters):
    """Central differences of `row_logp`, with a step far below a double's precision."""
    gradients = []
    for which, parameter in enumerate(parameters):
        gradient = np.zeros(np.shape(parameter))
        for index in zip(*np.nonzero(np.isfinite(parameter)), strict=True):
            with mp.workdps(120):
                ends = []
                for step in (mp.mpf("1e-20"), mp.mpf("-1e-20")):
                    moved = [np.array(value, dtype=object) for value in parameters]
                    moved[which][index] += step
                    ends.append(row_logp(graph, answers, *moved))
                gradient[index] = (ends[0] - ends[1]) / mp.mpf("2e-20")
        gradients.append(gradient)
    return gradients


def numbered_graph(n_items, edges, reversed=(), n_factors=2):
    """A graph whose items are named q0, q1, …, from edges between their numbers."""
    names = np.array([f"q{index}" for index in range(n_items)])
    factors = {f"f{k}": items for k, items in enumerate(np.array_split(names, n_factors))}
    return ItemGraph(factors, [names[list(edge)] for edge in edges], names[list(reversed)])
