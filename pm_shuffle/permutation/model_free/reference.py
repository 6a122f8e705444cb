"""The model-free slopes that the exact fits are held against."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from pymc import Model
from scipy import stats

from pm_shuffle.permutation.model.compiled import CompiledModel
from pm_shuffle.permutation.model_free import moments
from pm_shuffle.permutation.model_free.analysis import Analysis, Estimate, predictor_names
from pm_shuffle.permutation.model_free.copula import apparent_shares
from pm_shuffle.permutation.model_free.means import fit_means
from pm_shuffle.permutation.model_free.mixture import Mixture, mixture_partners
from pm_shuffle.permutation.model_free.naive import fit_naively
from pm_shuffle.permutation.model_free.partners import Partners
from pm_shuffle.permutation.model_free.rates import Rate, has_rate
from pm_shuffle.permutation.structures import FalseLinks

_MOST_PARAMETERS, _MOST_ENTRIES = 150, 12  # to fit, and to compare
_BEYOND_NOISE = 3.5  # standard deviations
_LEAST_NOISE = 0.25  # of the estimate's variance, since a posterior's mean is not its mode
_STRANGERS = "model_free_strangers"
_KEY = re.compile(r"model_free_(\d+)_(.*)", re.DOTALL)


@np.errstate(all="ignore")
def reference_figures(model: Model, compiled: CompiledModel) -> dict[str, float]:
    """Each estimate, and how far chance may put an exact fit from it.

    They are scalars by name, so that a trace can carry them as sample statistics.
    """
    try:
        naive = fit_naively(model, compiled, _MOST_PARAMETERS)
        found = _fit(model, naive.analysis)
    except (NotImplementedError, ValueError):  # `adjust` says why; an exact fit goes on
        return {}
    if found is None:
        return {}
    analysis, scales = naive.analysis, compiled.scales
    x, root = analysis.origin + analysis.basis @ found.u, analysis.basis @ found.noise
    estimates = scales.constrain(analysis.point(found.u))
    errors = scales.errors(analysis.start, analysis.layout, x, root)
    slopes = predictor_names(compiled) - naive.effects - naive.scales
    names = [each.name for each in model.free_RVs if model.rvs_to_values[each].name in slopes]
    entries = sorted((k, name) for name in names for k in range(estimates[name].size))
    return found.figures | {
        f"model_free{part}_{k}_{name}": float(values[name].flat[k])
        for k, name in entries[:_MOST_ENTRIES]
        for part, values in (("", estimates), ("_noise", errors))
    }


class _Found(NamedTuple):
    u: np.ndarray
    noise: np.ndarray
    figures: dict[str, float]


def _fit(model: Model, analysis: Analysis) -> _Found | None:
    rng, naive = np.random.default_rng(0), np.zeros(analysis.size)
    rate = Rate(analysis) if has_rate(analysis) else None
    if rate is None or not rate.is_invertible:
        if analysis.rate_names:
            return None  # the prior's link probabilities are not known yet
        estimate = fit_means(model, analysis, analysis.scorer(analysis.start)[1], rng)
        return estimate and _Found(estimate.u, _noise(estimate), {})
    if not analysis.weighs_rows():
        return None
    partners, rates, doubt = Partners(analysis, moments.layer_count(analysis), rng), rate.rates, 0
    if rate.is_random:
        posterior = rate.bounded_by(apparent_shares(analysis, partners, rates, naive))
        low, middle, high = rate.quantiles(posterior, [0.16, 0.5, 0.84])[0]
        # The adjustment grows about as the odds of a wrong link do.
        rates, doubt = rate.with_mean(middle), (high - low) / 2 / (middle * (1 - middle))
    pairs = moments.moment_pairs(partners, rates)
    estimate = moments.fit_moments(analysis, partners, pairs, analysis.as_linked, naive)
    noise = np.column_stack([_noise(estimate), doubt * estimate.u])
    few_stand_ins = isinstance(analysis.structure, FalseLinks) and partners.is_small.any()
    return _Found(estimate.u, noise, _strangers(analysis, rates, rng) if few_stand_ins else {})


def _strangers(analysis: Analysis, rates: np.ndarray, rng: np.random.Generator) -> dict[str, float]:
    """The share of small blocks' false links that are unlike the block's rows, if beyond noise."""
    mixture = Mixture(analysis, *mixture_partners(analysis, rng), rates)
    settled = mixture.solve(np.zeros(analysis.size)) is not None
    is_clear = settled and mixture.outside_evidence > _BEYOND_NOISE**2 / 2
    return {_STRANGERS: mixture.outside if is_clear else 0.0}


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
    if _STRANGERS in figures and (share := np.ravel(figures[_STRANGERS])[0]) > 0:
        return (
            f"The blocks of `FalseLinks` are too small for this fit. It takes a false link's "
            f"covariates from another row of its block, but about {share:.0%} of the false links "
            "fit none of those. The noise then comes out too large, and the slopes and the rate "
            "too small. Pass wider `blocks` or none, or use pm_shuffle.adjust, which allows for it."
        )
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
