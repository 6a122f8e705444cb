# %% [markdown]
# # Mismatch or misfit?
#
# A model with a learned rate can explain any outlier as a wrong link. We fit three simulated files
# of 3,000 rows. Two are linked perfectly, but have heavier tails than the model allows.

# %%
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm

import pm_shuffle as pms

if __name__ == "__main__":  # on macOS and Windows, each chain imports this file
    QUICK = "--quick" in sys.argv
    rng, n = np.random.default_rng(7), 3000

    def simulate(case, x):
        if case == "clean, t errors":
            return 3 * x + rng.standard_t(3, n)
        if case == "clean, overdispersed":
            return rng.poisson(np.exp(2 + x) * rng.gamma(3, 1 / 3, n))
        order, moved = np.arange(n), rng.choice(n, n // 5, replace=False)
        order[moved] = np.roll(moved, 1)
        return rng.poisson(np.exp(2 + x))[order]

    x, models = rng.normal(size=n), {}
    for case in ("clean, overdispersed", "clean, t errors", "20% shuffled"):
        with pm.Model() as models[case]:
            perm = pms.HammingPermutation("perm", n, mismatch_rate=pm.Beta("rate", 1, 4))
            line, y = (
                pm.Normal("a", 0, 5) + pm.Normal("b", 0, 5) * x,
                pm.Data("data", simulate(case, x)),
            )
            if case == "clean, t errors":
                pm.Normal("y", line[perm], pm.HalfNormal("sigma", 5), observed=y)
            else:
                pm.Poisson("y", pm.math.exp(line)[perm], observed=y)

    _, ax = plt.subplots(figsize=(5.6, 4))
    for case, model in models.items():
        fit = pms.mcem(model, random_seed=1, progressbar=False)
        check = pms.check_misfit(fit, model)
        print(f"{case}: fitted rate {fit.params['rate']:.0%}. {str(check).split('. The')[0]}")
        ax.stairs(check.ranks, np.linspace(0, 1, 11), label=case, linewidth=2)
    ax.set(xlabel="rank of a displaced row's own covariates (1 is worst)", ylabel="share")
    ax.legend()

    # %% [markdown]
    # All three fits report mismatches. But a true mismatch owes nothing to its own covariates, so
    # their rank among other rows' is uniform. Outliers still resemble their own, and seldom rank
    # them worst.
    #
    # ## How often the check is right
    #
    # It reports misfit at the 1% level. These are the shares of new outcomes on which it does.

    # %%
    repeats, reported = 1 if QUICK else 40, {}
    for case, model in models.items():
        checks = []
        for seed in range(repeats):
            pm.set_data({"data": simulate(case, x)}, model=model)
            checks.append(
                pms.check_misfit(pms.mcem(model, random_seed=seed, progressbar=False), model)
            )
        reported[case] = np.mean([check.misfit for check in checks])
    pd.DataFrame({"misfit reported": reported, "files": repeats})
