"""The estimates for the graph that a search ends in, whichever search it was."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from pm_shuffle.cca.families.family import FRANK, EdgeFamily
from pm_shuffle.cca.families.residuals import residual_correlation
from pm_shuffle.cca.laws.elimination import GraphTooWideError, elimination_order
from pm_shuffle.cca.laws.parameters import Parameters
from pm_shuffle.cca.pairs import indices
from pm_shuffle.cca.pairs.fit import PairFit, least_squares, toward_likelihood
from pm_shuffle.cca.pairs.model import PairModel
from pm_shuffle.cca.pairs.precision import DiagonalPrecision
from pm_shuffle.cca.search.doubt import errors_with_doubt
from pm_shuffle.cca.search.edge_integrals import EdgeCurves
from pm_shuffle.cca.search.orientation import edge_orientation
from pm_shuffle.cca.search.pooling import PooledModel
from pm_shuffle.cca.search.problem import BELOW_FLOOR, Outcome, Problem

# A Frank edge has all but reached its limit here.
_STRONGEST_THETA = 35.0
# A pair is out of reach if it lies this many standard errors beyond what its edge can do.
_OUT_OF_REACH = 3.0
# A Frank edge's effect on a polychoric correlation differs from its residuals' by less than this.
_SKEW = 0.15
# Frank edges fit as well if they add no more than this to the χ², and 1 for each edge.
_AS_WELL = 6.0


@dataclass(frozen=True)
class FinalFit:
    """A graph's fit in its family, and its fit with Gaussian edges, which measures their effects.

    Attributes
    ----------
    errors, loading_errors : Parameters, ndarray
        With the doubt about the graph.
    unreachable : ndarray of bool, shape (edges,)
    tests : tuple of Test
        Of the model, and of independence.
    """

    fit: PairFit
    normal: PairFit
    errors: Parameters
    loading_errors: np.ndarray
    unreachable: np.ndarray
    tests: tuple[indices.Test, indices.Test]


def final_fit(
    problem: Problem, outcome: Outcome, family: EdgeFamily | None, turned: np.ndarray | None
) -> FinalFit:
    """Fit the outcome's graph, less any addition whose fitted size is below the floor.

    Without a family, the edges are Frank's if those fit as well as Gaussian ones. ``turned`` flags
    the items that Frank edges see reversed, unless those are to be learned.
    """
    normal = _turned_as_given(problem, fit_above_floor(problem, outcome))
    problem = problem.with_graph(normal.model.graph)
    fit, unreachable = normal, _falls_short(normal, normal.model, normal.vector, 0)
    # Only Gaussian edges can take the better weights, which sparse blanks need.
    refit = toward_likelihood(normal)
    if not outcome.pairs:
        fit = replace(normal, model=problem.model([], family or FRANK))
    elif family is FRANK or (family is None and refit is normal and _frank_may_serve(normal)):
        frank, lost = _frank_fit(problem, normal, turned)
        if family or not (lost.any() or _squares(frank) > _squares(normal) + _AS_WELL + len(lost)):
            fit, unreachable = replace(frank, converged=frank.converged and normal.converged), lost
    tests = indices.tests(normal, max(_squares(fit) - _squares(normal), 0))
    if fit.vector is normal.vector and refit is not normal:
        normal, fit = refit, replace(refit, model=fit.model)
    source = fit if outcome.pairs else normal
    errors, of_loadings = errors_with_doubt(source, outcome)
    errors.dependence[unreachable] = np.nan
    return FinalFit(fit, normal, errors, of_loadings, unreachable, tests)


def fit_above_floor(problem: Problem, outcome: Outcome) -> PairFit:
    """Fit Gaussian edges, and drop the weakest additions while they are below the floor."""
    problem, vector = problem.with_graph(outcome.graph or problem.graph), outcome.vector
    matrices = problem.model([]).pattern.matrices(vector)
    while True:
        model = problem.model(outcome.pairs)
        fit = _pooled_fit(model, model.statistics.variance, model.pattern.vector(*matrices))
        loading, _, effect = model.split(fit.vector)
        sizes = np.abs(np.append(loading, effect))
        sizes[: problem.n_required] = np.inf
        sizes[len(loading) :][np.isin(outcome.pairs, problem.required_pairs)] = np.inf
        for factor in range(problem.open_loadings.shape[1], model.pattern.shape[1]):
            own = np.flatnonzero(model.pattern.factor == factor)
            sizes[own[np.argsort(sizes[own])[-3:]]] = np.inf  # a wording factor keeps three items
        if sizes.min() >= problem.min_effect:
            return fit
        # Dropping one moves the others, so only those well below the floor go together.
        weak = sizes <= max(sizes.min(), 0.7 * problem.min_effect)
        for pair in np.compress(weak[len(loading) :], outcome.pairs):
            outcome.toggle(pair, np.nan)
            problem.leave_out(outcome, pair, BELOW_FLOOR)
        kept = model.graph.loadings[:, ~weak[: len(loading)]][:, problem.n_required :]
        problem = problem.with_graph(problem.graph_with(problem.graph, kept))
        matrices = model.pattern.matrices(fit.vector)


def _turned_as_given(problem: Problem, fit: PairFit) -> PairFit:
    """Anchor any factor that the additions have turned against the fit of the user's graph."""
    graph, n_items = fit.model.graph, len(fit.model.graph.items)
    before = problem.plain.vector[:n_items]
    agreement, anchors = before * fit.vector[:n_items], {}
    for index, factor in enumerate(graph.factors):
        if agreement[own := graph.item_factor == index].sum() < 0:
            anchors[factor] = graph.items[np.argmin(np.where(own, fit.vector[:n_items], np.inf))]
    if not anchors:
        return fit
    model = replace(fit.model, graph=graph.replace(anchors=anchors | graph.anchors))
    return replace(fit, model=model, vector=model.orient(fit.vector))


