"""CPU time of StructuredCCA, PairwiseCCA and cca_model, on one core.

Every case runs in a new process, which has its own peak memory. With --peers, lavaan's one
WLSMV fit of the large data set is timed too.
"""

import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt

sys.path.insert(0, str(Path(__file__).parents[1]))

from measuring import in_new_process, option_parser, peak_megabytes, timed, timed_chain
from questionnaires.designs import random_questionnaire, simulate
from report import print_table

import pm_shuffle as pms

LAVAAN = """
answers <- read.csv(file("stdin"))
cat(sum(system.time(lavaan::cfa(commandArgs(TRUE), answers, ordered = TRUE, std.lv = TRUE))[1:2]))
"""


def milliseconds(call):
    """Return the least mean time of a call over five batches."""
    repeats = max(1, int(0.1 / max(timed(call)[1], 1e-5)))
    return min(timed(lambda: [call() for _ in range(repeats)])[1] for _ in range(5)) / repeats * 1e3


def gradient_times(model):
    """Return the seconds to compile the function that NUTS calls, and its time in ms."""
    start = time.process_time()
    function = model.logp_dlogp_function(ravel_inputs=True)
    function.set_extra_values({})
    initial = model.initial_point()
    point = np.concatenate([initial[var.name].ravel() for var in model.value_vars])
    point += np.random.default_rng(0).uniform(-1, 1, len(point))
    assert np.isfinite(function(point)[0])
    return time.process_time() - start, milliseconds(lambda: function(point))


def factor_model(graph, answers, probit=False):
    with pm.Model(coords=graph.coords) as model:
        latent = pm.Normal("latent", shape=(len(answers), len(graph.factors)))
        slope, intercept = pm.Normal("slope", dims="item"), pm.Normal("intercept", dims="item")
        if probit:
            predictor = latent[:, graph.item_factor] * slope + intercept
            pm.Bernoulli("y", pm.math.invprobit(predictor), observed=answers)
        else:
            dependence = 12 + pm.Normal("dependence", dims="edge")
            parameters = {"slope": slope, "intercept": intercept, "dependence": dependence}
            pms.StructuredCCA("y", graph, latent=latent, **parameters, observed=answers)
    return model


def data_set(design, seed, n_rows):
    if design not in ("40-item chain", "30 items, 40 edges"):
        truth, answers = simulate(design, seed, n_rows)
        return truth.graph, answers
    chain = design == "40-item chain"
    truth = random_questionnaire([5] * (8 if chain else 6), 0 if chain else 40, seed)
    items = truth.graph.items
    edges = pairwise(items) if chain else truth.graph.edges
    return pms.ItemGraph(truth.graph.factors, edges), truth.draw(n_rows, seed)[0]


def gradients(kind, design, row_counts, seed):
    rows = []
    for n_rows in row_counts:
        graph, answers = data_set(design, seed, n_rows)
        if kind in ("calibrated", "raw"):
            model, build = timed(pms.cca_model, answers, graph, calibrated=kind == "calibrated")
        else:
            model, build = timed(factor_model, graph, answers, kind == "plain probit")
        compiling, each = gradient_times(model)
        row = {"likelihood": kind, "design": design, "rows": f"{n_rows:,}", "gradient ms": each}
        rows.append(row | {"build s": build, "compile s": compiling, "peak MB": peak_megabytes()})
    return rows


def draws(design, n_rows, seed):
    truth, rows = simulate(design, seed, 10)[0], []
    shared = {"slope": truth.slope, "intercept": truth.intercept, "dependence": truth.dependence}
    latent = np.random.default_rng(seed).normal(size=(n_rows, len(truth.corr)))
    for name, dist in {
        "StructuredCCA": pms.StructuredCCA.dist(truth.graph, latent=latent, **shared),
        "PairwiseCCA": pms.PairwiseCCA.dist(truth.graph, corr=truth.corr, **shared, size=n_rows),
    }.items():
        start = time.process_time()
        function = pm.pytensorf.compile([], dist, random_seed=seed)
        function()
        first = time.process_time() - start
        row = {"distribution": name, "design": design, "rows": f"{n_rows:,}"}
        rows.append(row | {"CPU s": timed(function)[1], "first call s": first})
    return rows


