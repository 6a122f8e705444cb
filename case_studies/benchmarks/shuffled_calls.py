"""CPU time and peak memory of the priors, adjust, MCEM, the results and the plots, as files grow.

With --large, also MCEM under each prior, pms.sample on a million rows, and both point fits on
ten million.
"""

import resource
import sys
import tracemalloc
from functools import partial
from itertools import product
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm

sys.path.insert(0, str(Path(__file__).parents[1]))

from measuring import (
    in_new_process,
    on_the_clock,
    option_parser,
    peak_megabytes,
    timed,
    timed_chain,
)
from report import print_table
from shuffled_models import build

import pm_shuffle as pms
from pm_shuffle.backend.compat import from_groups, groups_of

PRIORS = ["base", "rate by row", "blocks of 4", "band", "sparse scores", "matching"]


def prior_costs(case, sizes, seed, with_mcem):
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
        step = pms.PermutationStep(model=model, start=False, advice=False, rng=seed)
        for _ in range(8):
            point = step.step(point)[0]
        row["step MB"] = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        step.stop_tuning()
        row["sweep ms"] = 1e3 * np.median([timed(step.step, point)[1] for _ in range(5)])
        if with_mcem:
            row["mcem s"] = timed(pms.mcem, model, random_seed=seed, progressbar=False)[1]
        rows.append(row)
    return rows[1:]


def peer_costs(sizes, seed):
    """How PyMC alone grows. At 100,000 rows, postlink's linear fit is as long as 200 draws."""
    rows = []
    for n in sizes:
        known = build("pairing known", n, seed)
        gradient, point = known.compile_dlogp(), known.initial_point()
        seconds = np.median([timed(gradient, point)[1] for _ in range(21)])
        row = {"rows": n, "gradient with the pairing known, ms": 1e3 * seconds}
        if n <= 10**5:
            model = build("mixture", n, seed)
            options = {"model": model, "random_seed": seed, "initvals": {"beta": model.truth}}
            row["200 draws of the mixture, s"] = timed_chain(pm.sample, 200, tune=500, **options)[1]
        rows.append(row)
    return rows


def fit_costs(fitter, case, n, seed, calls):
    model = build(case, n, seed)
    runs = []
    for k in range(calls):
        (fit, cpu), clock = on_the_clock(timed, fitter, model, random_seed=k, progressbar=False)
        runs.append((fit.converged, cpu, clock))
    converged, cpu, clock = np.transpose(runs)
    return {
        "fitter": fitter.__name__,
        "model": case,
        "rows": n,
        "first call, CPU s": cpu[0],
        "first call, clock s": clock[0],
        "later call, CPU s": np.median(cpu[1:]) if calls > 1 else "",
        "later call, clock s": np.median(clock[1:]) if calls > 1 else "",
        "converged": converged.all(),
        "largest error in s.e.": abs(
            (fit.params["beta"] - model.truth) / fit.standard_errors["beta"]
        ).max(),
        "peak MB": peak_megabytes(),
    }


def result_costs(n, draws, chains, seed):
    model, rows = build("learned rate", n, seed), []

    def measure(name, call):
        result, seconds = on_the_clock(call)
        rows.append(
            {"call": name, "rows": n, "clock s": seconds, "peak MB so far": peak_megabytes()}
        )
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

    options = {"tune": draws, "chains": chains, "random_seed": seed, "quiet": True}
    name = f"sample, {chains} chains of {draws} + {draws}"
    trace = measure(name, lambda: pms.sample(draws, model=model, **options))
    report = measure("diagnose", lambda: pms.diagnose(trace))
    workers = peak_megabytes(resource.RUSAGE_CHILDREN)
    print(f"{n:,} rows: largest R-hat {report.table['r_hat'].max():.3f}, {workers} MB a worker")
    for function in (pms.match_probabilities, pms.mismatch_probabilities, pms.best_match):
        measure(function.__name__, partial(function, trace))
    file = pd.DataFrame({"x": np.arange(n)})
    measure("relink, 5 copies", lambda: pms.relink(trace, file, file, keep=True))
    measure("check_misfit", lambda: pms.check_misfit(trace, model))
    predict = partial(pm.sample_posterior_predictive, var_names=["y"], progressbar=False)
    few = thinned(20)
    predicted = measure("posterior predictive, 20 draws", lambda: predict(few, model))
    last = {name: each.values[-1, -1] for name, each in few["posterior"].data_vars.items()}
    mean = (model.covariates @ last["beta"])[last["perm"]]
    errors = (predicted["posterior_predictive"]["y"].values[-1, -1] - mean) / last["sigma"]
    print(f"Predictions less their draw's mean, over its sigma: sd {errors.std():.4f}")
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
    options = option_parser(__doc__).parse_args(argv)
    seed, quick = options.seed, options.quick
    sizes = [800] if quick else [10**3, 10**5, 10**6]
    cases = PRIORS[: 1 if quick else None]
    costs = [in_new_process(prior_costs, case, sizes, seed, options.large) for case in cases]
    print_table("Priors", [row for each in costs for row in each], digits=2)
    print_table("Peers", in_new_process(peer_costs, sizes, seed), digits=2)
    cases = ["base", "learned rate", "Poisson, learned rate"]
    fits = [
        (f, *each, seed, 6) for f in (pms.adjust, pms.mcem) for each in product(cases, sizes[:2])
    ]
    large = [(pms.adjust, "base", 10**7, seed, 1), (pms.mcem, "learned rate", 10**7, seed, 1)]
    fits += large * options.large
    print_table(
        "Point fits",
        [in_new_process(fit_costs, *each) for each in fits[: 1 if quick else None]],
        digits=2,
    )
    files = [(200, 50, 1)] if quick else [(10**3, 500, 4), (10**5, 500, 4)]
    for each in files + [(10**6, 500, 4)] * options.large:
        print_table("Results", in_new_process(result_costs, *each, seed), digits=2)


if __name__ == "__main__":
    main()
