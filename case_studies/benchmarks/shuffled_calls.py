"""CPU time and peak memory of the priors, MCEM, the results and the plots, as files grow.

With --large, also pms.sample on a million rows and MCEM on ten million.
"""

import argparse
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm

sys.path.insert(0, str(Path(__file__).parents[1]))

from measuring import in_new_process, peak_megabytes, timed
from shuffled_models import build
from structure_measures import print_table

import pm_shuffle as pms
from pm_shuffle.permutation.traces import from_groups, groups_of

PRIORS = ["base", "rate by row", "blocks of 4", "band", "sparse scores", "matching"]


def prior_costs(case, sizes, seed):
    rows = []
    for n in [400, *sizes]:  # the first compiles
        model, building = timed(build, case, n, seed)
        point, prior = model.initial_point(), model["perm"]
        point["beta"], point["sigma_log__"] = model.truth, np.array(0.0)
        logp = model.compile_logp([prior], mode="FAST_COMPILE")
        row = {"prior": case, "rows": n, "simulate and build s": building}
        row["draw s"] = timed(pm.draw, prior, mode="FAST_COMPILE")[1]
        row["logp ms"] = 1e3 * timed(logp, point)[1]
        tracemalloc.start()
        step = pms.PermutationStep(model=model, start=False, memory_warning=False, rng=seed)
        for _ in range(8):
            point = step.step(point)[0]
        row["step MB"] = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        step.stop_tuning()
        row["sweep ms"] = 1e3 * np.median([timed(step.step, point)[1] for _ in range(5)])
        rows.append(row)
    return rows[1:]


def mcem_costs(case, n, seed, calls):
    model = build(case, n, seed)
    runs = [timed(pms.mcem, model, random_seed=k, progressbar=False) for k in range(calls)]
    fit, later = runs[-1][0], [seconds for _, seconds in runs[1:]]
    return {
        "model": case,
        "rows": n,
        "first call s": runs[0][1],
        "later call s": np.median(later) if later else "",
        "converged": all(each.converged for each, _ in runs),
        "largest error in s.e.": abs(
            (fit.params["beta"] - model.truth) / fit.standard_errors["beta"]
        ).max(),
        "peak MB": peak_megabytes(),
    }


def result_costs(n, draws, chains, seed):
    model, rows = build("learned rate", n, seed), []

    def measure(name, call):
        result, seconds = timed(call)
        rows.append({"call": name, "rows": n, "CPU s": seconds, "peak MB so far": peak_megabytes()})
        return result

    def thinned(most):
        draw = slice(None, None, max(1, draws * chains // most))
        return from_groups(
            {k: x.isel(draw=draw, missing_dims="ignore") for k, x in groups_of(trace).items()}
        )

    def drawn(plot, *args):
        plot(*args)
        plt.gcf().canvas.draw()
        plt.close()

    options = {"tune": draws, "chains": chains, "cores": 1, "random_seed": seed, "quiet": True}
    name = f"sample, {chains} chains of {draws} + {draws}"
    trace = measure(name, lambda: pms.sample(draws, model=model, **options))
    report = measure("diagnose", lambda: pms.diagnose(trace))
    print(f"{n:,} rows: largest R-hat {report.table['r_hat'].max():.3f}")
    for function in (pms.match_probabilities, pms.mismatch_probabilities, pms.best_match):
        measure(function.__name__, partial(function, trace))
    file = pd.DataFrame({"x": np.arange(n)})
    measure("relink, 5 copies", lambda: pms.relink(trace, file, file))
    measure("check_misfit", lambda: pms.check_misfit(trace, model))
    predict = partial(pm.sample_posterior_predictive, var_names=["y"], progressbar=False)
    measure("posterior predictive, 20 draws", lambda: predict(thinned(20), model))
    if n <= 1000:
        log_likelihood = partial(pms.compute_log_likelihood, progressbar=False)
        measure("compute_log_likelihood, 20 draws", lambda: log_likelihood(thinned(20), model))
    measure("plot_links", lambda: drawn(pms.plot_links, trace))
    measure("plot_mismatch", lambda: drawn(pms.plot_mismatch, trace, np.arange(n)))
    measure("plot_mismatch_count", lambda: drawn(pms.plot_mismatch_count, trace))
    if n < 10**6:
        fit = pms.mcem(model, random_seed=seed, progressbar=False)
        measure("plot_history", lambda: drawn(pms.plot_history, fit))
    rng = np.random.default_rng(seed)
    pairs = pd.DataFrame(
        {"unique_id_l": np.arange(3 * n) // 3, "unique_id_r": rng.integers(n, size=3 * n)}
    )
    pairs = pairs.drop_duplicates().assign(match_weight=lambda table: rng.normal(0, 4, len(table)))
    measure("link_scores, 3 pairs a row", lambda: pms.link_scores(pairs, overlap=0.7))
    return rows


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    options, _ = parser.parse_known_args(argv)
    seed, quick = options.seed, options.quick
    sizes = [800] if quick else [10**3, 10**5, 10**6]
    costs = [
        row for case in PRIORS[: 1 if quick else None] for row in prior_costs(case, sizes, seed)
    ]
    print_table("Priors", costs, digits=2)
    fits = [
        (case, n, seed, 4) for case in ("learned rate", "Poisson, learned rate") for n in sizes[:2]
    ]
    fits += [("learned rate", 10**7, seed, 1)] * options.large
    print_table(
        "MCEM",
        [in_new_process(mcem_costs, *each) for each in fits[: 1 if quick else None]],
        digits=2,
    )
    files = [(200, 50, 1)] if quick else [(10**3, 500, 4), (10**5, 200, 2)]
    for each in files + [(10**6, 100, 2)] * options.large:
        print_table("Results", in_new_process(result_costs, *each, seed), digits=2)


if __name__ == "__main__":
    main()
