"""Count right and wrong links on a table of Splink's candidate pairs with an `is_true` column.

python case_studies/shuffled/labelled_pairs.py PAIRS.csv

With --quick in place of a file, it runs on a few simulated pairs.

The last rows add an outcome, simulated along the true links as y = 3x + N(0, 1).
"""

import sys

import numpy as np
import pandas as pd
import pymc as pm

import pm_shuffle as pms

IDS = ["unique_id_l", "unique_id_r"]


def best_links(pairs, overlap, outcome, draws):
    left, right = (np.unique(pairs[each]) for each in IDS)
    scores = pms.link_scores(pairs, overlap=overlap, left_ids=left, right_ids=right)
    rng = np.random.default_rng(0)
    n, m = scores.scores.shape
    with pm.Model():
        match = pms.Matching("match", scores, stand_in=bool(outcome))
        if outcome:
            x = pd.Series(rng.normal(size=m), scores.right_ids)
            partner = pairs[pairs["is_true"]].set_index(IDS[0])[IDS[1]].reindex(scores.left_ids)
            true_x = np.where(partner.notna(), partner.map(x), rng.normal(size=n))
            slope, sigma = pm.Normal("slope", 0, 5), pm.HalfNormal("sigma", 5)
            y = rng.normal(3 * true_x)
            pm.Normal("y", (slope * x.to_numpy())[match], sigma, observed=y)
        trace = pms.sample(draws, tune=draws, chains=2, random_seed=1, quiet=True)
    return scores.links(trace).query("best")


def simulated_pairs(n=100):
    left = np.repeat(np.arange(n), 3)
    right = (left + np.tile([0, 1, 2], n)) % n
    weight = np.random.default_rng(0).normal(np.where(left == right, 3, -3), 3)
    columns = dict(zip(IDS, (left, right), strict=True))
    return pd.DataFrame(columns | {"match_weight": weight, "is_true": left == right})


def main(pairs, draws):
    top = pairs.loc[pairs.groupby(IDS[0])["match_weight"].idxmax()]
    links = {"each record's best positive score": top[top["match_weight"] > 0]}
    for outcome, overlap in [(0, None), (0, 0.95), (0, 0.99), (1, None), (1, 0.99)]:
        name = "the scores as they are" if overlap is None else f"`overlap={overlap}`"
        links[name + ", with the outcome" * outcome] = best_links(pairs, overlap, outcome, draws)
    print("| links from | right | wrong |\n|---|---|---|")
    for name, table in links.items():
        right = table[IDS].merge(pairs, on=IDS)["is_true"].sum()
        print(f"| {name} | {right:,} | {len(table) - right:,} |")


if __name__ == "__main__":
    if "--quick" in sys.argv:
        main(simulated_pairs(), 50)
    else:
        main(pd.read_csv(sys.argv[1]), 500)
