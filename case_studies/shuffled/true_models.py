"""What `adjust` costs where the outcome model is true, beside `mcem`, which relies on it.

python case_studies/shuffled/true_models.py [--replications 20] [--quick]

Files have 1,000 rows, of which 20% are expected to be displaced.
"""

import argparse
import logging
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from real_files import MEANS, regression

import pm_shuffle as pms

sys.path.append(str(Path(__file__).parents[1]))
from report import print_table

N = 1000
CASES = {  # the family, the number of slopes, and their length
    "normal, R² 0.99": ("normal", 5, 10),
    "normal, R² 0.9": ("normal", 5, 3),
    "normal, R² 0.9, one slope": ("normal", 1, 3),
    "normal, R² 0.3": ("normal", 5, 0.65),
    "Poisson": ("poisson", 5, 1),
    "logistic": ("logistic", 5, 2),
}


def simulate(family, beta, rng):
    X = np.column_stack([np.ones(N), rng.normal(size=(N, len(beta) - 1))])
    mean = MEANS[family](X @ beta)
    draw = {"normal": rng.normal, "poisson": rng.poisson, "logistic": lambda p: rng.binomial(1, p)}
    prior = pms.HammingPermutation.dist(N, mismatch_rate=0.2)
    return X, draw[family](mean)[pm.draw(prior, random_seed=rng, mode="FAST_COMPILE")]


def compare(case, learned, replications):
    (family, count, length), rng, rows = CASES[case], np.random.default_rng(0), []
    beta = np.append(0.5, np.full(count, length / np.sqrt(count)))
    model = regression(family, *simulate(family, beta, rng), learned)
    for _ in range(replications):
        pm.set_data(dict(zip(["X", "outcome"], simulate(family, beta, rng), strict=True)), model)
        ours = pms.adjust(model, random_seed=rng, progressbar=False)
        exact = pms.mcem(model, random_seed=rng, tolerance=0.1, progressbar=False)
        low, high = (each[1:] for each in ours.intervals["beta"])
        rows.append(
            {
                "adjust": np.linalg.norm((ours.params["beta"] - beta)[1:]) / length,
                "mcem": np.linalg.norm((exact.params["beta"] - beta)[1:]) / length,
                "width ratio": np.mean((high - low) / (3.92 * exact.standard_errors["beta"][1:])),
                "coverage": np.mean((low < beta[1:]) & (beta[1:] < high)),
                "false alarms": any("model-free" in each for each in exact.problems),
            }
        )
    means = pd.DataFrame(rows).mean()
    labels = {"model": case, "rate": "learned" if learned else "given"}
    return labels | {"error ratio": means["adjust"] / means["mcem"], **means}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--replications", type=int, default=20)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.ERROR)
    cases, count = (list(CASES)[:1], 1) if options.quick else (CASES, options.replications)
    rows = [compare(case, learned, count) for case in cases for learned in (False, True)]
    print_table("True models", rows)
