"""Effective draws per CPU second after tuning, beside the peers, and set-up times."""

import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm

sys.path.insert(0, str(Path(__file__).parents[1]))

from measuring import option_parser, timed_chain
from report import print_table
from shuffled_models import build

import pm_shuffle as pms

VARIANTS = [
    "X[perm] @ beta", "noise 0.1", "learned rate", "StudentT", "Poisson", "5 outcomes", "band",
    "sparse scores", "matching",
]  # fmt: skip
BESIDE_MIXTURES = [("learned rate", "rate"), ("logistic", "beta"), ("R² 0.3", "beta")]


def rates(sample, model, draws, seed, **options):
    """Effective draws per second of each parameter (a mean over entries), and of the count."""
    names = [each for each in ("beta", "sigma", "rate") if each in model.named_vars]
    trace, seconds = timed_chain(
        sample,
        draws,
        tune=min(draws, 500),
        model=model,
        random_seed=seed,
        var_names=names,
        **options,
    )
    stats = trace["sample_stats"]
    ess = {name: az.ess(trace, var_names=[name])[name].values for name in names}
    if "perm_mismatches" in stats:
        ess["count"] = az.ess(stats["perm_mismatches"].values.astype(float))
    return {name: float(np.minimum(each, draws).mean() / seconds) for name, each in ess.items()}


def comparisons(sizes, draws, seed, variants):
    @cache
    def measured(sample, case, n):
        model = build(case, n, seed)
        # Ours searches for its start. From afar, a peer's NUTS can end badly tuned.
        start = {} if "perm" in model.named_vars else {"beta": model.truth}
        return rates(sample, model, draws // 4 if n > 10**4 else draws, seed, initvals=start)

    def row(case, peer, n, of="beta"):
        ours, plain, theirs = (
            measured(sample, each, n)[of]
            for sample, each in ((pms.sample, case), (pm.sample, case), (pms.sample, peer))
        )
        labels = {"model": case, "against": peer, "rows": n, "of": of}
        return labels | {"pms.sample": ours, "pm.sample": plain, "theirs": theirs}

    middle = sizes[len(sizes) // 2]
    rows = [row("base", peer, n) for peer in ("pairing known", "mixture") for n in sizes]
    rows.append(row("base", "mixture", middle, "sigma"))
    if len(sizes) > 1:
        rows += [row(case, f"{case}, mixture", middle, of) for case, of in BESIDE_MIXTURES]
    if len(sizes) > 1 and variants:
        rows += [row("blocks of 4", "24 orders", middle)]
        rows += [row(case, "base", middle) for case in VARIANTS]
    if variants:
        # Blind swaps start where ours have converged. They mix so slowly that ArviZ overrates them.
        with build("base", middle, seed) as model:
            options = {"initvals": pms.mcem(random_seed=seed, progressbar=False).initvals}
            options["step"] = pms.PermutationStep(moves="blind")
            blind = rates(pm.sample, model, 5 * draws // 2, seed, **options)["count"]
        rows.append(
            row("base", "base", middle, "count") | {"against": "blind swaps", "theirs": blind}
        )
    return rows


def medians(rows):
    """Over the runs, each of which has its own data. Ratios are taken within a run."""
    table = pd.DataFrame(rows).eval("ratio = `pms.sample` / theirs\nplain = `pm.sample` / theirs")
    runs = table.groupby(["model", "against", "rows", "of"], sort=False)
    return runs.median().join(runs["ratio"].agg(["min", "max", "size"])).reset_index()


FIRST_DRAW = """
import os, pymc as pm
{imports}
import numpy as np
x = np.linspace(-2, 2, 1000)
with pm.Model():
    mean = pm.Normal("beta") * x
    pm.Normal("y", {mean}, pm.HalfNormal("sigma"), observed=3 * x + np.sin(99 * x))
    pm.sample(1, tune=1, chains=1, nuts_sampler="pymc", compute_convergence_checks=False)
print(sum(os.times()[:4]))
"""
FIRST_ANSWER = """
import os, numpy as np, pymc as pm
if {fits}:
    import pm_shuffle as pms
    X = np.random.default_rng(0).normal(size=(1000, 3))
    y = X.sum(axis=1) + np.sin(np.arange(1000))
    y[::5] = np.roll(y[::5], 1)
    with pm.Model():
        mean = X @ pm.Normal("beta", 0, 5, shape=3)
        perm = pms.HammingPermutation("perm", 1000, mismatch_rate=pm.Beta("rate", 41, 161))
        pm.Normal("y", mean[perm], pm.HalfNormal("sigma", 5), observed=y)
        pms.adjust(progressbar=False).summary()
print(sum(os.times()[:4]))
"""


def set_up_times():
    """CPU seconds from starting Python to a first result, with empty caches and then full ones."""
    shuffled = 'mean[pms.HammingPermutation("p", 1000, mismatch_rate=0.2)]'
    scripts = {
        "importing PyMC": FIRST_ANSWER.format(fits=False),
        "adjust": FIRST_ANSWER.format(fits=True),
        "a draw, no pairing": FIRST_DRAW.format(imports="", mean="mean"),
        "a draw": FIRST_DRAW.format(imports="import pm_shuffle as pms", mean=shuffled),
    }
    rows = [{"cache": "cold"}, {"cache": "warm"}]
    for name, script in scripts.items():
        with tempfile.TemporaryDirectory() as cache:
            env = os.environ | {
                "NUMBA_CACHE_DIR": cache,
                "PYTENSOR_FLAGS": f"base_compiledir={cache}",
            }
            for row in rows:
                run = subprocess.run(
                    [sys.executable, "-c", script], env=env, capture_output=True, check=True
                )
                row[name] = float(run.stdout.split()[-1])
    return rows


def main(argv=None):
    parser = option_parser(__doc__)
    parser.add_argument("--main", action="store_true", help="only against the two main peers")
    options = parser.parse_args(argv)
    sizes, draws = ([400], 50) if options.quick else ([10**3, 10**4, 10**5], 4000)
    rows = comparisons(sizes, draws, options.seed, not options.main)
    for run in range(1, 1 if options.quick else options.runs):
        rows += comparisons(sizes, draws, options.seed + run, False)
    print_table("Effective draws per CPU second", medians(rows), digits=2)
    if not options.quick and not options.main:
        print_table("CPU seconds to the first result", set_up_times(), digits=1)


if __name__ == "__main__":
    main()
