"""Do PairwiseCCA's 90% intervals cover the truth 90% of the time?

Each data set has its parameters drawn from priors like those of ``cca_model`` and is then fitted
under those priors. A true likelihood would cover exactly 90%, for any number of rows. Frank
designs also draw a new graph each time.

This measures PairwiseCCA's likelihood, and not ``cca_model``'s transforms or its anchors. Each
data set is read by PairwiseCCA, but one compiled model serves them all. Needs nutpie.

    python case_studies/questionnaires/calibration.py [--sets 100] [--quick] [design ...]
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import nutpie
import pymc as pm

sys.path.insert(0, str(Path(__file__).parents[1]))

from questionnaires.designs import Questionnaire, random_questionnaire

import pm_shuffle as pms
from pm_shuffle.cca.models.ready import ETA, SLOPE_SD
from pm_shuffle.cca.ops.pairwise import PairwiseLogp
from pm_shuffle.cca.pairs.fit import fit_graph
from pm_shuffle.cca.pairs.statistics import PairStatistics

NAMES = ("corr", "slope", "cutpoints", "dependence")


@dataclass(frozen=True)
class Design:
    n_factors: int
    n_edges: int
    n_rows: int
    levels: tuple = (2, 2, 2, 2)
    family: str = "frank"
    calibrated: bool = True
    # A survey has 10% of its cells blank, and oversamples people who agree with the first item.
    survey: bool = False

    def graph(self, rng):
        return random_questionnaire([4] * self.n_factors, self.n_edges, rng).graph.with_family(
            self.family
        )


DESIGNS = {
    "6-edges": Design(4, 6, 5000),
    "18-edges": Design(4, 18, 5000),
    "300-rows": Design(4, 6, 300),
    "survey": Design(3, 4, 1000, levels=(2, 3, 5, 5), survey=True),
    "gaussian": Design(4, 6, 2000, levels=(2, 3, 5, 5), family="gaussian"),
    "raw": Design(4, 6, 5000, calibrated=False),
}


def add_priors(design, graph, start=None):
    slope = pm.Normal("slope", 0, SLOPE_SD, dims="item", initval=start)
    cutpoints = pms.cutpoints_prior("cutpoints", graph, design.levels * design.n_factors, slope)
    if design.family == "frank":
        dependence = pm.Normal("dependence", 0, graph.edge_family.prior, dims="edge")
    else:
        dependence = pms.residual_prior("dependence", graph, graph.edge_family.prior)
    return pms.correlation_prior("corr", graph, ETA), slope, cutpoints, dependence


def collect(design, truth, rng):
    """Simulate one data set, and return a start for the slopes and the likelihood's arrays."""
    answers, weights = truth.draw(design.n_rows * (1 + design.survey), rng)[0], None
    if design.survey:
        chance = np.where(answers.iloc[:, 0] == 1, 0.75, 0.25)
        kept = rng.random(len(answers)) < chance
        answers, weights = answers[kept], 1 / chance[kept]
        answers = answers.mask(rng.random(answers.shape) < 0.1)
    sizes = zip(truth.graph.items, design.levels * design.n_factors, strict=True)
    levels = {item: range(size) for item, size in sizes}
    statistics = PairStatistics.read(answers, truth.graph, levels=levels, sampling_weights=weights)
    with pm.Model():
        parameters = {name: getattr(truth, name) for name in NAMES}
        y = pms.PairwiseCCA(
            "y", truth.graph, **parameters, calibrated=design.calibrated, observed=statistics
        )
    start = fit_graph(statistics.composite(), truth.graph).parameters.slope
    return start, y.owner.op.evidence.arrays


def data_sets(design, n_sets, rng):
    """Yield the truth, a start for the slopes, and the likelihood's arrays."""
    graph = design.graph(rng)
    with pm.Model(coords=graph.coords):
        draws = pm.draw(add_priors(design, graph), 2 * n_sets, random_seed=rng)
    for parameters in zip(*draws, strict=True):
        graph = design.graph(rng) if design.family == "frank" else graph
        truth = Questionnaire(graph, *parameters)
        try:
            start, arrays = collect(design, truth, rng)
        except ValueError as error:
            # A constant item is refused. Selection on the data alone cannot bias coverage.
            print(f"<!-- skipped: {error} -->")
            continue
        yield truth, start, {f"array_{k}": array for k, array in enumerate(arrays)}
        n_sets -= 1
        if not n_sets:
            return


def compile_once(design, graph, start, arrays):
    """Write PairwiseCCA's likelihood on pm.Data, so that one compilation serves all data sets."""
    with pm.Model(coords=graph.coords) as model:
        parameters = add_priors(design, graph, pm.Data("start", start))
        shared = [pm.Data(name, array) for name, array in arrays.items()]
        pm.Potential("y", PairwiseLogp(design.calibrated)(*parameters, *shared)[0])
    return model, nutpie.compile_pymc_model(model, jitter_rvs=set())


def covered(truth, start, posterior):
    """Return the share of each kind of parameter that lies in its central 90% interval."""
    draws = {name: posterior[name].values[0] for name in NAMES}
    factor = truth.graph.item_factor

    def turned(corr, slope, cutpoints, dependence):
        # The posterior is symmetric in each factor's sign: fix it alike in draws and truth.
        sign = np.sign((slope * start) @ (factor[:, None] == np.arange(corr.shape[-1])))
        first, second = np.triu_indices(corr.shape[-1], 1)
        return (
            corr[..., first, second] * sign[..., first] * sign[..., second],
            slope * sign[..., factor],
            cutpoints[..., np.isfinite(truth.cutpoints)],
            dependence,
        )

    pairs = zip(turned(**draws), turned(*(getattr(truth, name) for name in NAMES)), strict=True)
    return [np.mean(np.abs((sample < value).mean(axis=0) - 0.5) < 0.45) for sample, value in pairs]


def study(design, n_sets, seed):
    rng, results, compiled = np.random.default_rng(seed), [], None
    for truth, start, arrays in data_sets(design, n_sets, rng):
        if compiled is None:
            model, compiled = compile_once(design, truth.graph, start, arrays)
        pm.set_data({"start": start}, model=model)
        stored = {name: array.astype(model[name].dtype) for name, array in arrays.items()}
        options = {"draws": 600, "tune": 250, "chains": 1, "progress_bar": False}
        trace = nutpie.sample(compiled.with_data(**stored), seed=rng.integers(2**31), **options)
        results.append(covered(truth, start, trace["posterior"]))
    return np.mean(results, axis=0), np.std(results, axis=0, ddof=1) / np.sqrt(len(results))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*", default=list(DESIGNS))
    parser.add_argument("--sets", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    print("| design | " + " | ".join(NAMES) + " |\n" + "|---" * 5 + "|")
    for name in ["300-rows"] if arguments.quick else arguments.designs:
        shares = study(DESIGNS[name], 3 if arguments.quick else arguments.sets, arguments.seed)
        cells = [f"{mean:.1%} ± {100 * error:.1f}" for mean, error in zip(*shares, strict=True)]
        print(f"| {name} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
