"""The talk's three searches: single shot, Algorithm 1 and Algorithm 2."""

from collections.abc import Callable

import numpy as np

from pm_shuffle.cca.families.family import FRANK
from pm_shuffle.cca.pairs.identification import spare_information
from pm_shuffle.cca.pairs.model import PairModel
from pm_shuffle.cca.search.orientation import search_orientation
from pm_shuffle.cca.search.problem import Outcome, Problem
from pm_shuffle.cca.silva.laplace import BlockPosteriors
from pm_shuffle.cca.silva.penalised_score import Beliefs, PenalisedScore, maximise


def single_shot_search(problem: Problem) -> Outcome:
    """Fit without edges, add every edge that would raise PCL on its own, and fit again."""
    signs = search_orientation(problem)
    score = maximise(problem.model([], FRANK, signs), problem.plain.vector)
    gains, outcome = score.addition_gains(problem.tables.testable), Outcome(score.vector)
    problem.admit(outcome, np.argsort(-gains)[: (gains > 0).sum()], gains, _effects(score))
    score = maximise(problem.model(outcome.pairs, FRANK, signs), score.vector)
    outcome.vector, outcome.converged = score.vector, score.converged
    outcome.stopped = outcome.stopped or "every pair that misfit was considered once"
    return outcome


def pairwise_search(problem: Problem) -> Outcome:
    """Algorithm 1: maximise PCL over the parameters, then over graphs one edge away."""
    return _climb(problem, lambda model, vector: None)


def latent_search(problem: Problem) -> Outcome:
    """Algorithm 2: maximise Q over the parameters, then PCL over graphs one edge away."""
    return _climb(problem, BlockPosteriors(problem.plain.model).beliefs)


def _climb(problem: Problem, beliefs: Callable[[PairModel, np.ndarray], Beliefs | None]) -> Outcome:
    signs, outcome = search_orientation(problem), Outcome(problem.plain.vector)
    visited = set()
    while True:
        model = problem.model(outcome.pairs, FRANK, signs)
        score = maximise(model, outcome.vector, beliefs(model, outcome.vector))
        outcome.vector, outcome.converged = score.vector, score.converged
        problem.report(f"step {len(outcome.path)}, {len(outcome.pairs)} edges")
        # Algorithm 2 climbs two scores in turn, which can lead in a circle.
        if tuple(outcome.pairs) in visited:
            outcome.stopped = "the search came back to an earlier graph"
            return outcome
        visited.add(tuple(outcome.pairs))

        refusals = problem.refusals(outcome, _effects(score))
        gains = score.addition_gains(refusals == "")
        gains[model.edge_pairs] = score.removal_gains()
        best = int(np.argmax(gains))
        if gains[best] <= 0:
            break
        outcome.toggle(best, gains[best])
    for pair in np.flatnonzero(score.addition_gains(problem.tables.testable) > 0).tolist():
        problem.leave_out(outcome, pair, refusals[pair])
    outcome.stopped = outcome.stopped or "no allowed change of one edge raises the score"
    return outcome


def _effects(score: PenalisedScore) -> np.ndarray:
    """Foresee the residual correlation at each pair once it no longer pulls on the loadings."""
    model, vector = score.model, score.vector
    misfit = model.statistics.correlation - model.pattern.correlations(vector)
    return misfit / model.residual_scale(vector) / spare_information(model, vector).clip(0.1)
