"""Simulated questionnaires with known parameters, shared by the studies and benchmarks.

Slopes are U(0.7, 1.5) and intercepts U(−0.8, 0.8). Factor correlations are g_k g_l with
g ~ U(0.4, 0.75). Edges are uniform over all pairs of items, with θ ~ U(10, 15).
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pm_shuffle.cca.families.correlation import draw_correlated
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.laws.draws import draw_answers

# The number of items of each factor, of edges, and of rows.
DESIGNS = {
    "18 edges": ([4] * 4, 18, 5_000),
    "6 edges": ([4] * 4, 6, 5_000),
    "no edges": ([4] * 4, 0, 5_000),
    "large": ([6] * 5 + [5] * 4, 40, 100_000),
}


@dataclass(frozen=True)
class Questionnaire:
    """True parameters. Binary items have one cutpoint, which is minus the intercept."""

    graph: ItemGraph
    corr: np.ndarray
    slope: np.ndarray
    cutpoints: np.ndarray
    dependence: np.ndarray

    @property
    def intercept(self):
        return -self.cutpoints[:, 0]

    def draw(self, n_rows, seed):
        """Return a table of answers, coded from 0, and the factors behind it."""
        rng, graph = np.random.default_rng(seed), self.graph
        latent = draw_correlated(rng, n_rows, self.corr)
        codes = draw_answers(rng, graph, latent, self.slope, self.cutpoints, self.dependence)
        return pd.DataFrame(codes, columns=graph.items), latent


def random_questionnaire(sizes, n_edges, seed, n_categories=2):
    """Draw a graph and its parameters. ``sizes`` holds the number of items of each factor."""
    rng = np.random.default_rng(seed)
    items = [f"q{index + 1}" for index in range(sum(sizes))]
    groups = np.split(items, np.cumsum(sizes)[:-1])
    pairs = np.transpose(np.triu_indices(len(items), 1))
    chosen = pairs[np.sort(rng.choice(len(pairs), n_edges, replace=False))]
    graph = ItemGraph(
        {f"f{index + 1}": group for index, group in enumerate(groups)},
        [(items[first], items[second]) for first, second in chosen],
    )
    general = rng.uniform(0.4, 0.75, len(sizes))
    corr = np.outer(general, general)
    np.fill_diagonal(corr, 1)
    slope = rng.uniform(0.7, 1.5, len(items))
    steps = np.linspace(-2, 2, n_categories + 1)[1:-1]
    cutpoints = steps - rng.uniform(-0.8, 0.8, (len(items), 1))
    return Questionnaire(graph, corr, slope, cutpoints, rng.uniform(10, 15, n_edges))


def simulate(design, seed, n_rows=None):
    """Return the truth and the answers of one data set from a design in `DESIGNS`."""
    sizes, n_edges, default_rows = DESIGNS[design]
    rng = np.random.default_rng(seed)
    truth = random_questionnaire(sizes, n_edges, rng)
    return truth, truth.draw(n_rows or default_rows, rng)[0]