def sampling(design, seed):
    truth, answers = simulate(design, seed)
    model, build = timed(pms.cca_model, answers, truth.graph)
    options = {"chains": 4, "cores": 1, "progressbar": False, "compute_convergence_checks": False}
    idata, total = timed(pm.sample, model=model, random_seed=seed, **options)
    names = ["slope", "intercept", "corr_partial", "dependence"]
    r_hat, ess = az.rhat(idata, var_names=names), az.ess(idata, var_names=names)
    return {
        "fit": f"cca_model, {idata['posterior'].attrs['inference_library']}, 4 × 1,000 draws",
        "design": design,
        "CPU s in all": build + total,
        "of which compiling": max(total - idata["posterior"].attrs["sampling_time"], 0),
        "largest R-hat": f"{max(float(r_hat[name].max()) for name in names):.3f}",
        "least ESS": round(min(float(ess[name].min()) for name in names)),
        "divergences": int(idata["sample_stats"]["diverging"].sum()),
        "peak MB": peak_megabytes(),
    }


def beside_probit(seed):
    """Effective draws of the slopes per second, from the exact model and from one without edges."""
    (truth, answers), rows = simulate("6 edges", seed, 1_000), []
    graph = truth.graph
    with pm.Model(coords=graph.coords) as probit:
        root = pt.linalg.cholesky(pms.correlation_prior("corr", graph))
        latent = pm.Normal("noise", shape=(len(answers), len(graph.factors))) @ root.T
        predictor = latent[:, graph.item_factor] * pm.HalfNormal("slope", 1.5, dims="item")
        predictor += pm.Normal("intercept", 0, 1.5, dims="item")
        pm.Bernoulli("y", pm.math.invprobit(predictor), observed=answers)
    exact = pms.cca_model(answers, graph, likelihood="exact")
    for name, model in {"exact cca_model": exact, "plain probit": probit}.items():
        idata, seconds = timed_chain(pm.sample, 1000, tune=500, model=model, random_seed=seed)
        rates = az.ess(idata, var_names=["slope"])["slope"].values / seconds
        rows.append({"seed": seed, "model": name, "mean": rates.mean(), "least": rates.min()})
    return rows


def lavaan_seconds(design, seed):
    truth, answers = simulate(design, seed)
    factors = truth.graph.factors.items()
    model = "; ".join(f"{name} =~ {' + '.join(items)}" for name, items in factors)
    command, text = ["Rscript", "-e", LAVAAN.strip(), model], answers.to_csv(index=False)
    return float(subprocess.check_output(command, input=text, text=True))


def main(argv=None):
    options = option_parser(__doc__).parse_args(argv)
    cases = [
        ("plain probit", "6 edges", [5_000]),
        ("exact", "6 edges", [500, 5_000, 50_000]),
        ("exact", "40-item chain", [1_000]),
        ("exact", "30 items, 40 edges", [1_000]),
        ("calibrated", "large", [1_000, 100_000]),
        ("raw", "large", [100_000]),
    ]
    if options.quick:
        cases = [("exact", "6 edges", [500])]
    tables = [in_new_process(gradients, *case, options.seed) for case in cases]
    print_table("Value and gradient", [row for table in tables for row in table], digits=2)
    if not options.quick:
        print_table(
            "Forward draws", in_new_process(draws, "large", 100_000, options.seed), digits=2
        )
        print_table("Sampling", [in_new_process(sampling, "large", options.seed)], digits=1)
        rates = [row for run in range(options.runs) for row in beside_probit(options.seed + run)]
        print_table("Effective draws of the slopes per second", rates, 1)
    if options.peers:
        design = "6 edges" if options.quick else "large"
        row = {"design": design, "CPU s": lavaan_seconds(design, options.seed)}
        print_table("lavaan, one WLSMV fit without edges", [row], digits=1)


if __name__ == "__main__":
    main()
