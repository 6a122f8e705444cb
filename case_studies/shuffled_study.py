"""The study of Wang, Ben-David and Slawski, with MCEM and full Bayes beside its baselines.

python case_studies/shuffled_study.py [--replications 100] [--workers 2] [--quick]

Finished replications are kept in case_studies/results/, so a stopped run resumes.
"""

import argparse
import json
import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import shuffled_baselines as baselines
from rich.progress import track
from shuffled_designs import SETTINGS, Setting, build_model, relative_error, simulate, with_data

import pm_shuffle as pms

RESULTS = Path(__file__).parent / "results" / "shuffled_study"
METHODS = [
    "naive", "known", "uniform EM", "robust", "Lahiri–Larsen", "averaging", "mixture",
    "MCEM", "MCEM, rate learned", "Bayes",
]  # fmt: skip
# The mean errors of the authors' own method, in the order of SETTINGS.
PAPER = [
    0.067, 0.109, 0.122, 0.186, 0.059, 0.096, 0.060, 0.087, 0.295, 0.665, 0.044, 0.047,
    0.142, 0.459, 0.72, 1.01, 0.073, 0.135,
]  # fmt: skip


@cache
def _steps(setting):
    """Compiled once a setting. Each chain tunes them afresh."""
    with build_model(setting, False) as model:
        return [pm.NUTS(model.continuous_value_vars), pms.PermutationStep()]


def estimates(setting, data, rng, draws):
    shuffle, kind, level, _ = setting
    X, y, model = data.X, data.y, with_data(setting, data)

    def em(model, **options):
        return pms.mcem(model, random_seed=rng.integers(2**32), progressbar=False, **options)

    yield "naive", baselines.plain_fit(kind, X, y), True
    yield "known", baselines.plain_fit(kind, X[data.pairing], y), True
    yield "robust", baselines.robust(kind, X, y), True
    fits = {"MCEM": em(model), "uniform EM": em(model, method="uniform", max_iterations=15)}
    if shuffle != "band":
        fits["MCEM, rate learned"] = em(with_data(setting, data, learn_rate=True))
        yield "mixture", baselines.mixture(kind, X, y, level), True
    for name, fit in fits.items():
        yield name, fit.params["estimate"], fit.converged
    if shuffle == "band" and kind != "normal":
        yield "averaging", baselines.averaging(kind, X, y, level), True
    elif kind != "normal":
        yield "Lahiri–Larsen", baselines.lahiri_larsen(kind, X, y, setting.blocks, level), True
    trace = pm.sample(
        draws, tune=draws // 2, chains=1, step=_steps(setting), model=model, var_names=["estimate"],
        random_seed=rng.integers(2**32), quiet=True, compute_convergence_checks=False,
    )  # fmt: skip
    yield "Bayes", trace["posterior"]["estimate"].mean(("chain", "draw")).values, True


def correlations(covariance):
    return covariance / np.sqrt(np.outer(np.diag(covariance), np.diag(covariance)))


def replicate(task):
    number, setting, replication, draws = task
    logging.getLogger("pymc").setLevel(logging.ERROR)
    rng = np.random.default_rng([number, replication])
    data, rows = simulate(setting, rng), []
    for method, estimate, converged in estimates(setting, data, rng, draws):
        row = {
            "method": method,
            "error": relative_error(estimate, data.truth),
            "converged": converged,
        }
        if setting.model == "normal":
            row["correlation error"] = np.linalg.norm(correlations(estimate) - data.truth)
        rows.append(setting._asdict() | row)
    return rows


def run(replications, executor):
    """`executor` has the `map` of concurrent.futures."""
    RESULTS.mkdir(parents=True, exist_ok=True)
    tasks = {
        RESULTS / f"{number}-{replication}.json": (number, setting, replication, 300)
        for replication in range(replications)
        for number, setting in enumerate(SETTINGS)
    }
    todo = [path for path in tasks if not path.exists()]
    results = zip(todo, executor.map(replicate, [tasks[path] for path in todo]), strict=True)
    for path, rows in track(results, "Replications", len(todo)):
        path.with_suffix(".part").write_text(json.dumps(rows))
        path.with_suffix(".part").replace(path)
    return pd.DataFrame(row for path in tasks for row in json.loads(path.read_text()))


def report(results):
    keys = ["shuffle", "model", "level"]
    paper = pd.Series(PAPER, pd.MultiIndex.from_tuples([each[:3] for each in SETTINGS]))
    for measure in [each for each in ("error", "correlation error") if each in results]:
        table = results.pivot_table(measure, keys, "method", sort=False).reindex(columns=METHODS)
        if measure == "error":
            table.insert(7, "paper", paper.reindex(table.index).to_numpy())
            ours = results[results["method"] == "MCEM"].groupby(keys)[measure]
            table["s.e. of MCEM"] = ours.sem()
        table = table.dropna(axis=1, how="all")
        print(f"\nMean {measure}\n\n| setting | {' | '.join(table)} |")
        print("|---" * (table.shape[1] + 1) + "|")
        for (shuffle, model, level), row in table.iterrows():
            label = f"r = {level:g}" if shuffle == "band" else f"{level:.0%}"
            cells = " | ".join("" if np.isnan(x) else f"{x:.3f}" for x in row)
            print(f"| {shuffle} {model}, {label} | {cells} |")
    ours = results[results["method"].str.startswith("MCEM")]
    print(f"\nMCEM converged in {ours['converged'].sum()} of {len(ours)} fits.")


def plot(results, path):
    """The talk's layout: a row for each shuffle, and error bars of five standard errors."""
    figure, axes = plt.subplots(3, 3, figsize=(12, 10), layout="constrained")
    lines = {}
    for ax, ((shuffle, model), part) in zip(
        axes.flat, results.groupby(["shuffle", "model"], sort=False), strict=False
    ):
        measure = "correlation error" if model == "normal" else "error"
        levels = sorted(part["level"].unique())
        for method, own in part.groupby("method"):
            errors, k = own.groupby("level")[measure], METHODS.index(method)
            places = np.arange(len(levels)) + (k - 4.5) * 0.035
            lines[method] = ax.errorbar(
                places, errors.mean(), 5 * errors.sem(), color=f"C{k}", marker="o", elinewidth=0.6
            )
        ax.set_xticks(range(len(levels)), [f"{level:g}" for level in levels])
        ax.set(title=f"{shuffle}, {model}", yscale="log", ylabel=measure)
        ax.set_xlabel("bandwidth" if shuffle == "band" else "displaced share")
    names = [name for name in METHODS if name in lines]
    figure.legend([lines[name] for name in names], names, loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replications", type=int, default=100)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--dask", metavar="ADDRESS", help="run on this dask.distributed scheduler")
    parser.add_argument("--figure", type=Path, default=RESULTS / "errors.png")
    parser.add_argument("--quick", action="store_true", help="two small settings, once")
    options = parser.parse_args()
    if options.quick:
        settings = Setting("block", "linear", 0.2, 300), Setting("band", "poisson", 3, 300)
        report(pd.DataFrame(row for each in settings for row in replicate((0, each, 0, 60))))
        return
    if options.dask:
        from distributed import Client

        client = Client(options.dask)
        for name in ("baselines", "designs"):
            client.upload_file(str(Path(__file__).with_name(f"shuffled_{name}.py")))
        executor = client.get_executor()
    else:
        executor = ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn"))
    with executor:
        results = run(options.replications, executor)
    report(results)
    plot(results, options.figure)


if __name__ == "__main__":
    main()
