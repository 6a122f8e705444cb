"""Silva's synthetic comparison of structure searches, and a check of the edge probabilities.

Twenty networks of 4 factors with 4 binary items each and 18 edges, at three sample sizes.
Run with --peers to add lavaan, or with --quick for a small version.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import wilcoxon

sys.path.insert(0, str(Path(__file__).parents[1]))

from questionnaires.designs import random_questionnaire, simulate
from questionnaires.lavaan_search import lavaan_search
from questionnaires.measures import METHODS, errors
from report import print_table

import pm_shuffle as pms

SIZES = [1_000, 5_000, 10_000]
# The talk's wins of Algorithm 2 in 20 networks, with its p-values, at each size.
TALK = {
    ("slope MSE", "pairwise"): [(13, "0.22"), (17, "< 0.05"), (15, "< 0.05")],
    ("slope MSE", "single_shot"): [(6, "0.25"), (15, "< 0.05"), (13, "0.06")],
    ("missed", "pairwise"): [(11, "0.17"), (6, "0.82"), (6, "0.62")],
    ("missed", "single_shot"): [(18, "< 0.05"), (14, "< 0.05"), (9, "0.22")],
    ("false", "pairwise"): [(5, "0.28"), (15, "< 0.05"), (16, "< 0.05")],
    ("false", "single_shot"): [(2, "< 0.05"), (16, "< 0.05"), (18, "< 0.05")],
}
MEASURES = ["slope MSE", "missed", "false"]
# Factors, items of each, edges, levels, rows, and data sets.
CALIBRATION = [
    (4, 4, 18, 2, 5_000, 50),
    (6, 4, 12, 2, 300, 50),
    (6, 4, 12, 5, 300, 50),
    (6, 4, 0, 2, 300, 50),
    (20, 5, 60, 2, 1_000, 10),
]
BINS = [0, 0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 1]


def compare(n_networks, sizes, peers):
    records = []
    for n_rows in sizes:
        for network in range(n_networks):
            truth, answers = simulate("18 edges", network, n_rows)
            found = {}
            for method in METHODS:
                fit = pms.learn_structure(answers, truth.graph.factors, method=method)
                # The talk compares each search's own estimates.
                slope = fit.slope if method == "posterior" else fit.search_slope
                found[method] = errors(truth, fit.graph.edges, slope)
            if peers:
                peer = lavaan_search(answers, truth.graph.factors)
                found["lavaan"] = errors(truth, peer.edges, peer.slope)
            records += [{"rows": n_rows, "method": name, **own} for name, own in found.items()]
    return pd.DataFrame(records)


def wins(results, n_rows, measure, method, rival):
    """Return wins and losses, with the p-value of Wilcoxon's two-sided signed rank test."""
    mine, theirs = (
        results[measure][(results["rows"] == n_rows) & (results["method"] == name)].to_numpy()
        for name in (method, rival)
    )
    p_value = wilcoxon(theirs - mine).pvalue if (mine != theirs).any() else 1.0
    shown = "< 0.05" if p_value < 0.05 else f"{p_value:.2f}"
    return {"wins": (mine < theirs).sum(), "losses": (mine > theirs).sum(), "p": shown}


def report(results, sizes):
    groups = results.groupby(["rows", "method"], sort=False)
    means = groups[["missed", "false"]].mean().map("{:.2f}".format)
    means["slope RMSE"] = np.sqrt(groups["slope MSE"].mean())
    means["median slope RMSE"] = np.sqrt(groups["slope MSE"].median())
    print_table("Errors for each network", means.reset_index())

    rows = []
    for (measure, rival), published in TALK.items():
        for n_rows in sizes:
            talk = dict(
                zip(["talk's wins", "talk's p"], published[SIZES.index(n_rows)], strict=True)
            )
            own = wins(results, n_rows, measure, "latent", rival)
            rows.append({"measure": measure, "against": rival, "rows": n_rows} | own | talk)
    print_table("Algorithm 2 against the talk's other searches", rows)

    rivals = [name for name in ("latent", "lavaan") if name in set(results["method"])]
    rows = [
        {"measure": measure, "against": rival, "rows": n}
        | wins(results, n, measure, "posterior", rival)
        for measure in MEASURES
        for rival in rivals
        for n in sizes
    ]
    print_table("Wins–losses of the posterior method", rows)


def calibration(n_factors, size, n_edges, n_levels, n_rows, n_sets):
    """Print, for each range of probabilities: their mean, the share of true edges, the count."""
    tables = []
    for seed in range(n_sets):
        rng = np.random.default_rng([seed, n_rows, n_levels])
        truth = random_questionnaire([size] * n_factors, n_edges, rng, n_levels)
        answers = truth.draw(n_rows, rng)[0]
        # The family does not change the probabilities, and this one is quicker to fit.
        pairs = pms.learn_structure(answers, truth.graph.factors, family="gaussian").pairs
        true = pd.MultiIndex.from_frame(pairs[["item_1", "item_2"]]).isin(truth.graph.edges)
        tables.append(pairs.assign(true=true))
    pairs = pd.concat(tables, ignore_index=True)
    groups = pairs.groupby(pd.cut(pairs["probability"], BINS).rename("range"), observed=True)
    table = groups.agg(pairs=("true", "size"), mean=("probability", "mean"), true=("true", "mean"))
    title = f"{n_factors * size} items of {n_levels} levels, {n_edges} edges, {n_rows:,} rows"
    print_table(title, table.reset_index().astype({"range": str}))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--peers", action="store_true")
    options = parser.parse_args(argv)
    sizes = SIZES[:1] if options.quick else SIZES
    report(compare(3 if options.quick else 20, sizes, options.peers), sizes)
    designs = [(*CALIBRATION[1][:-1], 3)] if options.quick else CALIBRATION
    for design in designs:
        calibration(*design)


if __name__ == "__main__":
    main()
