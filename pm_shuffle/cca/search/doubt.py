"""Standard errors that allow for the other graphs that a search found plausible."""

import numpy as np

from pm_shuffle.cca.laws.parameters import Parameters
from pm_shuffle.cca.pairs.fit import PairFit
from pm_shuffle.cca.search.problem import Outcome


def errors_with_doubt(fit: PairFit, outcome: Outcome) -> tuple[Parameters, np.ndarray]:
    """Return the parameters' and the loadings' errors, with their distance from any rivals'."""
    errors, pattern = fit.standard_errors(), fit.model.pattern
    of_loadings = np.sqrt(fit.covariance.diagonal()[: len(pattern.item)])
    if outcome.rivals is None:
        return errors, of_loadings
    draws, weights = outcome.rivals
    loadings, corr = np.split(draws, [pattern.shape[0]], axis=1)
    sign = np.copysign(1, (loadings * pattern.matrices(fit.vector)[0]).sum(axis=1, keepdims=True))
    loading = (loadings * sign)[:, pattern.item, pattern.factor] - fit.vector[: len(pattern.item)]

    def added(error: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        return np.sqrt(error**2 + np.average(gaps**2, axis=0, weights=weights))

    # The stretch from loadings to slopes, to first order: a draw may lie beyond the boundary.
    shared, estimates = pattern.communalities(fit.vector), fit.parameters
    growth = ((loadings @ corr * loadings).sum(axis=2) - shared) / (1 - shared) / 2
    slope = loading / np.sqrt(1 - shared[pattern.item]) + estimates.slope * growth[:, pattern.item]
    cutpoints = np.nan_to_num(estimates.cutpoints, posinf=0) * growth[:, :, None]
    return Parameters(
        added(errors.corr, corr * sign * sign.mT - estimates.corr) * (errors.corr > 0),
        added(errors.slope, slope),
        added(errors.cutpoints, cutpoints),
        errors.dependence,
    ), added(of_loadings, loading)
