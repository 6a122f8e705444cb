"""The model-free slopes that the exact fits are held against."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from pymc import Model
from scipy import stats

from pm_shuffle.permutation.model.compiled import CompiledModel
from pm_shuffle.permutation.model.objective import Layout
from pm_shuffle.permutation.model.parameters import hierarchies, parameter_sizes
from pm_shuffle.permutation.model_free import moments
from pm_shuffle.permutation.model_free.analysis import Analysis, Estimate, predictor_names, refusal
from pm_shuffle.permutation.model_free.copula import apparent_shares
from pm_shuffle.permutation.model_free.means import fit_means
from pm_shuffle.permutation.model_free.multilevel import Multilevel
from pm_shuffle.permutation.model_free.partners import Partners
from pm_shuffle.permutation.model_free.rates import Rate, has_rate

_MOST_PARAMETERS, _MOST_ENTRIES = 150, 12  # to fit, and to compare
_BEYOND_NOISE = 3.5  # standard deviations
_LEAST_NOISE = 0.25  # of the estimate's variance, since a posterior's mean is not its mode
_KEY = re.compile(r"model_free_(\d+)_(.*)", re.DOTALL)


class Reference:
    """Its figures are scalars by name, so that a trace can carry them as sample statistics."""

    def __init__(self, model: Model, compiled: CompiledModel) -> None:
        self.model, self.compiled, self.start = model, compiled, compiled.initial_point(0)
        self.entries: list[tuple[str, int]] = []
        try:
            sizes = parameter_sizes(model, self.start, "adjust", _MOST_PARAMETERS)
        except ValueError:
            return
        if refusal(compiled):
            return
        levels = hierarchies(model, compiled, sizes)
        self.held = {model.rvs_to_values[scale].name for _, scale in levels}
        slopes, grouped = predictor_names(compiled), {x for pair in levels for x in pair}
        for variable in sizes.keys() - grouped:
            if model.rvs_to_values[variable].name in slopes:
                self.entries += [(variable.name, k) for k in range(sizes[variable])]
        self.entries = sorted(self.entries, key=lambda each: each[::-1])[:_MOST_ENTRIES]

    def blank(self) -> dict[str, float]:
        return {
            f"model_free{part}_{k}_{name}": np.nan
            for name, k in self.entries
            for part in ("", "_noise")
        }

    @np.errstate(all="ignore")
    def figures(self) -> dict[str, float]:
        """Each estimate, and how far chance may put an exact fit from it. NaN if unknown."""
        try:
            found = self._fit() if self.entries else None
        except (NotImplementedError, ValueError):  # `adjust` says why; an exact fit goes on
            found = None
        if found is None:
            return self.blank()
        analysis, u, noise = found
        x, layout = analysis.origin + analysis.basis @ u, analysis.layout
        scales, root = self.compiled.scales, analysis.basis @ noise
        values = scales.constrain(analysis.point(u)), scales.errors(analysis.start, layout, x, root)
        figures = [float(each[name].flat[k]) for name, k in self.entries for each in values]
        return dict(zip(self.blank(), figures, strict=True))

    def _fit(self) -> tuple[Analysis, np.ndarray, np.ndarray] | None:
        analysis, rng = Analysis(self.compiled, self.start, self.held), np.random.default_rng(0)
        if not analysis.is_peak:
            return None
        if self.held:
            Multilevel.as_linked(analysis, self.held).fit()
        naive = np.zeros(analysis.size)
        rate = Rate(analysis) if has_rate(analysis) else None
        if rate is None or not rate.is_invertible:
            if Layout(sorted(analysis.rate_names), self.start).size:
                return None  # the prior's link probabilities are not known yet
            estimate = fit_means(self.model, analysis, analysis.scorer(analysis.start)[1], rng)
            return estimate and (analysis, estimate.u, _noise(estimate))
        if not analysis.weighs_rows():
            return None
        partners = Partners(analysis, moments.layer_count(analysis), rng)
        if not rate.is_random:
            estimate = moments.fit_moments(
                analysis, partners, rate.rates, analysis.as_linked, naive
            )
            return analysis, estimate.u, _noise(estimate)
        posterior = rate.bounded_by(apparent_shares(analysis, partners, rate.rates, naive))
        low, middle, high = rate.quantiles(posterior, [0.16, 0.5, 0.84])[0]
        estimate = moments.fit_moments(
            analysis, partners, rate.with_mean(middle), analysis.as_linked, naive
        )
        # The adjustment grows about as the odds of a wrong link do.
        doubt = (high - low) / 2 / (middle * (1 - middle))
        return analysis, estimate.u, np.column_stack([_noise(estimate), doubt * estimate.u])


def _noise(estimate: Estimate) -> np.ndarray:
    """A root of what the wrong links add to the estimate's variance."""
    total = np.linalg.cholesky(estimate.covariance + 1e-12 * np.eye(len(estimate.u)))
    clean = np.linalg.solve(total, np.linalg.solve(total, estimate.clean).T)
    values, vectors = np.linalg.eigh(clean)
    # A variance that rests on a few rows is itself in doubt, as in Student's test.
    squares = estimate.influence**2
    freedom = np.median(squares.sum(axis=0) ** 2 / (squares**2).sum(axis=0))
    widening = stats.t.isf(stats.norm.sf(_BEYOND_NOISE), max(freedom, 5)) / _BEYOND_NOISE
    return widening * total @ vectors * np.sqrt((1 - values).clip(_LEAST_NOISE, 1))


def disagreement(figures: Mapping[Any, Any], exact: Mapping[Any, Any]) -> str | None:
    """A sentence on the worst gap, if it is beyond noise. `exact` has estimates by variable."""
    gaps = []
    for key in figures:
        if (match := _KEY.fullmatch(str(key))) and (name := match[2]) in exact:
            values, entry = np.asarray(exact[name]), int(match[1])
            free, noise = (
                np.ravel(figures[each])[0] for each in (key, f"model_free_noise_{entry}_{name}")
            )
            place = (
                ", ".join(map(str, np.unravel_index(entry, values.shape))) if values.ndim else ""
            )
            label = f"{name}[{place}]" if place else name
            gaps.append(
                (
                    np.nan_to_num(abs(values.flat[entry] - free) / noise),
                    label,
                    values.flat[entry],
                    free,
                    noise,
                )
            )
    if not gaps or max(gaps)[0] < _BEYOND_NOISE:
        return None
    _, label, value, free, noise = max(gaps)
    return (
        f"The data do not follow the outcome model, and this fit relies on it: `{label}` is "
        f"{value:.3g} here, but {free:.3g} ± {noise:.2g} by the model-free estimate. Use "
        "pm_shuffle.adjust, which does not need the model to be true."
    )
