"""Simulated questionnaires that edges alone cannot describe: cross-loadings, and wording.

Both have 3 factors of 6 five-level items, loadings from U(0.55, 0.7), factor correlations of 0.3
and 1,000 rows. Run with --peers to add lavaan, or with --quick for a small version.
"""

import argparse
import sys
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[1]))

from questionnaires.lavaan_search import lavaan_search
from report import print_table

import pm_shuffle as pms

FACTORS = {f"f{k}": [f"q{k}{j}" for j in range(6)] for k in range(3)}
GRAPH, CORR, ROWS = pms.ItemGraph(FACTORS), 0.7 * np.eye(3) + 0.3, 1000
OWN = np.eye(3)[GRAPH.item_factor]
# Which of each factor's six items are keyed against it, and whether only those share a wording.
WORDINGS = {
    "all items, half keyed against": (3, False),
    "the half keyed against": (3, True),
    "the third keyed against": (2, True),
}


def answer(rng, loadings, wording=0.0, residuals=None):
    """Return the answers and the factors behind them."""
    latent = rng.multivariate_normal(np.zeros(3), CORR, ROWS)
    room = np.sqrt(1 - (loadings @ CORR * loadings).sum(axis=1) - wording**2)
    noise = rng.multivariate_normal(
        np.zeros(18), np.eye(18) if residuals is None else residuals, ROWS
    )
    responses = latent @ loadings.T + rng.normal(size=(ROWS, 1)) * wording + room * noise
    codes = np.digitize(responses + rng.uniform(-0.4, 0.4, 18), [-1.3, -0.5, 0.3, 1.1])
    return pd.DataFrame(codes + 1, columns=GRAPH.items), latent


def corr_error(corr):
    return np.abs(np.asarray(corr)[:3, :3] - CORR)[np.triu_indices(3, 1)].mean()


def mixed(seed, peers):
    """Three cross-loadings of 0.35, and four residual correlations of 0.3."""
    rng, residuals = np.random.default_rng(seed), np.eye(18)
    loadings, items = OWN * rng.uniform(0.55, 0.7, (18, 1)), rng.choice(18, 3, replace=False)
    factors = (GRAPH.item_factor[items] + rng.integers(1, 3, 3)) % 3
    pairs = rng.choice(list(combinations(range(18), 2)), 4, replace=False)
    loadings[items, factors], residuals[pairs, pairs[:, ::-1]] = 0.35, 0.3
    names = np.array(GRAPH.items)
    true = {
        *map(
            frozenset,
            [*names[pairs], *zip(names[items], np.array([*FACTORS])[factors], strict=True)],
        )
    }
    answers = answer(rng, loadings, residuals=residuals)[0]
    fit = pms.learn_structure(answers, FACTORS)
    found = {"learn_structure": (fit.graph, fit.corr)}
    if peers:
        peer = lavaan_search(answers, FACTORS, cross_loadings=True)
        found["lavaan"] = peer, peer.corr
    for method, (graph, corr) in found.items():
        added = {*map(frozenset, graph.edges + graph.cross_loadings)}
        counts = {"missed": len(true - added), "false": len(added - true)}
        yield {"method": method, **counts, "correlations' error": corr_error(corr)}


def worded(seed, n_against, only_those):
    """A wording factor of 0.45."""
    rng, against = np.random.default_rng(seed), np.arange(18) % 6 >= 6 - n_against
    loadings = OWN * (rng.uniform(0.55, 0.7, 18) * np.where(against, -1, 1))[:, None]
    answers, latent = answer(rng, loadings, 0.45 * (against | (not only_those)))
    for method, options in {"default": {}, "edges only": {"max_cross_loadings": 0}}.items():
        fit = pms.learn_structure(answers, FACTORS, **options)
        scores = fit.embed(answers)
        z = (scores[list(FACTORS)].to_numpy() - latent) / scores.filter(regex="^f._sd").to_numpy()
        yield {
            "search": method,
            "factor found": bool(fit.graph.uncorrelated),
            "loadings' error": np.abs(
                (fit.loadings.iloc[:, :3] - loadings).to_numpy()[OWN > 0]
            ).mean(),
            "correlations' error": corr_error(fit.corr),
            "90% covers": np.mean(np.abs(z) < 1.645),
        }


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--peers", action="store_true")
    options = parser.parse_args(argv)
    seeds = range(100, 101 if options.quick else 120)
    table = pd.DataFrame(row for seed in seeds for row in mixed(seed, options.peers))
    print_table(
        "Cross-loadings and edges", table.groupby("method", sort=False).mean().reset_index()
    )
    table = pd.DataFrame(
        {"wording on": name} | row
        for name, design in WORDINGS.items()
        for seed in seeds[:10]
        for row in worded(seed, *design)
    )
    print_table("Wording", table.groupby(["wording on", "search"], sort=False).mean().reset_index())


if __name__ == "__main__":
    main()
