"""How often MCEM's 95% intervals cover the truth, with 500 rows and the rate learned.

python case_studies/shuffled/mcem_coverage.py [--replications 200] [--quick]
"""

import argparse

import numpy as np
import pandas as pd
import pymc as pm

import pm_shuffle as pms

N, RATE = 500, 0.2
CASES = {
    "linear": np.array([1.0, -2.0, 2.0]),
    "Poisson": np.array([1.0, -0.7, 0.7]),
    "linear, blocks of 10": np.array([1.0, -2.0, 2.0]),
}


def cover(case, replications):
    rng, beta = np.random.default_rng(0), CASES[case]
    X = np.column_stack([np.ones(N), rng.normal(size=(N, 2))])
    blocks = np.arange(N) // (10 if "blocks" in case else N)
    truth = {"beta": beta, "rate": RATE} | ({} if case == "Poisson" else {"sigma": 1.0})
    with pm.Model() as model:
        perm = pms.HammingPermutation("perm", blocks=blocks, mismatch_rate=pm.Uniform("rate"))
        line, y = X @ pm.Flat("beta", shape=3), pm.Data("data", np.zeros(N))
        if case == "Poisson":
            pm.Poisson("y", pm.math.exp(line)[perm], observed=y)
        else:
            pm.Normal("y", line[perm], pm.HalfFlat("sigma"), observed=y)
    shuffles = pms.HammingPermutation.dist(blocks=blocks, mismatch_rate=RATE, size=replications)
    rows = []
    for seed, pairing in enumerate(pm.draw(shuffles, random_seed=rng)):
        mean = (X @ beta)[pairing]
        outcome = rng.poisson(np.exp(mean)) if case == "Poisson" else rng.normal(mean)
        pm.set_data({"data": outcome}, model=model)
        fit = pms.mcem(model, random_seed=seed, progressbar=False)
        errors = {name: abs(fit.params[name] - truth[name]) for name in truth}
        covered = {name: np.mean(errors[name] < 1.96 * fit.standard_errors[name]) for name in truth}
        rows.append(covered | {"converged": fit.converged})
    return pd.DataFrame(rows).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replications", type=int, default=200)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    cases, count = (["linear"], 2) if options.quick else (CASES, options.replications)
    print(pd.DataFrame({case: cover(case, count) for case in cases}).T.round(3))
