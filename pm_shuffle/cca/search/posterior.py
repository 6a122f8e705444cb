"""A posterior probability for every edge, from the joint law of the pairs' correlations.

The observed correlations are normal around those of the factors plus a sparse set of residual
effects. Each round makes the factors' part linear, integrates its parameters out, samples the
effects, and moves the point of linearisation to the posterior mean.
"""

import numpy as np
from scipy.special import expit

from pm_shuffle.cca.pair_fit import PairFit
from pm_shuffle.cca.pair_precision import as_dense, joint_precision
from pm_shuffle.cca.search.pooling import PooledModel
from pm_shuffle.cca.search.problem import Outcome, Problem, item_directions
from pm_shuffle.cca.search.spike_and_slab import Slab, sample_effects, weigh_effect

_WARM_ROUNDS, _WARM_SWEEPS = (5, 20), 60
_KEPT_ROUNDS, _KEPT_SWEEPS = 4, 300


def posterior_search(problem: Problem) -> Outcome:
    """Keep the edges that are more likely than not, the largest effects first."""
    chain = _Chain(problem.plain, problem.rng)
    for index in range(_WARM_ROUNDS[1]):
        before = chain.dispersion
        chain.advance(_WARM_SWEEPS)
        problem.report(f"warming up, about {chain.probability.sum():.0f} edges")
        if index + 1 >= _WARM_ROUNDS[0] and chain.dispersion > 0.9 * before:
            break
    kept = []
    for index in range(_KEPT_ROUNDS):
        chain.advance(_KEPT_SWEEPS)
        problem.report(f"sampling, round {index + 1} of {_KEPT_ROUNDS}")
        kept.append((chain.probability, chain.effect, chain.vector))
    probability, effect, vector = (np.mean(each, axis=0) for each in zip(*kept, strict=True))
    probability[~problem.tables.testable] = np.nan

    outcome = Outcome(vector, probability=probability, dispersion=chain.dispersion)
    likely = np.flatnonzero(probability > 0.5)
    ranked = likely[np.argsort(-np.abs(effect[likely]))]
    problem.admit(outcome, ranked, probability, effect / np.maximum(probability, 0.5))
    outcome.stopped = outcome.stopped or "no other edge is more likely than not"
    return outcome


class _Chain:
    """The sampler's state between rounds."""

    def __init__(self, plain: PairFit, rng: np.random.Generator) -> None:
        statistics, self.vector, self.rng = plain.model.statistics, plain.vector, rng
        self.model = PooledModel(statistics, plain.model.graph)
        variance = statistics.variance_against(self.model.common(self.vector)[0])
        self.precision = joint_precision(statistics, variance)
        n_pairs, self.n_items = len(variance), len(plain.slope)
        self.probability, self.effect = np.zeros((2, n_pairs))
        self.signs = np.zeros(n_pairs, dtype=np.int64)
        self.slab = Slab(0.3, 0.15, 0.5 / self.n_items, 0.5 / self.n_items)
        self.dispersion = np.inf

    def advance(self, n_sweeps: int) -> None:
        """Run one round."""
        model, testable = self.model, self.model.tables.testable
        implied, slopes = model.common(self.vector)
        jacobian = model.scatter(slopes)
        weighted = as_dense(self.precision.times(jacobian))
        misfit = model.statistics.correlation - implied
        first, second = model.tables.pairs
        direction = item_directions(model, self.vector)
        turn, scale = direction[first] * direction[second], model.residual_scale(self.vector)
        left = misfit - scale * self.effect
        pulled = self.precision.times(left)
        self._update_dispersion(left @ pulled)
        heat = 1 / self.dispersion

        # Integrate out the loadings and factor correlations.
        prior = model.penalty(self.vector)
        assert prior is not None
        inverse = np.linalg.inv(heat * (jacobian.T @ weighted) + prior[2])
        response = heat * weighted @ inverse
        gradient = heat * weighted.T @ left - prior[1]
        unit = turn * scale
        left_score = unit * (heat * pulled - response @ gradient)
        diagonal = heat * scale**2 * (self.precision.diagonal - (response * weighted).sum(axis=1))

        chosen = self._candidates(diagonal, left_score)
        block = self.precision.block(chosen) - response[chosen] @ weighted[chosen].T
        block *= heat * np.outer(unit[chosen], unit[chosen])
        gradient = heat * weighted.T @ misfit - prior[1]
        score = unit * (heat * self.precision.times(misfit) - response @ gradient)
        run = sample_effects(
            self.rng,
            block,
            score[chosen],
            self.signs[chosen],
            self.slab,
            n_sweeps=n_sweeps,
            prior_zeros=self.n_items + testable.sum() - len(chosen),
            capacity=min(len(chosen), 3 * self.n_items),
        )
        self.slab, self.signs[chosen] = run.slab, run.signs
        self.effect = np.zeros(len(misfit))
        self.effect[chosen] = turn[chosen] * run.effect
        self.probability = np.zeros(len(misfit))
        self.probability[chosen] = run.probability

        shift = scale * self.effect
        gradient -= heat * weighted.T @ shift
        score = unit * (heat * self.precision.times(misfit - shift) - response @ gradient)
        for pair in np.setdiff1d(np.flatnonzero(testable), chosen):
            self.probability[pair] = expit(weigh_effect(diagonal[pair], score[pair], run.slab)[0])

        step = inverse @ gradient
        while model.penalty(self.vector + 1.5 * step) is None:
            step /= 2
        self.vector = self.vector + step
        self.effect = shift / model.residual_scale(self.vector)
        self.model = model.relearn(self.vector, inverse.diagonal())

    def _update_dispersion(self, chi_square: float) -> None:
        """Scale the covariance up by as much as the misfit clearly exceeds sampling error.

        At first that anneals the search. In the end it keeps the many slight misfits of real
        questionnaires from each becoming an edge.
        """
        used = self.model.n_shared + self.probability.sum()
        spare = max(self.model.tables.testable.sum() - used, 1)
        excess = chi_square / spare / (1 + 2 * np.sqrt(2 / spare))
        self.dispersion = max(1.0, excess)

    def _candidates(self, diagonal: np.ndarray, left_score: np.ndarray) -> np.ndarray:
        """Return the pairs worth sampling, in an order that ignores the items' order and keying."""
        statistics = self.model.statistics
        promise = left_score**2 / (diagonal + self.slab.spread**-2)
        promise += 1e3 * self.probability * (self.probability > 0.02)
        promise[self.signs != 0] = np.inf
        testable = np.flatnonzero(statistics.tables.testable)
        chosen = testable[np.argsort(-promise[testable])[: max(600, 8 * self.n_items)]]
        return chosen[np.argsort(np.abs(statistics.correlation[chosen]).round(9), kind="stable")]
