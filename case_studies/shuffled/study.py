"""The study of Wang, Ben-David and Slawski, with MCEM and full Bayes beside its baselines.

python case_studies/shuffled/study.py [--replications 100] [--workers 2] [--quick]

Finished replications are kept in case_studies/results/, so a stopped run resumes.
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from designs import SETTINGS, Setting
from replication import replicate
from rich.progress import track

RESULTS = Path(__file__).parents[1] / "results" / "shuffled_study"
METHODS = [
    "naive", "known", "uniform EM", "robust", "Lahiri–Larsen", "averaging", "mixture",
    "MCEM", "MCEM, rate learned", "Bayes",
]  # fmt: skip
# The mean errors of the authors' own method, in the order of SETTINGS.
PAPER = [
    0.067, 0.109, 0.122, 0.186, 0.059, 0.096, 0.060, 0.087, 0.295, 0.665, 0.044, 0.047,
    0.142, 0.459, 0.72, 1.01, 0.073, 0.135,
]  # fmt: skip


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
    if options.dask:
        from distributed import Client

        client = Client(options.dask)
        for name in ("baselines", "designs", "replication"):
            client.upload_file(str(Path(__file__).with_name(f"{name}.py")))
        executor = client.get_executor()
    else:
        executor = ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn"))
    with executor:
        if options.quick:
            settings = Setting("block", "linear", 0.2, 300), Setting("band", "poisson", 3, 300)
            found = executor.map(replicate, [(0, each, 0, 60) for each in settings])
            return report(pd.DataFrame(row for rows in found for row in rows))
        results = run(options.replications, executor)
    report(results)
    plot(results, options.figure)


if __name__ == "__main__":
    main()
