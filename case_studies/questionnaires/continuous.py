"""Continuous items: simulated ones, and Holzinger and Swineford's tests beside lavaan.

The second part takes the data and the maximum likelihood fit from R. --quick runs one simulated
data set, without R.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm

sys.path.insert(0, str(Path(__file__).parents[1]))

from lavaan_search import run_r
from report import print_table

import pm_shuffle as pms

TESTS = {"visual": ["x1", "x2", "x3"], "textual": ["x4", "x5", "x6"], "speed": ["x7", "x8", "x9"]}
SCRIPT = """
suppressMessages(library(lavaan))
write.csv(HolzingerSwineford1939, "scores.csv")
model <- "visual =~ x1 + x2 + x3; textual =~ x4 + x5 + x6; speed =~ x7 + x8 + x9"
cat(rowSums(lavInspect(cfa(model, HolzingerSwineford1939), "std")$lambda))
"""

ITEMS = [f"q{index}" for index in range(12)]
FACTORS = {f"f{at}": ITEMS[4 * at : 4 * at + 4] for at in range(3)}
LOADING, EDGES = np.tile([0.8, 0.7, 0.6, 0.5], 3), {("q1", "q6"), ("q7", "q10")}
FORMS = {
    "normal": lambda values: values,
    "log-normal": np.exp,
    "sliders that pile up at 0 and 100": lambda values: (60 + 40 * values).round().clip(0, 100),
    "half on five levels": lambda x: x.assign(**x[ITEMS[::2]].round().clip(-2, 2)),
}


def simulate(form, seed, n_rows=1000):
    """Return the answers, and the factors behind them."""
    rng, residual = np.random.default_rng(seed), pd.DataFrame(np.eye(12), ITEMS, ITEMS)
    for first, second in EDGES:
        residual.loc[first, second] = residual.loc[second, first] = 0.3
    latent = rng.multivariate_normal(np.zeros(3), 0.4 + 0.6 * np.eye(3), n_rows)
    noise = rng.multivariate_normal(np.zeros(12), residual, n_rows) * np.sqrt(1 - LOADING**2)
    return FORMS[form](pd.DataFrame(LOADING * latent.repeat(4, 1) + noise, columns=ITEMS)), latent


def measure(form, seed):
    answers, latent = simulate(form, seed)
    continuous = [item for item in ITEMS if answers[item].nunique() > 5]
    fit = pms.learn_structure(answers, FACTORS, continuous=continuous, progressbar=False)
    own, scores = (range(12), fit.graph.item_factor), fit.embed(answers).to_numpy()
    gap = fit.loadings.to_numpy()[own] - LOADING
    found = {*fit.graph.edges, *fit.graph.cross_loadings}
    return {
        "loading bias": gap.mean(),
        "loading error": np.abs(gap).mean(),
        "covered": np.mean(np.abs(gap) < 1.645 * fit.standard_errors["loadings"].to_numpy()[own]),
        "scores covered": np.mean(np.abs(scores[:, :3] - latent) < 1.645 * scores[:, -3:]),
        "false": len(found - EDGES),
        "missed": len(EDGES - found),
    }


def holzinger():
    with tempfile.TemporaryDirectory() as folder:
        peer = np.array(run_r(SCRIPT, folder).split(), float)
        scores = pd.read_csv(Path(folder, "scores.csv"))
    graph = pms.ItemGraph(TESTS, continuous=[f"x{index}" for index in range(1, 10)])
    with pms.cca_model(scores, graph):
        trace = pm.sample(500, tune=500, chains=2, cores=1, random_seed=0, progressbar=False)
    slope = trace.posterior["slope"].values.reshape(1000, -1)
    table = {
        "item": graph.items,
        "lavaan": peer,
        "fit_structure": pms.fit_structure(scores, graph).loadings.sum(axis=1).to_numpy(),
        "cca_model": (slope / np.hypot(1, slope)).mean(axis=0),
    }
    divergences = int(trace.sample_stats["diverging"].sum())
    print_table(f"Holzinger and Swineford's loadings ({divergences} divergences)", table)
    fit = pms.learn_structure(scores, graph, progressbar=False)
    print(f"\nEdges: {fit.graph.edges}")
    print_table("Cross-loadings", fit.cross_loadings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    seeds, forms = (range(1000, 1001), ["normal"]) if quick else (range(1000, 1020), FORMS)
    rows = [
        {"items": form, **pd.DataFrame([measure(form, seed) for seed in seeds]).mean()}
        for form in forms
    ]
    print_table("Simulated items; intervals are of 90%", rows)
    if not quick:
        holzinger()


if __name__ == "__main__":
    main()
