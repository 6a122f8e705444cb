"""Silva's synthetic comparison of structure searches, and a check of the edge probabilities.

Twenty networks of 4 factors with 4 binary items each and 18 edges, at three sample sizes.
Run with --peers to add lavaan, or with --quick for a small version.
"""

import argparse

import numpy as np
import pandas as pd
from lavaan_search import lavaan_search
from questionnaire_designs import random_questionnaire, simulate
from report import print_table
from scipy.stats import wilcoxon
from structure_measures import METHODS, errors

import pm_shuffle as pms

SIZES = [1_000, 5_000, 10_000]
# The talk's wins of Algorithm 2 in 20 networks, with its p-values, at each size.
TALK = {
    ("slope MSE", "pairwise"): ["13 (0.22)", "17 (*)", "15 (*)"],
    ("slope MSE", "single_shot"): ["6 (0.25)", "15 (*)", "13 (0.06)"],
    ("missed", "pairwise"): ["11 (0.17)", "6 (0.82)", "6 (0.62)"],
    ("missed", "single_shot"): ["18 (*)", "14 (*)", "9 (0.22)"],
    ("false", "pairwise"): ["5 (0.28)", "15 (*)", "16 (*)"],
    ("false", "single_shot"): ["2 (*)", "16 (*)", "18 (*)"],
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
    shown = "*" if p_value < 0.05 else f"{p_value:.2f}"
    return f"{(mine < theirs).sum()}–{(mine > theirs).sum()} ({shown})"


def report(results, sizes):
    groups = results.groupby(["rows", "method"], sort=False)
    means = groups[["missed", "false"]].mean().map("{:.2f}".format)
    means["slope RMSE"] = np.sqrt(groups["slope MSE"].mean())
    means["median slope RMSE"] = np.sqrt(groups["slope MSE"].median())
    print_table("Errors for each network", means.reset_index())

    rows = []
    for (measure, rival), published in TALK.items():
        rows.append({"measure": measure, "against": rival})
        for n_rows in sizes:
            rows[-1][f"N = {n_rows:,}"] = wins(results, n_rows, measure, "latent", rival)
            rows[-1][f"talk, {n_rows:,}"] = published[SIZES.index(n_rows)]
    print_table("Wins–losses of Algorithm 2 (p-value; * is below 0.05)", rows)

    rivals = [name for name in ("latent", "lavaan") if name in set(results["method"])]
    rows = [
        {"measure": measure, "against": rival}
        | {f"N = {n:,}": wins(results, n, measure, "posterior", rival) for n in sizes}
        for measure in MEASURES
        for rival in rivals
    ]
    print_table("Wins–losses of the posterior method", rows)


def calibration(n_factors, size, n_edges, n_levels, n_rows, n_sets):
    """Return, for each range of probabilities: their mean, the share of true edges, the count."""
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
    row = {"items, levels, edges, rows": f"{n_factors * size}, {n_levels}, {n_edges}, {n_rows:,}"}
    for bounds, own in pairs.groupby(pd.cut(pairs["probability"], BINS), observed=False):
        shown = f"{own['probability'].mean():.3f} / {own['true'].mean():.3f} ({len(own):,})"
        row[f"{bounds.left:g} to {bounds.right:g}"] = shown if len(own) else "none"
    return row


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--peers", action="store_true")
    options = parser.parse_args(argv)
    sizes = SIZES[:1] if options.quick else SIZES
    report(compare(3 if options.quick else 20, sizes, options.peers), sizes)
    designs = [(*CALIBRATION[1][:-1], 3)] if options.quick else CALIBRATION
    rows = [calibration(*design) for design in designs]
    print_table("Mean probability / share of true edges (pairs)", rows)


if __name__ == "__main__":
    main()
