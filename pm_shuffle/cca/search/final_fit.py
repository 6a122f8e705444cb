"""The estimates for the graph that a search ends in, whichever search it was."""

from dataclasses import dataclass, replace

import numpy as np

from pm_shuffle.cca.pairs.fit import PairFit, least_squares
from pm_shuffle.cca.pairs.model import PairModel
from pm_shuffle.cca.pairs.precision import DiagonalPrecision
from pm_shuffle.cca.search.orientation import edge_orientation
from pm_shuffle.cca.search.pooling import PooledModel
from pm_shuffle.cca.search.problem import BELOW_FLOOR, Outcome, Problem
from pm_shuffle.cca.silva.penalised_score import PenalisedScore

# A Frank edge has all but reached its limit here.
_STRONGEST_THETA = 35.0
# A pair is out of reach if it lies this many standard errors beyond what its edge can do.
_OUT_OF_REACH = 3.0
_BOUNDARY = 0.985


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
    errors: dict[str, np.ndarray]
    effect: np.ndarray
    effect_error: np.ndarray
    unreachable: np.ndarray
    boundary: np.ndarray


def final_fit(problem: Problem, outcome: Outcome, family: str) -> FinalFit:
    """Fit the outcome's graph, less any edge whose fitted effect is below the floor."""
    variance = problem.plain.model.statistics.variance
    while True:
        free = _pooled_fit(problem.model(outcome.pairs), variance, outcome.vector)
        sizes = np.abs(free.dependence)
        if sizes.min(initial=np.inf) >= problem.min_effect:
            break
        weakest = outcome.pairs[np.argmin(sizes)]
        outcome.toggle(weakest, np.nan)
        problem.leave_out(outcome, weakest, BELOW_FLOOR)
    shared, effect = free.vector[: free.model.n_shared], free.dependence
    errors = free.standard_errors()
    effect_error, boundary = errors["dependence"], _at_boundary(free)
    if not outcome.pairs:
        return FinalFit(free, errors, effect, effect_error, effect != 0, boundary)

    if family == "frank":
        signs = edge_orientation(problem, outcome.pairs, shared, effect)
        model = problem.model(outcome.pairs, family, signs)
        turned = np.sign(effect) * signs[model.graph.edge_items].prod(axis=1)
        limit = np.append(shared, turned * _STRONGEST_THETA)
        beyond = -np.sign(effect) * _shortfall(model, limit)
        unreachable = beyond > _OUT_OF_REACH * effect_error
        # An edge that falls short would bend the loadings, so its pair has no say in them.
        variance = variance.copy()
        variance[model.edge_pairs[unreachable]] = np.inf
        theta = PenalisedScore(model, shared).curves.posterior_mean()
        fit = _pooled_fit(model, variance, np.append(shared, theta))
        errors = fit.standard_errors()
        stuck = np.append(np.zeros(len(shared), dtype=bool), unreachable)
        fit = replace(fit, vector=np.where(stuck, limit, fit.vector))
        errors["dependence"][unreachable] = np.nan
    else:
        fit = _pooled_fit(problem.model(outcome.pairs, family), variance, shared)
        errors = fit.standard_errors()
        unreachable = np.abs(_shortfall(fit.model, fit.vector)) > _OUT_OF_REACH * effect_error
    fit = replace(fit, converged=fit.converged and free.converged)
    return FinalFit(fit, errors, effect, effect_error, unreachable, boundary)


def _pooled_fit(model: PairModel, variance: np.ndarray, start: np.ndarray) -> PairFit:
    """Alternate between weighted least squares and learning the prior on the slopes."""
    pooled = PooledModel(model.statistics, model.graph, model.family)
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


def _at_boundary(fit: PairFit) -> np.ndarray:
    """Flag the shared parameters that one step without the prior would take to ±1."""
    model = fit.model
    misfit, jacobian = model.misfit(fit.vector)
    weighted = fit.precision.times(jacobian)
    curvature = (jacobian.T @ weighted).toarray() + np.eye(len(fit.vector))
    unbounded = fit.vector - np.linalg.solve(curvature, weighted.T @ misfit)
    return np.abs(unbounded[: model.n_shared]) > _BOUNDARY
