"""A posterior probability for every edge and cross-loading, from several chains.

Real questionnaires have several modes: either of two clusters of items can stand for a factor,
while edges join the other. A chain is hot enough to cross between modes only while it cools. So
chains cool from different starts, and the answer is the mode at the centre of their mass.
"""

from copy import deepcopy

import numpy as np

from pm_shuffle.cca.pairs.identification import identified_run
from pm_shuffle.cca.pairs.model import PairModel
from pm_shuffle.cca.pairs.precision import DiagonalPrecision
from pm_shuffle.cca.search.chains import starts, wording
from pm_shuffle.cca.search.chains.background import sampling_errors, with_background
from pm_shuffle.cca.search.chains.chain import Chain, Round
from pm_shuffle.cca.search.chains.runs import Run, Runs, mean_round
from pm_shuffle.cca.search.final_fit import fit_above_floor
from pm_shuffle.cca.search.problem import Outcome, Problem

_KEPT_ROUNDS, _KEPT_SWEEPS = 4, 120
# Two chains serve if the model fits and they agree, and a few if it fits. Otherwise a mode may be
# rare, and the number of chains is a budget over that of the items, within a range.
_FEW_CHAINS, _CHAIN_BUDGET, _MANY_CHAINS = 5, 900, (8, 36)
# A dispersion, and a number of additions an item, that show a background of slight misfits.
_DISPERSED, _CROWD = 1.5, 1.75
# Its size is then that of all the edges below this one.
_SLIGHT = 0.2


def posterior_search(problem: Problem) -> Outcome:
    """Keep the edges and cross-loadings that are more likely than not, the largest first."""
    outcome = _search(problem, wording.candidates(problem))
    if len((outcome.graph or problem.graph).factors) > len(problem.graph.factors):
        fit = fit_above_floor(problem, deepcopy(outcome))
        if wording.has_become_a_trait(problem, fit.model.pattern.matrices(fit.vector)[0]):
            return _search(problem, [])
    return outcome


def _search(problem: Problem, worded: list[starts.Start]) -> Outcome:
    runs, misfit = _run_chains(problem, worded)
    chain, mean = runs.central.chain, mean_round([run.mean for run in runs.alike])
    graph = problem.graph_with(chain.graph, _admitted_loadings(problem, chain, mean))
    outcome = Outcome(
        PairModel(chain.model.statistics, graph).pattern.vector(mean.loadings, mean.corr),
        sorted(problem.required_pairs),
        probability=np.where(problem.tables.testable, mean.probability, np.nan),
        converged=runs.is_confirmed
        and bool(runs.weights @ [x.chain.settled for x in runs.ranked] > 0.5),
        notes=_notes(runs, misfit),
        graph=graph,
        loading_probability=mean.loading_probability,
        rivals=runs.draws(),
    )
    likely = np.flatnonzero(mean.probability > 0.5)
    ranked = likely[np.argsort(-np.abs(mean.effect[likely]))]
    # These effects are shrunk. The final fit decides on those that may reach the floor.
    problem.with_graph(graph).admit(outcome, ranked, mean.probability, 3 * mean.effect)
    outcome.stopped = outcome.stopped or "no other edge is more likely than not"
    return outcome


def _run_chains(problem: Problem, worded: list[starts.Start]) -> tuple[Runs, float]:
    """Return the runs, and the dispersion that the background explains."""
    errors, given = sampling_errors(problem), starts.given(problem)

    def cooled(index: int, start: starts.Start) -> Chain:
        problem.report(f"chain {index + 1}")
        if index:
            start = (
                start.shaken(problem)
                if errors.is_rough and index % 5 > 1
                else start.scaled(problem)
            )
        chain = Chain.start(problem, errors, start)
        chain.warm_up()
        return chain

    first, others = [cooled(index, given) for index in range(2)], list(worded)
    calmest, misfit = min(first, key=lambda chain: chain.dispersion), 1.0
    if _is_rough(calmest):
        misfit = float(np.clip(calmest.excess(_SLIGHT), 1, errors.allowance))
        errors = with_background(problem, errors, misfit)
        first = [cooled(index, given) for index in range(2)]
        others += starts.exploratory(problem)
    # Masses compare only at one dispersion.
    dispersion = min(chain.dispersion for chain in first)

    def kept(chain: Chain, start: starts.Start) -> Run:
        rounds = [chain.advance(_KEPT_SWEEPS, dispersion) for _ in range(_KEPT_ROUNDS)]
        return Run(start, chain, mean_round(rounds))

    runs = Runs().plus(kept(first[0], given)).plus(kept(first[1], given))
    for start in others:
        runs = runs.plus(kept(cooled(0, start), start))
    most = int(np.clip(_CHAIN_BUDGET / len(given.loadings), *_MANY_CHAINS))
    while (index := len(runs.ranked)) < most and not _are_enough(runs, most):
        start = runs.starts[index % len(runs.starts)]
        runs = runs.plus(kept(cooled(index, start), start))
    return runs, misfit


def _is_rough(chain: Chain) -> bool:
    """Tell whether the model misfits, or fits only by a crowd of additions."""
    n_added = chain.last.probability.sum() + chain.last.loading_probability.sum()
    return chain.dispersion > _DISPERSED or n_added > _CROWD * len(chain.graph.degree)


def _are_enough(runs: Runs, most: int) -> bool:
    if runs.central.chain.errors.is_rough:
        needed = most // 2 if runs.is_alone else most
    else:
        needed = 2 if runs.is_alone else _FEW_CHAINS
    return runs.is_confirmed and len(runs.ranked) >= needed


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


def _notes(runs: Runs, misfit: float) -> list[str]:
    """Say what the probabilities rest on, where that is unusual."""
    chain, notes = runs.central.chain, []
    if misfit > _DISPERSED:
        notes.append(
            f"The pairs without an edge misfit {misfit:.1f} times as much as sampling "
            "error explains. The probabilities are those of standing out from that background."
        )
    if runs.has_rival:
        notes.append(
            f"{len(runs.alike)} of {len(runs.ranked)} chains found this graph. Others fit about as "
            "well, and the standard errors allow for them."
        )
    if isinstance(chain.errors.precision, DiagonalPrecision):
        notes.append("So many pairs are untestable that the others are taken as independent.")
    return notes