def _pooled_fit(model: PairModel, variance: np.ndarray, start: np.ndarray) -> PairFit:
    """Alternate between weighted least squares and learning the prior on the slopes."""
    pooled = PooledModel(model.statistics, model.graph)
    vector = model.within_bounds(
        np.pad(start, (0, model.n_shared + len(model.edge_pairs) - len(start)))
    )
    precision = DiagonalPrecision(variance)
    for tolerance in 1e-2, 1e-2, 1e-7:
        pooled = pooled.relearn(vector, PairFit(pooled, vector, precision).bread)
        fit = least_squares(pooled, precision, vector, tolerance)
        vector = fit.vector
    return fit


@cache
def _greatest_effect(degree1: int, degree2: int) -> float:
    return residual_correlation(degree1, degree2, _STRONGEST_THETA)


def _frank_may_serve(normal: PairFit) -> bool:
    """Rule out, without a fit, a graph that is too wide or whose edges are far too strong."""
    graph = normal.model.graph
    try:
        elimination_order(graph)
    except GraphTooWideError:
        return False
    reach = [_greatest_effect(*each) for each in np.sort(graph.degree[graph.edge_items]).tolist()]
    least = (
        np.abs(normal.parameters.dependence) - _OUT_OF_REACH * normal.standard_errors().dependence
    )
    return bool((least < np.add(reach, _SKEW)).all())


def _frank_fit(
    problem: Problem, normal: PairFit, is_reversed: np.ndarray | None
) -> tuple[PairFit, np.ndarray]:
    """Return the fit of the best-turned graph, and which edges are out of reach."""
    pairs, (shared, effect) = (
        normal.model.edge_pairs.tolist(),
        np.split(normal.vector, [normal.model.n_shared]),
    )
    if is_reversed is None:
        signs = edge_orientation(problem, pairs, shared, effect)
    else:
        signs = np.where(is_reversed, -1, 1)
    model = problem.model(pairs, FRANK, signs)
    turned = np.sign(effect) * signs[model.graph.edge_items].prod(axis=1)
    limit = np.append(shared, turned * _STRONGEST_THETA)
    unreachable = _falls_short(normal, model, limit, np.sign(effect))
    # An edge that falls short would bend the loadings, so its pair has no say in them.
    variance = model.statistics.variance.copy()
    variance[model.edge_pairs[unreachable]] = np.inf
    theta = EdgeCurves.of_edges(model, shared).posterior_mean()
    fit = _pooled_fit(model, variance, np.append(shared, theta))
    stuck = np.append(np.zeros(len(shared), dtype=bool), unreachable)
    return replace(fit, vector=np.where(stuck, limit, fit.vector)), unreachable


def _squares(fit: PairFit) -> float:
    return (fit.model.misfit(fit.vector)[0] ** 2 / fit.model.statistics.variance).sum()


def _falls_short(
    normal: PairFit, model: PairModel, vector: np.ndarray, side: np.ndarray | int
) -> np.ndarray:
    """Flag the edges whose pair lies far beyond a model, on the given side or else on either."""
    gap = -(model.misfit(vector)[0] / np.sqrt(model.statistics.variance))[model.edge_pairs]
    error = normal.standard_errors().dependence * model.residual_scale(vector)[model.edge_pairs]
    gap /= np.maximum(error / np.sqrt(model.statistics.variance[model.edge_pairs]), 1)
    return np.where(side, side * gap, np.abs(gap)) > _OUT_OF_REACH
