# %% [markdown]
# # From linker scores to a regression
#
# A survey of 1,500 people is linked to a register of 1,800, in which 90% of them appear. A linker
# has scored the candidate pairs. We simulate its output in Splink's columns, with its usual
# weakness: some true pairs score no better than their rivals.

# %%
import sys

import numpy as np
import pandas as pd
import pymc as pm

import pm_shuffle as pms

if __name__ == "__main__":  # on macOS and Windows, each chain imports this file
    QUICK = "--quick" in sys.argv
    SAMPLE = {"draws": 100, "tune": 100, "cores": 2} if QUICK else {"draws": 1000, "chains": 4}
    SAMPLE |= {"random_seed": 1, "progressbar": False}

    rng, n, m = np.random.default_rng(3), 1500, 1800
    register = pd.DataFrame({"x": rng.normal(size=m)}, [f"R{k}" for k in range(m)])
    partner = np.where(rng.random(n) < 0.9, rng.permutation(m)[:n], m)
    true_x = np.where(partner < m, np.append(register["x"], 0)[partner], rng.normal(size=n))
    survey = pd.DataFrame({"y": 1 + 2 * true_x + rng.normal(size=n)}, [f"S{k}" for k in range(n)])

    candidates = np.column_stack([partner, rng.integers(m, size=(n, 5))])
    pairs = pd.DataFrame({"row": np.repeat(range(n), 6), "column": candidates.ravel()})
    pairs = pairs[pairs["column"] < m].drop_duplicates()
    is_true = (partner[pairs["row"]] == pairs["column"]).to_numpy()
    pairs = pd.DataFrame(
        {
            "unique_id_l": survey.index[pairs["row"]],
            "unique_id_r": register.index[pairs["column"]],
            "match_weight": rng.normal(np.where(is_true, 2, -2) - 1.7, 2) / np.log(2),
        }
    )
    true_links = set(zip(pairs["unique_id_l"][is_true], pairs["unique_id_r"][is_true], strict=True))
    pairs.head(3)

    # %% [markdown]
    # ## Scores
    #
    # `link_scores` numbers the records, and converts the weights. Giving it each file's ids keeps
    # the files' own order. `overlap` replaces the linker's prior with what we know.

    # %%
    scores = pms.link_scores(pairs, left_ids=survey.index, right_ids=register.index, overlap=0.9)
    with pm.Model():
        pms.Matching("match", scores)
        scores_alone = pms.sample(**SAMPLE)

    # %% [markdown]
    # ## The outcome model
    #
    # An unmatched person's covariate is unknown. With `stand_in=True`, such a row takes that of a
    # random record of the register, so the model needs no special case for it.

    # %%
    x = register["x"].to_numpy()
    with pm.Model():
        intercept, slope = pm.Normal("intercept", 0, 5), pm.Normal("slope", 0, 5)
        sigma = pm.HalfNormal("sigma", 5)
        match = pms.Matching("match", scores, stand_in=True)
        pm.Normal("y", (intercept + slope * x)[match], sigma, observed=survey["y"])
        idata = pms.sample(**SAMPLE)

    links = scores.links(idata)
    links.head(5).round(3)

    # %% [markdown]
    # ## What the outcome model adds
    #
    # We count the right and wrong links, and fit the line (true slope 2) to each set of links. The
    # last set was chosen partly for fitting the outcome, so a plain fit to it understates the
    # uncertainty. The posterior of the slope is the right summary.

    # %%
    best_score = pairs.loc[pairs.groupby("unique_id_l")["match_weight"].idxmax()]
    chosen = {
        "each record's best score": best_score,
        "one to one, scores alone": scores.links(scores_alone).query("best"),
        "with the outcome model": links.query("best"),
    }
    for name, table in chosen.items():
        left, right = table["unique_id_l"], table["unique_id_r"]
        good = sum(pair in true_links for pair in zip(left, right, strict=True))
        line = np.polyfit(register.loc[right, "x"], survey.loc[left, "y"], 1)
        print(f"{name:26}{good:5} right{len(table) - good:5} wrong   slope {line[0]:.2f}")
    drawn = idata["posterior"]["slope"]
    print(f"Posterior slope: {float(drawn.mean()):.2f} ± {float(drawn.std()):.2f}")
    pms.plot_links(idata)

    # %% [markdown]
    # ## Relinked copies, for other software
    #
    # Each copy joins the files by one draw. Analyse each, and pool by Rubin's rules. The copies
    # hold the ids and the columns that the outcome model used; an unmatched row has no covariates.

    # %%
    copies = [each.dropna() for each in scores.relink(idata, survey, register, copies=20)]
    fits = [np.polyfit(each["x"], each["y"], 1, cov=True) for each in copies]
    slopes, variances = np.array([(line[0], covariance[0, 0]) for line, covariance in fits]).T
    error = np.sqrt(variances.mean() + (1 + 1 / 20) * slopes.var(ddof=1))
    print(f"Pooled slope: {slopes.mean():.2f} ± {error:.2f}")
    copies[0].head(3).round(2)
