"""Time, memory and accuracy of learn_structure, and the time of what its result can do.

Each row runs in a new process. Its first call, on small data, is timed apart: that one compiles
or loads the compiled code. Peak memory is the whole process's, with the data. With --peers,
lavaan runs on the same data; its time leaves out starting R and reading the file.
"""

import io
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[1]))

from measuring import in_new_process, option_parser, peak_megabytes, timed
from questionnaires.designs import DESIGNS, random_questionnaire
from questionnaires.lavaan_search import lavaan_search
from questionnaires.measures import METHODS, errors
from report import print_table

import pm_shuffle as pms

SHAPES = DESIGNS | {"200 items": ([10] * 20, 160, 20_000)}


def data_set(design, seed, n_rows=None):
    sizes, n_edges, default_rows = SHAPES[design]
    rng = np.random.default_rng(seed)
    truth = random_questionnaire(sizes, n_edges, rng)
    return truth, truth.draw(n_rows or default_rows, rng)[0]


def search(design, method, seeds):
    first, records = 0.0, []
    if method != "lavaan":
        truth, answers = data_set("6 edges", 0, 2_000)
        first = timed(pms.learn_structure, answers, truth.graph.factors, method=method)[1]
    for seed in seeds:
        truth, answers = data_set(design, seed)
        if method == "lavaan":
            peer = lavaan_search(answers, truth.graph.factors)
            edges, slope, seconds, peak = peer.edges, peer.slope, peer.seconds, peer.megabytes
        else:
            fit, seconds = timed(pms.learn_structure, answers, truth.graph.factors, method=method)
            edges, slope, peak = fit.graph.edges, fit.slope, peak_megabytes()
        records.append({**errors(truth, edges, slope), "seconds": seconds, "peak": peak})
    table = pd.DataFrame(records)
    return {
        "design": design,
        "method": method,
        "data sets": len(seeds),
        "missed": table["missed"].sum(),
        "false": table["false"].sum(),
        "slope RMSE": f"{np.sqrt(table['slope MSE'].mean()):.3f}",
        "CPU s each": table["seconds"].mean(),
        "first call s": first,
        "peak MB": f"{table['peak'].max():.0f}",
    }


def uses(design, seed, n_rows):
    truth, answers = data_set(design, seed)
    fit, new = pms.learn_structure(answers, truth.graph.factors), truth.draw(n_rows, seed)[0]
    rows = []

    def measure(name, call, small=None):
        first, seconds = timed(small or call)[1], timed(call)[1]
        row = {"design": design, "call": name, "CPU s": seconds, "first call s": first}
        rows.append(row | {"peak MB so far": peak_megabytes()})

    measure("embed, one row", lambda: fit.embed(new.head(1)))
    for method in "exact", "composite":
        measure(
            f"embed, {method}, {n_rows:,} rows",
            lambda method=method: fit.embed(new, method=method),
            lambda method=method: fit.embed(new.head(1), method=method),
        )
    for plot in fit.plot_graph, fit.plot_residuals, fit.plot_edge_probabilities:
        measure(plot.__name__, lambda plot=plot: plot().figure.savefig(io.BytesIO()))
    with tempfile.TemporaryDirectory() as folder:
        measure("save", lambda: fit.save(Path(folder, "fit.json")))
        measure("load", lambda: pms.StructureFit.load(Path(folder, "fit.json")))
    return rows


def main(argv=None):
    options = option_parser(__doc__).parse_args(argv)
    seeds, peers = range(options.seed, options.seed + 10), ["lavaan"] * options.peers
    if options.quick:
        searches = [("6 edges", method, seeds[:1]) for method in ["posterior", *peers]]
        scorings = [("6 edges", 1_000)]
    else:
        searches = [("18 edges", method, seeds) for method in METHODS + peers]
        searches += [(d, m, seeds) for d in ("6 edges", "no edges") for m in ["posterior", *peers]]
        searches += [("large", method, seeds[:1]) for method in METHODS + peers]
        searches += [("200 items", "posterior", seeds[:1])]
        scorings = [("18 edges", 1_000_000), ("large", 20_000)]
    print_table("learn_structure", [in_new_process(search, *case) for case in searches], digits=2)
    tables = [in_new_process(uses, design, options.seed, n_rows) for design, n_rows in scorings]
    print_table("Using a fit", [row for table in tables for row in table])


if __name__ == "__main__":
    main()
