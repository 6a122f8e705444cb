"""The estimates for the graph that a search ends in, whichever search it was."""

from dataclasses import dataclass, replace

import numpy as np

from pm_shuffle.cca.families.family import FRANK, EdgeFamily
from pm_shuffle.cca.laws.parameters import Parameters
from pm_shuffle.cca.pairs.fit import PairFit, least_squares
from pm_shuffle.cca.pairs.model import PairModel
from pm_shuffle.cca.pairs.precision import DiagonalPrecision
from pm_shuffle.cca.search.edge_integrals import EdgeCurves
from pm_shuffle.cca.search.orientation import edge_orientation
from pm_shuffle.cca.search.pooling import PooledModel
from pm_shuffle.cca.search.problem import BELOW_FLOOR, Outcome, Problem

# A Frank edge has all but reached its limit here.
_STRONGEST_THETA = 35.0
# A pair is out of reach if it lies this many standard errors beyond what its edge can do.
_OUT_OF_REACH = 3.0


@dataclass(frozen=True)
class FinalFit:
    """A graph's fit in the user's family, and what the pairs say free of any family.

    Attributes
    ----------
    effect, effect_error : ndarray, shape (edges,)
        Each edge's residual correlation in the user's coding, and its standard error.
    unreachable : ndarray of bool, shape (edges,)
    boundary : ndarray of bool
        For each loading and factor correlation, whether the data push it to ±1.
    """

    fit: PairFit
    errors: Parameters
    effect: np.ndarray
    effect_error: np.ndarray
    unreachable: np.ndarray
    boundary: np.ndarray


def final_fit(problem: Problem, outcome: Outcome, family: EdgeFamily) -> FinalFit:
    """Fit the outcome's graph, less any edge whose fitted effect is below the floor."""
    free = _fit_above_floor(problem, outcome)
    shared, effect = np.split(free.vector, [free.model.n_shared])
    errors, model = free.standard_errors(), problem.model(outcome.pairs, family)
    effect_error = errors.dependence
    if not outcome.pairs:
        fit, unreachable = replace(free, model=model), effect != 0
    elif family.is_copula:
        fit, errors, unreachable = _frank_fit(problem, outcome.pairs, shared, effect, effect_error)
    else:
        fit = _pooled_fit(model, model.statistics.variance, shared)
        errors = fit.standard_errors()
        unreachable = np.abs(_shortfall(model, fit.vector)) > _OUT_OF_REACH * effect_error
    fit = replace(fit, converged=fit.converged and free.converged)
    return FinalFit(fit, errors, effect, effect_error, unreachable, free.at_boundary())


def _fit_above_floor(problem: Problem, outcome: Outcome) -> PairFit:
    """Fit free residual correlations, and drop the weakest edge while it is below the floor."""
    while True:
        model = problem.model(outcome.pairs)
        free = _pooled_fit(model, model.statistics.variance, outcome.vector)
        sizes = np.abs(free.parameters.dependence)
        if sizes.min(initial=np.inf) >= problem.min_effect:
            return free
        weakest = outcome.pairs[np.argmin(sizes)]
        outcome.toggle(weakest, np.nan)
        problem.leave_out(outcome, weakest, BELOW_FLOOR)


def _frank_fit(
    problem: Problem, pairs: list[int], shared: np.ndarray, effect: np.ndarray, error: np.ndarray
) -> tuple[PairFit, Parameters, np.ndarray]:
    """Return the fit of the best-turned graph, its errors, and which edges are out of reach."""
    signs = edge_orientation(problem, pairs, shared, effect)
    model = problem.model(pairs, FRANK, signs)
    turned = np.sign(effect) * signs[model.graph.edge_items].prod(axis=1)
    limit = np.append(shared, turned * _STRONGEST_THETA)
    unreachable = -np.sign(effect) * _shortfall(model, limit) > _OUT_OF_REACH * error
    # An edge that falls short would bend the loadings, so its pair has no say in them.
    variance = model.statistics.variance.copy()
    variance[model.edge_pairs[unreachable]] = np.inf
    theta = EdgeCurves.of_edges(model, shared).posterior_mean()
    fit = _pooled_fit(model, variance, np.append(shared, theta))
    errors = fit.standard_errors()
    errors.dependence[unreachable] = np.nan
    stuck = np.append(np.zeros(len(shared), dtype=bool), unreachable)
    return replace(fit, vector=np.where(stuck, limit, fit.vector)), errors, unreachable


def _pooled_fit(model: PairModel, variance: np.ndarray, start: np.ndarray) -> PairFit:
    """Alternate between weighted least squares and learning the prior on the slopes."""
    pooled = PooledModel(model.statistics, model.graph)
    vector = np.pad(start, (0, model.n_shared + len(model.edge_pairs) - len(start)))
    precision = DiagonalPrecision(variance)
    for tolerance in 1e-2, 1e-2, 1e-7:
        pooled = pooled.relearn(vector, PairFit(pooled, vector, precision).bread.diagonal())
        fit = least_squares(pooled, precision, vector, tolerance)
        vector = fit.vector
    return fit


def _shortfall(model: PairModel, vector: np.ndarray) -> np.ndarray:
    """Return each edge's implied less its observed correlation, on the residuals' scale."""
    return (model.misfit(vector)[0] / model.residual_scale(vector))[model.edge_pairs]
