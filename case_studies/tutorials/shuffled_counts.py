# %% [markdown]
# # Counts shuffled within days or bands
#
# Twelve sites count events every two hours for ten days, and a sensor logs the temperature. The
# data are simulated, so that we know the truth: a slope of 0.8, and negative binomial counts with
# a dispersion of 10. Two things can go wrong with the time stamps:
#
# - only the date survives, so the counts of a site's day are in any order;
# - the clocks jitter, so a count is logged up to two slots from its place.

# %%
import sys

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm

import pm_shuffle as pms

if __name__ == "__main__":  # on macOS and Windows, each chain imports this file
    QUICK = "--quick" in sys.argv
    SAMPLE = {"draws": 100, "tune": 100, "chains": 1} if QUICK else {"draws": 1500, "chains": 4}
    SAMPLE |= {"random_seed": 1, "progressbar": False}

    rng = np.random.default_rng(2)
    log = pd.MultiIndex.from_product(
        [range(12), range(2 if QUICK else 10), range(12)], names=["site", "day", "slot"]
    ).to_frame(index=False)
    n, site = len(log), log["site"].to_numpy()
    temperature = np.sin(np.pi * log["slot"].to_numpy() / 6) + rng.normal(0, 0.7, n)
    rate = np.exp(rng.normal(2.5, 0.5, 12)[site] + 0.8 * temperature)
    counts = rng.poisson(rate * rng.gamma(10, 1 / 10, n))

    # %% [markdown]
    # ## One model, three pairings
    #
    # The model is hierarchical, with an effect for each site. Blocks are named by columns of the
    # table. A band knows only the order of the rows, so here a count can also cross midnight.

    # %%
    def fit(observed, prior=None):
        with pm.Model():
            sites = pm.Normal(
                "sites", pm.Normal("level", 2, 2), pm.HalfNormal("spread", 1), shape=12
            )
            mean = pm.math.exp(sites[site] + pm.Normal("slope", 0, 1) * temperature)
            if prior is not None:
                mean = mean[prior()]
            pm.NegativeBinomial(
                "y", mu=mean, alpha=pm.Gamma("dispersion", 2, 0.1), observed=observed
            )
            return pms.sample(**SAMPLE)

    by_day = pm.draw(pms.BlockPermutation.dist(log[["site", "day"]]), random_seed=rng)
    jitter = pm.draw(pms.BandedPermutation.dist(n, 2), random_seed=rng)
    traces = {
        "unshuffled": fit(counts),
        "days, naive": fit(counts[by_day]),
        "days, adjusted": fit(
            counts[by_day], lambda: pms.BlockPermutation("perm", log[["site", "day"]])
        ),
        "jitter, naive": fit(counts[jitter]),
        "jitter, adjusted": fit(counts[jitter], lambda: pms.BandedPermutation("perm", n, 2)),
    }
    shown = {"var_names": ["slope", "dispersion"], "round_to": 2}
    summaries = {
        name: az.summary(x, **shown)[["mean", "sd", "r_hat"]] for name, x in traces.items()
    }
    print(pd.DataFrame({name: each.stack() for name, each in summaries.items()}).T)

    # %% [markdown]
    # The naive fits shrink the slope and read the shuffle as overdispersion. The adjusted fits
    # recover both, with wider intervals than the unshuffled file allows. `pms.mcem` would refuse
    # this model, because maximising over group effects and their spread degenerates.
    #
    # ## The links
    #
    # The parameters are recovered far better than single links are.

    # %%
    for name, truth in (("days, adjusted", by_day), ("jitter, adjusted", jitter)):
        before, after = np.mean(truth == range(n)), np.mean(pms.best_match(traces[name]) == truth)
        print(f"{name}: {before:.0%} of links right as logged, {after:.0%} in the best match")
    pms.plot_links(traces["days, adjusted"])
