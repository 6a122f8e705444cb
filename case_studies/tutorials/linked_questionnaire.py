# %% [markdown]
# # A questionnaire linked to a register
#
# Six yes-or-no items measure job satisfaction, and two of them share their wording. Pay comes from
# a register, and a quarter of the links are wrong. We want the effect of pay on the factor. The
# data are simulated, with an effect of 1.5 residual standard deviations.

# %%
import sys

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm

import pm_shuffle as pms

if __name__ == "__main__":  # on macOS and Windows, each chain imports this file
    QUICK = "--quick" in sys.argv
    SAMPLE = {"draws": 50, "tune": 50, "chains": 1} if QUICK else {"draws": 1000, "chains": 2}
    rng, n = np.random.default_rng(6), 100 if QUICK else 500

    graph = pms.ItemGraph({"satisfaction": [f"q{k}" for k in range(1, 7)]}, edges=[("q1", "q2")])
    pay = rng.normal(size=n)
    truth = pm.draw(pms.HammingPermutation.dist(n, mismatch_rate=0.25), random_seed=rng)
    law = pms.StructuredCCA.dist(
        graph,
        latent=(1.5 * pay[truth] + rng.normal(size=n))[:, None],
        slope=np.full(6, 0.8),
        intercept=np.linspace(-1, 1, 6),
        dependence=[6.0],
    )
    answers = pd.DataFrame(pm.draw(law, random_seed=rng), columns=graph.items)

    # %% [markdown]
    # ## Both halves in one model
    #
    # `latent` is any tensor, so the factor is a regression on the linked pay, plus each
    # respondent's own part. That part stays with the answers, and only the register's rows move.
    # The step reads the score of a pair from `StructuredCCA` as it does from any other likelihood.

    # %%
    def fit(linked_pay):
        with pm.Model(coords=graph.coords):
            factor = pm.Normal("effect", 0, 2) * linked_pay() + pm.Normal("own", shape=n)
            pms.StructuredCCA(
                "answers",
                graph,
                latent=factor[:, None],
                slope=pm.LogNormal("slope", 0, 0.5, shape=6),
                intercept=pm.Normal("intercept", 0, 1, shape=6),
                dependence=pm.Normal("dependence", 0, 5, shape=1),
                observed=answers,
            )
            return pms.sample(random_seed=1, progressbar=False, **SAMPLE)

    def adjusted_pay():
        rate = pm.Beta("rate", 5, 15)
        return pm.Data("pay", pay)[pms.HammingPermutation("perm", n, mismatch_rate=rate)]

    traces = {"adjusted": fit(adjusted_pay)}
    if not QUICK:
        traces |= {"naive": fit(lambda: pay), "pairing known": fit(lambda: pay[truth])}
    summaries = {
        name: az.summary(x, var_names=["effect"], round_to=2) for name, x in traces.items()
    }
    pd.concat(summaries).droplevel(1)[["mean", "sd", "ess_bulk", "r_hat"]]

    # %% [markdown]
    # The naive fit reads wrong links as a weaker effect. The adjusted one recovers it, and pays
    # with a wider interval and slower mixing: a wrong link and an unusual respondent look much
    # alike.

    # %%
    residuals = (answers.sum(axis=1) - 3) / 2 - pay
    pms.plot_mismatch(traces["adjusted"], residuals)
