"""The fit that takes every link as right, from which all model-free estimates start."""

from typing import NamedTuple

import numpy as np
from pymc import Model
from pytensor.graph.traversal import explicit_graph_inputs

from pm_shuffle.permutation.model.compiled import CompiledModel
from pm_shuffle.permutation.model.parameters import hierarchies, parameter_sizes
from pm_shuffle.permutation.model_free.analysis import Analysis, rate_names
from pm_shuffle.permutation.model_free.multilevel import Multilevel


class Naive(NamedTuple):
    analysis: Analysis
    point: dict[str, np.ndarray]
    scales: set[str]  # of the outcome's group effects, which the analysis holds still
    effects: set[str]
    settled: bool


def fit_naively(model: Model, compiled: CompiledModel, most_parameters: int) -> Naive:
    start = compiled.initial_point(0)
    sizes = parameter_sizes(model, start, "adjust", most_parameters)
    if reason := _refusal(compiled):
        raise ValueError(f"`adjust` cannot take this model, because {reason}. Use pm.sample.")
    levels = hierarchies(model, compiled, sizes)
    effects, scales = ({model.rvs_to_values[each[k]].name for each in levels} for k in (0, 1))
    analysis = Analysis(compiled, start, scales)
    if not analysis.is_peak:
        raise ValueError(
            "Even with its links taken as right, the model has no single maximum. Look for "
            "covariates that repeat each other or never vary, or give them proper priors."
        )
    scales -= analysis.rate_names
    settled, u = True, np.zeros(analysis.size)
    if scales:
        multilevel = Multilevel.as_linked(analysis, scales)
        settled, u = multilevel.fit(), multilevel.u
    return Naive(analysis, analysis.point(u), scales, effects, settled)


def _refusal(compiled: CompiledModel) -> str | None:
    """Why a model cannot be analysed in this way, if it cannot."""
    [conditional, *more] = compiled.conditionals.values()
    if more:
        return f"it has several pairings, {list(compiled.conditionals)}"
    if conditional.why_slow:
        return f"its likelihood is not a sum over rows: {conditional.why_slow}"
    pairing, terms = conditional.name, compiled.other_terms
    linked = [x for x in terms if any(each.name == pairing for each in explicit_graph_inputs([x]))]
    if shared := compiled.used_by(linked) & rate_names(compiled):
        return f"the prior of `{pairing}` and the outcomes both depend on {sorted(shared)}"
    if not compiled.used_by(linked):
        return f"no parameter of it is linked through `{pairing}`"
    return "it has no gradient" if compiled.analysis is None else None
