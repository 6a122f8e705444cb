"""From the arrays of a fit to labelled tables, and to notes on what deserves a second look."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pm_shuffle.cca.families.family import EdgeFamily
from pm_shuffle.cca.groups.fit import GroupFit
from pm_shuffle.cca.laws.parameters import Parameters
from pm_shuffle.cca.pairs.identification import identified_additions, unidentified_parameters
from pm_shuffle.cca.pairs.model import PairModel
from pm_shuffle.cca.results.result import EDGE, UNREACHABLE, StructureFit
from pm_shuffle.cca.search.final_fit import FinalFit
from pm_shuffle.cca.search.problem import FORBIDDEN, UNIDENTIFIED, Outcome, Problem

_NAMED = 12


def label_fit(
    final: FinalFit, groups: GroupFit | None, problem: Problem, outcome: Outcome, method: str
) -> tuple[StructureFit, list[str]]:
    """Return the result, and those of its notes that put its estimates in doubt."""
    fit, model = final.fit, final.fit.model
    pairs = _pair_table(final, problem, outcome)
    path = pd.DataFrame(outcome.path, columns=["action", "pair", "score", "n_edges"])
    steps = pairs.iloc[path.pop("pair").to_numpy(int), :2].reset_index(drop=True)
    doubts = _doubts(model, *final.normal.at_boundary())
    stages = {"search": outcome.converged, "final fit": fit.converged}
    stages["fit of the groups"] = groups is None or groups.converged
    for stage, converged in stages.items():
        if not converged:
            doubts.append(f"The {stage} did not converge. The factors may not suit these answers.")
    searched = problem.with_graph(outcome.graph or problem.graph).model([])
    vector = searched.orient(searched.within_bounds(outcome.vector))
    if (chances := outcome.loading_probability) is not None:
        chances[*problem.graph.loadings] = np.nan
    result = StructureFit(
        graph=model.graph,
        encoding=model.tables.rows.encoding,
        method=method,
        n_rows=model.tables.n_rows,
        stopped=outcome.stopped,
        converged=all(stages.values()),
        notes=doubts + _pair_notes(pairs, model.graph.edge_family) + outcome.notes,
        pairs=pairs,
        path=steps.join(path.astype({"score": float, "n_edges": int})),
        _estimates=fit.parameters,
        _search_slope=searched.parameters(vector).slope[: len(model.graph.items)],
        _errors=final.errors,
        _loading_errors=final.loading_errors,
        _loading_probability=chances,
        _tests=final.tests,
    )
    return result if groups is None else _with_groups(result, final, groups), doubts


def _with_groups(result: StructureFit, final: FinalFit, groups: GroupFit) -> StructureFit:
    """Put the groups' joint estimates in place of the average's, with its doubt about the graph."""
    pooled, pairs, edges = final.normal, result.pairs.copy(), final.normal.model.edge_pairs

    def with_doubt(own: np.ndarray, whole: np.ndarray, given: np.ndarray) -> np.ndarray:
        return np.sqrt(own**2 + (whole**2 - given**2).clip(0))

    source = final.fit if len(edges) else pooled
    estimates = groups.parameters
    errors = Parameters._make(
        map(with_doubt, groups.errors, final.errors, source.standard_errors())
    )
    given = np.sqrt(source.covariance.diagonal()[: len(estimates.slope)])
    pairs.loc[edges, "effect"] = estimates.dependence
    pairs.loc[edges, "effect_se"] = groups.errors.dependence
    if result.graph.edge_family.is_copula:
        estimates = estimates._replace(dependence=final.fit.parameters.dependence)
        errors = errors._replace(dependence=final.errors.dependence)
    return replace(
        result,
        pairs=pairs,
        _estimates=estimates,
        _errors=errors,
        _loading_errors=with_doubt(groups.loading_errors, final.loading_errors, given),
        _groups=groups.groups,
    )


def _pair_table(final: FinalFit, problem: Problem, outcome: Outcome) -> pd.DataFrame:
    model = final.fit.model
    tables, edges = model.tables, model.edge_pairs
    status = np.where(identified_additions(model), "no edge", UNIDENTIFIED).astype(object)
    if problem.max_edges:
        status[~problem.open_pairs] = FORBIDDEN
    status[list(outcome.left_out)] = list(outcome.left_out.values())
    status[~tables.testable] = "untestable"
    status[edges] = np.where(final.unreachable, UNREACHABLE, EDGE)
    effect, effect_error = np.full((2, len(status)), np.nan)
    effect[edges], effect_error[edges] = (
        final.normal.parameters.dependence,
        final.normal.standard_errors().dependence,
    )
    probability = (
        np.full(len(status), np.nan) if outcome.probability is None else outcome.probability.copy()
    )
    probability[problem.required_pairs] = np.nan
    known = np.where(tables.testable, 1, np.nan)
    items = pd.Index(model.graph.items, tupleize_cols=False)
    return pd.DataFrame(
        {
            "item_1": items[tables.pairs[0]],
            "item_2": items[tables.pairs[1]],
            "status": status,
            "probability": probability,
            "effect": effect,
            "effect_se": effect_error,
            "correlation": known * model.statistics.correlation.clip(-1, 1),
            "correlation_se": known * np.sqrt(model.statistics.variance),
            "residual": known * -model.misfit(final.fit.vector)[0],
        }
    )


def _listed(names: Iterable[Any]) -> str:
    names = list(names)
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(map(str, names[:_NAMED])) + more


def _doubts(model: PairModel, full: np.ndarray, tight: np.ndarray) -> list[str]:
    """``full`` and ``tight`` flag the items and the factor correlations at the boundary."""
    graph, factors = model.graph, list(model.graph.factors)
    names = np.array(
        [f"the loading of {item!r}" for item in graph.items]
        + [f"the loading of {item!r} on {factor!r}" for factor, item in graph.cross_loadings]
        + [
            f"the correlation of {factors[first]!r} and {factors[second]!r}"
            for first, second in model.pattern.factor_pairs
        ]
    )
    boundary = np.concatenate([full, np.zeros(len(graph.cross_loadings), dtype=bool), tight])
    loose = unidentified_parameters(model)
    notes = {
        "Unidentified, and so set by the prior: {}. A factor needs three items, or two and a "
        "correlation with another factor.": names[loose],
        "At the boundary: the data push {} to ±1, and only the prior keeps the model "
        "admissible.": names[boundary & ~loose],
    }
    return [note.format(_listed(named)) for note, named in notes.items() if len(named)]


def _pair_notes(pairs: pd.DataFrame, family: EdgeFamily) -> list[str]:
    name = family.name.title()
    remedy = " family='gaussian' reaches further." if family.is_copula else ""
    texts = {
        UNREACHABLE: f"Stronger than a {name} edge can be in this graph: {{}}.{remedy}",
        UNIDENTIFIED: "An edge would be unidentified, and is left out, at: {}.",
        "untestable": "Untestable, as too few rows answer both items: {}.",
    }
    notes = []
    for status, text in texts.items():
        rows = pairs[pairs["status"] == status]
        if len(rows):
            notes.append(text.format(_listed(map("{} ~~ {}".format, rows.item_1, rows.item_2))))
    return notes
