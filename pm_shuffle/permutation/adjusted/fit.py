"""The entry point."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
from pymc import Model, modelcontext
from pymc.util import get_random_generator
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from pm_shuffle.permutation.adjusted.by_links import by_links
from pm_shuffle.permutation.adjusted.by_rate import ByRate
from pm_shuffle.permutation.adjusted.draws import Answer
from pm_shuffle.permutation.adjusted.result import AdjustedFit, Values, describe
from pm_shuffle.permutation.model.compiled import compile_model
from pm_shuffle.permutation.model_free.analysis import Analysis
from pm_shuffle.permutation.model_free.naive import fit_naively
from pm_shuffle.permutation.model_free.rates import Rate, has_rate
from pm_shuffle.permutation.results.naming import Naming
from pm_shuffle.permutation.start.stages import check_start

_MOST_PARAMETERS = 1000
_WEIGHTED = (
    "The rows have weights, which the standard errors take as sampling weights. If they came with "
    "the covariates, the pairing must index them too."
)


def adjust(
    model: Model | None = None, *, random_seed: Any = None, progressbar: bool = True
) -> AdjustedFit:
    """Estimate what a model would give on the correctly linked file, whether or not it is true.

    It solves a moment equation that needs only the pairing's prior to be right, and moves from
    there to the likelihood's sharper estimate as far as the two agree. A random mismatch rate
    keeps its prior, and the outcomes bound it. The likelihood must be a sum over rows.

    Parameters
    ----------
    model : pm.Model, optional
        With one pairing, and up to 1,000 continuous parameters.
    random_seed : int or Generator, optional
    progressbar : bool

    Examples
    --------
    >>> import numpy as np, pymc as pm, pm_shuffle as pms
    >>> x = np.linspace(-5, 5, 100)
    >>> y = 2 * np.where(np.arange(100) % 11, x, -x) + np.sin(40 * x)  # ten wrong links
    >>> with pm.Model():
    ...     perm = pms.HammingPermutation("perm", 100, mismatch_rate=0.1)
    ...     _ = pm.Normal("y", (pm.Flat("slope") * x)[perm], pm.HalfFlat("sigma"), observed=y)
    ...     fit = adjust(random_seed=1, progressbar=False)
    >>> float(fit.naive["slope"].round(1)), float(fit.params["slope"].round(1))
    (1.5, 2.0)
    """
    model, rng = modelcontext(model), get_random_generator(random_seed)
    columns = SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    with Progress(*columns, disable=not progressbar) as progress, np.errstate(all="ignore"):
        progress.add_task("Adjusting")
        compiled = compile_model(model)
        check_start(compiled, compiled.initial_point(0))
        analysis, naive, scales, _, settled = fit_naively(model, compiled, _MOST_PARAMETERS)
        if has_rate(analysis) and (rate := Rate(analysis)).is_invertible:
            if not analysis.weighs_rows():
                raise ValueError(
                    "`adjust` cannot weigh this likelihood's rows. Sum them as floats."
                )
            answer = ByRate(analysis, rate, scales, rng).answer()
        elif analysis.is_weighted:
            raise ValueError(
                "`adjust` takes a weighted likelihood only where most links are right: under "
                "HammingPermutation or FalseLinks, in blocks that are not fully shuffled. Other "
                "priors rest on each row's law, and a density raised to a weight is not one."
            )
        else:
            answer = by_links(model, analysis, scales, rng)
        reporter = _Reporter(analysis, answer, _signature(analysis, naive), naive)
        columns_of, draws = reporter.columns(answer)
    converged = settled and answer.converged and all(np.isfinite(x).all() for x in draws.values())
    notes = [f"{answer.model_share:.0%} of the slopes' weight rests on the outcome model."]
    notes += [*answer.notes, *[_WEIGHTED] * analysis.is_weighted]
    if not converged:
        notes.append("The fit did not converge: the data may say little about some parameter.")
        logging.getLogger("pymc").warning(notes[-1])
    return AdjustedFit(
        columns_of["estimate"],
        columns_of["standard_error"],
        {name: (low, columns_of["high"][name]) for name, low in columns_of["low"].items()},
        reporter.of_outcome(reporter.not_by_row(compiled.scales.constrain(naive))),
        answer.model_share,
        bool(converged),
        notes,
        draws,
        Naming(model),
        reporter.at_rate if answer.at_rate else None,
    )


def _signature(analysis: Analysis, point: Any) -> float:
    """A number that changes with the model's data."""
    return analysis.slice.at(point)(analysis.layout.pack(point))[0]


@dataclass
class _Reporter:
    """From answers on the unconstrained scale to the model's named variables."""

    analysis: Analysis
    answer: Answer
    signature: float
    naive: Values

    def columns(self, answer: Answer) -> tuple[dict[str, Values], Values]:
        scales = self.analysis.compiled.scales
        params = self.not_by_row(scales.constrain(answer.point))
        draws = scales.constrain_all(answer.point, answer.draws)
        draws = {name: draws[name] for name in params}
        return describe(params, draws), draws

    def not_by_row(self, values: Values) -> Values:
        """Without deterministics such as Bambi's `mu`, which would swamp a summary."""
        derived, rows = self.analysis.compiled.scales.derived, (self.analysis.structure.n,)
        return {k: x for k, x in values.items() if k not in derived or x.shape[:1] != rows}

    def of_outcome(self, values: Values) -> Values:
        compiled, rates = self.analysis.compiled, self.analysis.rate_names
        graphs = compiled.scales.graphs
        return {k: x for k, x in values.items() if not compiled.used_by([graphs[k]]) & rates}

    @np.errstate(all="ignore")
    def at_rate(self, rate: float) -> dict[str, Values]:
        assert self.answer.at_rate is not None
        if not np.isclose(_signature(self.analysis, self.naive), self.signature, 1e-12, 0):
            raise ValueError("The model's data have changed since this fit. Call `adjust` again.")
        found = self.columns(self.answer.at_rate(rate))[0]
        return {key: self.of_outcome(values) for key, values in found.items()}
