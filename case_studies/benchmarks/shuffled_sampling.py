"""Effective draws per CPU second of pm.sample after tuning, beside the peers, and set-up times."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm

sys.path.insert(0, str(Path(__file__).parents[1]))

from report import print_table
from shuffled_models import build

import pm_shuffle as pms

VARIANTS = [
    "X[perm] @ beta", "noise 0.1", "learned rate", "StudentT", "Poisson", "5 outcomes", "band",
    "sparse scores", "matching",
]  # fmt: skip


def rates(model, draws, seed, **options):
    """Effective draws per second of beta (the mean over its entries), and of the mismatch count."""
    stamps = []
    trace = pm.sample(
        draws, tune=min(draws, 1000), chains=1, model=model, random_seed=seed, var_names=["beta"],
        nuts_sampler="pymc", quiet=True, compute_convergence_checks=False,
        callback=lambda trace, draw: stamps.append(time.process_time()), **options,
    )  # fmt: skip
    seconds, stats = stamps[-1] - stamps[-draws - 1], trace["sample_stats"]
    ess = {"beta": az.ess(trace, var_names=["beta"])["beta"].values}
    if "perm_mismatches" in stats:
        ess["count"] = az.ess(stats["perm_mismatches"].values.astype(float))
    return {name: float(np.minimum(each, draws).mean() / seconds) for name, each in ess.items()}


def comparisons(sizes, draws, seed):
    known = {}

    def row(case, peer, n):
        for each in {(case, n), (peer, n)} - set(known):
            model = build(*each, seed)
            # Ours searches for its start. From afar, a peer's NUTS can end badly tuned.
            start = {} if "perm" in model.named_vars else {"beta": model.truth, "sigma": 1.0}
            known[each] = rates(model, draws // 4 if n > 10**4 else draws, seed, initvals=start)
        ours, theirs = known[case, n]["beta"], known[peer, n]["beta"]
        return {"model": case, "against": peer, "rows": n, "ours": ours, "theirs": theirs}

    middle = sizes[len(sizes) // 2]
    rows = [row("base", peer, n) for peer in ("pairing known", "mixture") for n in sizes]
    if len(sizes) > 1:
        rows += [row("blocks of 4", "24 orders", middle)]
        rows += [row(case, "base", middle) for case in VARIANTS]
    # Blind swaps start where ours have converged. They mix so slowly that ArviZ overrates them.
    with build("base", middle, seed) as model:
        start = pms.mcem(random_seed=seed, progressbar=False).initvals
        blind = rates(
            model, 5 * draws // 2, seed, step=pms.PermutationStep(moves="blind"), initvals=start
        )
    counts = {"ours": known["base", middle]["count"], "theirs": blind["count"]}
    rows.append(
        {"model": "base, mismatch count", "against": "blind swaps", "rows": middle} | counts
    )
    return [each | {"ratio": each["ours"] / each["theirs"]} for each in rows]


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


def set_up_times():
    """CPU seconds from starting Python to a first draw, with empty caches and then full ones."""
    shuffled = 'mean[pms.HammingPermutation("p", 1000, mismatch_rate=0.2)]'
    scripts = {
        "no pairing": FIRST_DRAW.format(imports="", mean="mean"),
        "with pm_shuffle": FIRST_DRAW.format(imports="import pm_shuffle as pms", mean=shuffled),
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
    return [row | {"added": row["with pm_shuffle"] - row["no pairing"]} for row in rows]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    options, _ = parser.parse_known_args(argv)
    sizes, draws = ([400], 50) if options.quick else ([10**3, 10**4, 10**5], 4000)
    print_table("Effective draws per CPU second", comparisons(sizes, draws, options.seed), digits=2)
    if not options.quick:
        print_table("CPU seconds to the first draw", set_up_times(), digits=1)


if __name__ == "__main__":
    main()
