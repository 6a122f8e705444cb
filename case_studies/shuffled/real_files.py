"""`adjust` on real regressions whose outcomes we shuffle, beside the naive fit and two peers.

python case_studies/shuffled/real_files.py [--sets weak strong "held out"] [--shuffles 3] [--quick]

A fit's error is the root mean square gap between its slopes' fitted values and those of the clean
file's fit, over the spread of the latter. "Moment" is Chambers' corrected estimating equation.
"""

import argparse
import logging
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from real_regressions import SETS, load
from scipy.special import expit

import pm_shuffle as pms

sys.path.append(str(Path(__file__).parents[1]))
from report import print_table

PRIOR = 5.0  # each coefficient's standard deviation
MEANS = {"normal": lambda eta: eta, "poisson": np.exp, "logistic": expit}
VARIANCES = {"normal": np.ones_like, "poisson": lambda mu: mu, "logistic": lambda mu: mu - mu**2}


def moment(family, X, y, rate):
    """At a rate of 0, the plain fit. Where noise leaves no root nearby, one Newton step from it."""

    def newton(beta, share, steps):
        for _ in range(steps):
            mu = MEANS[family](X @ beta)
            slopes = X * VARIANCES[family](mu)[:, None]
            gap = X.T @ (y - (1 - share) * mu - share * mu.mean()) - beta / PRIOR**2
            bend = X.T @ ((1 - share) * slopes + share * slopes.mean(axis=0))
            step = np.linalg.solve(bend + np.eye(len(beta)) / PRIOR**2, gap)
            beta = beta + step / max(1, abs(step).max())
        return beta

    start, share = np.zeros(X.shape[1]), rate * len(y) / (len(y) - 1)
    start[0] = np.log(y.mean()) if family == "poisson" else 0
    plain = newton(start, 0, 25)
    root = newton(plain, share, 25)
    return root if np.std(X @ root) < 3 * np.std(X @ plain) else newton(plain, share, 1)


def regression(family, X, y, learned):
    with pm.Model() as model:
        rate = pm.Beta("rate", 1, 4) if learned else pm.Data("rate", 0.2)
        perm = pms.HammingPermutation("perm", len(y), mismatch_rate=rate)
        eta = (pm.Data("X", X) @ pm.Normal("beta", 0, PRIOR, shape=X.shape[1]))[perm]
        y = pm.Data("outcome", y)
        if family == "normal":
            pm.Normal("y", eta, pm.HalfNormal("sigma", 5), observed=y)
        elif family == "poisson":
            pm.Poisson("y", pm.math.exp(eta), observed=y)
        else:
            pm.Bernoulli("y", logit_p=eta, observed=y)
    return model


def shuffled(y, rate, rng):
    rows, y = rng.choice(len(y), round(rate * len(y)), replace=False), y.copy()
    y[rows] = y[np.roll(rows, 1)]
    return y


def study(name, shuffles, with_mcem, rng):
    family, X, clean = load(name)
    truth = moment(family, X, clean, 0)

    def error(beta):
        return np.std(X @ (beta - truth)) / np.std(X @ truth)

    def adjusted(model, X, y, rate):
        pm.set_data({"X": X, "outcome": y} | ({"rate": rate} if rate else {}), model=model)
        fit = pms.adjust(model, random_seed=rng, progressbar=False)
        low, high = fit.intervals["beta"]
        return error(fit.params["beta"]), np.mean(((low < truth) & (truth < high))[1:])

    for learned in (False, True):
        model = regression(family, X, clean, learned)
        for rate in [0] + [0.2] * shuffles if learned else [0.1, 0.2] * shuffles:
            y, told = shuffled(clean, rate, rng), None if learned else rate
            row = {"file": name, "learned": learned, "rate": rate}
            row["naive"] = error(moment(family, X, y, 0))
            row["moment"] = error(moment(family, X, y, rate))
            row["adjust"], row["covers clean"] = adjusted(model, X, y, told)
            if with_mcem and rate != 0.1:
                row["mcem"] = error(
                    pms.mcem(model, random_seed=rng, progressbar=False).params["beta"]
                )
            if rate:
                rows = rng.integers(len(y), size=len(y))
                y = shuffled(clean[rows], rate, rng)
                row["covers population"] = adjusted(model, X[rows], y, told)[1]
            yield row


def report(results):
    errors = [each for each in ("naive", "moment", "mcem", "adjust") if each in results]
    by_file = results.groupby(["set", "file", "learned", "rate"], sort=False)[errors].mean()
    for (learned, rate), table in by_file.groupby(level=["learned", "rate"]):
        title = f"{rate:.0%} shuffled, rate {'learned' if learned else 'given'}"
        table = table.droplevel(["learned", "rate"]).dropna(axis=1)
        print_table(title, table.reset_index())
        if rate:
            means = np.exp(np.log(table).groupby("set", sort=False).mean())
            means["worse than naive"] = (table["adjust"] > table["naive"]).groupby("set").sum()
            print_table(f"{title}: geometric means", means.reset_index())
    covers = results.groupby(["set", "learned"], sort=False)[["covers clean", "covers population"]]
    print_table("Slopes inside their 95% intervals", covers.mean().reset_index())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--sets", nargs="+", choices=list(SETS), default=list(SETS))
    parser.add_argument("--shuffles", type=int, default=3)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--mcem", action="store_true", help="fit by MCEM too, which is slow")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.ERROR)
    files = [(key, name) for key in options.sets for name in SETS[key]]
    files, shuffles = (files[:1], 1) if options.quick else (files, options.shuffles)
    rows, with_mcem = [], options.mcem or options.quick
    for key, name in files:
        rng = np.random.default_rng([options.seed, *name.encode()])
        rows += [{"set": key} | row for row in study(name, shuffles, with_mcem, rng)]
        print(name, file=sys.stderr)
    report(pd.DataFrame(rows))


if __name__ == "__main__":
    main()
