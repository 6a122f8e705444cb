"""A posterior probability for every edge and cross-loading, from several chains.

Real questionnaires have several modes: either of two clusters of items can stand for a factor,
while edges join the other. A chain is hot enough to cross between modes only while it cools. So
chains cool from different starts, until two agree on the mode of the greatest mass.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from pm_shuffle.cca.pairs.identification import identified_run
from pm_shuffle.cca.pairs.model import PairModel
from pm_shuffle.cca.pairs.precision import DiagonalPrecision
from pm_shuffle.cca.search import wording
from pm_shuffle.cca.search.background import sampling_errors, with_background
from pm_shuffle.cca.search.chain import Chain, Round
from pm_shuffle.cca.search.problem import Outcome, Problem

_KEPT_ROUNDS, _KEPT_SWEEPS = 4, 120
# Two chains serve if the answer is clear. Otherwise there are at least a few.
_FEW_CHAINS, _MOST_CHAINS = 5, 12
# Chains share a mode if no loading differs by more. A log mass has about this error.
_SAME_MODE, _MASS_ERROR = 0.08, 2.0
_HOPELESS = 20.0
# A dispersion, and a number of additions an item, that show a background of slight misfits.
_DISPERSED, _CROWD = 1.5, 1.75
# Its size is then that of all the edges below this one.
_SLIGHT = 0.2


class _Run(NamedTuple):
    chain: Chain
    mean: Round

    def agrees(self, other: "_Run") -> bool:
        """Tell whether two runs found one mode."""
        mine, theirs = self.mean.loadings, other.mean.loadings
        return mine.shape == theirs.shape and np.abs(mine - theirs).max() < _SAME_MODE


def posterior_search(problem: Problem) -> Outcome:
    """Keep the edges and cross-loadings that are more likely than not, the largest first."""
    runs, misfit = _run_chains(problem)
    best = runs[0]
    alike = [run for run in runs if run.agrees(best) and _gap(best, run) < 4 * _MASS_ERROR]
    mean, graph = _mean([run.mean for run in alike]), best.chain.graph
    graph = problem.graph_with(graph, _admitted_loadings(problem, best.chain, mean))
    outcome = Outcome(
        PairModel(best.chain.model.statistics, graph).pattern.vector(mean.loadings, mean.corr),
        sorted(problem.required_pairs),
        probability=np.where(problem.tables.testable, mean.probability, np.nan),
        converged=_is_confirmed(runs) and any(run.chain.settled for run in alike),
        notes=_notes(runs, alike, misfit),
        graph=graph,
        loading_probability=mean.loading_probability,
        rivals=_rivals(runs),
    )
    likely = np.flatnonzero(mean.probability > 0.5)
    ranked = likely[np.argsort(-np.abs(mean.effect[likely]))]
    # These effects are shrunk. The final fit decides on those that may reach the floor.
    problem.with_graph(graph).admit(outcome, ranked, mean.probability, 3 * mean.effect)
    outcome.stopped = outcome.stopped or "no other edge is more likely than not"
    return outcome


def _run_chains(problem: Problem) -> tuple[list[_Run], float]:
    """Return the runs, the greatest mass first, and the dispersion that the background explains."""
    plain = problem.plain
    errors, worded = sampling_errors(problem), wording.candidate(problem)
    loadings = plain.model.pattern.matrices(plain.vector)[0]
    # Random numbers go to the items in an order that ignores the user's.
    rank = np.argsort(np.argsort(np.abs(loadings).sum(axis=1).round(6), stable=True))

    def cooled(index: int, is_worded: bool = False) -> Chain:
        problem.report(f"chain {index + 1}")
        graph, start = worded if worded and is_worded else (problem.graph, loadings)
        start = start * (problem.rng.uniform(0.4, 1.2, len(rank))[rank, None] if index else 1)
        chain = Chain.start(problem, errors, graph, start)
        chain.warm_up()
        return chain

    first = [cooled(index) for index in range(2)]
    calmest, misfit = min(first, key=lambda chain: chain.dispersion), 1.0
    if _is_rough(calmest):
        misfit = float(np.clip(calmest.excess(_SLIGHT), 1, errors.allowance))
        errors = with_background(problem, errors, misfit)
        first = [cooled(index) for index in range(2)]
    # Masses compare only at one dispersion.
    dispersion = min(chain.dispersion for chain in first)
    runs: list[_Run] = []

    def add(chain: Chain) -> None:
        rounds = [chain.advance(_KEPT_SWEEPS, dispersion) for _ in range(_KEPT_ROUNDS)]
        runs.append(_Run(chain, _mean(rounds)))
        runs.sort(key=lambda run: -run.mean.log_mass)

    for chain in first:
        add(chain)
    if worded is not None:
        add(cooled(0, is_worded=True))
    for index in range(2, _MOST_CHAINS):
        if _is_confirmed(runs) and (index >= _FEW_CHAINS or _is_clear(runs)):
            break
        # The runner-up's kind of model gets a third of the chains, if it is close.
        leader = runs[1] if index % 3 == 0 and _gap(*runs[:2]) < _HOPELESS else runs[0]
        add(cooled(index, is_worded=leader.chain.graph != problem.graph))
    return runs, misfit


def _is_rough(chain: Chain) -> bool:
    """Tell whether the model misfits, or fits only by a crowd of additions."""
    n_added = chain.last.probability.sum() + chain.last.loading_probability.sum()
    return chain.dispersion > _DISPERSED or n_added > _CROWD * len(chain.graph.degree)


def _gap(best: _Run, other: _Run) -> float:
    return best.mean.log_mass - other.mean.log_mass


def _is_confirmed(runs: list[_Run]) -> bool:
    """Tell whether a second run found the best mode, or one as good, which the errors allow for."""
    return any(run.agrees(runs[0]) or _gap(runs[0], run) < _MASS_ERROR for run in runs[1:])


def _is_clear(runs: list[_Run]) -> bool:
    """Tell whether no run has a rival mode, and the model fits or the best two have one graph."""
    best, second = (
        np.append(x.mean.probability, x.mean.loading_probability) > 0.5 for x in runs[:2]
    )
    is_alone = all(run.agrees(runs[0]) or _gap(runs[0], run) > _HOPELESS for run in runs)
    return is_alone and (not runs[0].chain.errors.is_rough or np.array_equal(best, second))


def _mean(rounds: list[Round]) -> Round:
    *fields, draws = zip(*rounds, strict=True)
    return Round._make([*(np.mean(each, axis=0) for each in fields), np.concatenate(draws)])


def _admitted_loadings(problem: Problem, chain: Chain, mean: Round) -> np.ndarray:
    """Return the items and factors of the likely loadings that are identified and in budget."""
    likely = np.argwhere(mean.loading_probability > 0.5)
    likely = likely[np.argsort(-np.abs(mean.loadings[*likely.T]))]
    # A wording factor needs some loadings before there is a model to ask.
    n_sure = 3 * (chain.graph != problem.graph)
    sure = np.flatnonzero(likely[:, 1] == len(mean.corr) - 1)[:n_sure].tolist()

    def model(rows: list[int]) -> PairModel:
        return PairModel(
            chain.model.statistics, problem.graph_with(chain.graph, likely[sure + rows].T)
        )

    rows = sure + identified_run(model, [row for row in range(len(likely)) if row not in sure])
    places = likely[rows[: int(min(len(rows), problem.max_cross_loadings))]]
    return places[np.lexsort(places.T)].T


def _rivals(runs: list[_Run]) -> tuple[np.ndarray, np.ndarray]:
    """Return all runs' draws in the best one's shape, weighted as far as masses can be trusted."""
    n_rows, n_factors = runs[0].mean.draws.shape[1:]
    padded = [
        np.pad(run.mean.draws, [(0, 0), (0, 1), (0, 1)])[:, :n_rows, :n_factors] for run in runs
    ]
    weights = softmax([run.mean.log_mass / _MASS_ERROR for run in runs])
    return np.concatenate(padded), np.repeat(weights / len(padded[0]), len(padded[0]))


def _notes(runs: list[_Run], alike: list[_Run], misfit: float) -> list[str]:
    """Say what the probabilities rest on, where that is unusual."""
    chain, notes = runs[0].chain, []
    if misfit > _DISPERSED:
        notes.append(
            f"The pairs without an edge misfit {misfit:.1f} times as much as sampling "
            "error explains. The probabilities are those of standing out from that background."
        )
    if any(not run.agrees(runs[0]) and _gap(runs[0], run) < 3 * _MASS_ERROR for run in runs):
        notes.append(
            f"{len(alike)} of {len(runs)} chains found this graph, and others one that fits about "
            "as well. The standard errors allow for both."
        )
    if isinstance(chain.errors.precision, DiagonalPrecision):
        notes.append("So many pairs are untestable that the others are taken as independent.")
    return notes
