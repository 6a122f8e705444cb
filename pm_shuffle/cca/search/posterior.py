"""A posterior probability for every edge, from the joint law of the pairs' correlations.

The observed correlations are normal around those of the factors plus a sparse set of residual
effects. Each round makes the factors' part linear, integrates its parameters out, samples the
effects, and moves the point of linearisation to the posterior mean.
"""

from collections.abc import Callable

import numpy as np

from pm_shuffle.cca.pairs.fit import check_finite
from pm_shuffle.cca.pairs.precision import DiagonalPrecision, Precision, as_dense, joint_precision
from pm_shuffle.cca.search.pooling import PooledModel
from pm_shuffle.cca.search.problem import Outcome, Problem, item_directions
from pm_shuffle.cca.search.spike_and_slab import SPREAD, lone_probabilities, sample_effects

_WARM_ROUNDS, _WARM_SWEEPS = 30, 60
_CLIPPED_ROUNDS, _CLIP = 3, 0.8
_KEPT_ROUNDS, _KEPT_SWEEPS = 4, 300
_COOLING, _CLEARANCE = 0.6, 1.5
# The warm-up ends when the dispersion keeps this share, and no slope moves this far.
_SETTLED_DISPERSION, _SETTLED_SLOPE = 0.9, 0.1
# The standard deviation of the slight residual correlations that are no edges, at most.
_BACKGROUND = 0.04
_DISPERSED = 1.5
# The sampler holds at most this many edges an item, among this many candidates (or the least).
_EDGES_AN_ITEM, _CANDIDATES_AN_ITEM, _LEAST_CANDIDATES = 3, 8, 600


def posterior_search(problem: Problem) -> Outcome:
    """Keep the edges that are more likely than not, the largest effects first."""
    chain = _Chain(problem)
    settled = chain.warm_up(problem.report)
    kept = []
    for index in range(_KEPT_ROUNDS):
        chain.advance(_KEPT_SWEEPS)
        problem.report(f"sampling, round {index + 1} of {_KEPT_ROUNDS}")
        kept.append((chain.probability, chain.effect, chain.vector))
    probability, effect, vector = (np.mean(each, axis=0) for each in zip(*kept, strict=True))
    probability[~problem.tables.testable] = np.nan

    outcome = Outcome(vector, probability=probability, converged=settled, notes=chain.notes())
    likely = np.flatnonzero(probability > 0.5)
    ranked = likely[np.argsort(-np.abs(effect[likely]))]
    # These effects are shrunk. The final fit decides on those that may reach the floor.
    problem.admit(outcome, ranked, probability, 3 * effect)
    outcome.stopped = outcome.stopped or "no other edge is more likely than not"
    return outcome


class _Linearised:
    """The effects' normal likelihood, with the loadings and factor correlations integrated out.

    ``unit`` is what an effect of 1 adds to a pair's correlation. ``heat`` scales the weights.
    """

    def __init__(
        self,
        model: PooledModel,
        vector: np.ndarray,
        precision: Precision,
        unit: np.ndarray,
        heat: float,
    ) -> None:
        jacobian = model.pattern.jacobian(model.pattern.correlations(vector)[1])
        prior = model.penalty(vector)
        assert prior is not None
        self.precision, self.unit, self.heat, self.prior_gradient = precision, unit, heat, prior[1]
        self.weighted = as_dense(precision.times(jacobian))
        self.covariance = np.linalg.inv(heat * (jacobian.T @ self.weighted) + prior[2])
        self.response = heat * self.weighted @ self.covariance
        explained = (self.response * self.weighted).sum(axis=1)
        self.diagonal = heat * unit**2 * (precision.diagonal - explained)

    def gradient(self, misfit: np.ndarray) -> np.ndarray:
        """Return the pull of a misfit on the loadings and factor correlations."""
        return self.heat * (self.weighted.T @ misfit) - self.prior_gradient

    def score(self, misfit: np.ndarray) -> np.ndarray:
        """Return its pull on each effect."""
        pulled = self.heat * self.precision.times(misfit)
        return self.unit * (pulled - self.response @ self.gradient(misfit))

    def block(self, pairs: np.ndarray) -> np.ndarray:
        """Return the precision of some pairs' effects."""
        block = self.precision.block(pairs) - self.response[pairs] @ self.weighted[pairs].T
        return self.heat * block * np.outer(self.unit[pairs], self.unit[pairs])


class _Chain:
    """The sampler's state between rounds."""

    def __init__(self, problem: Problem) -> None:
        plain, self.rng = problem.plain, problem.rng
        self.background = min(problem.min_effect / 2, _BACKGROUND)
        statistics, self.vector = plain.model.statistics, plain.vector
        self.model = PooledModel(statistics, plain.model.graph)
        self.precision = joint_precision(
            statistics, self.model.pattern.correlations(self.vector)[0]
        )
        n_pairs, self.n_items = len(statistics.variance), len(plain.model.graph.items)
        self.probability, self.effect = np.zeros((2, n_pairs))
        self.kinds = np.zeros(n_pairs, dtype=np.int64)
        self.dispersion = np.inf

    def notes(self) -> list[str]:
        """Say what the probabilities rest on, where that is unusual."""
        notes = []
        if self.dispersion > _DISPERSED:
            notes.append(
                f"The pairs without an edge misfit {self.dispersion:.1f} times as much as sampling "
                "error explains. The probabilities are those of standing out from that background."
            )
        if isinstance(self.precision, DiagonalPrecision):
            notes.append("So many pairs are untestable that the others are taken as independent.")
        return notes

    def warm_up(self, report: Callable[[str], None]) -> bool:
        """Run short rounds until the slopes and the dispersion settle. Tell whether they did."""
        for index in range(_WARM_ROUNDS):
            if index < _CLIPPED_ROUNDS:
                # A strong edge drives its items' loadings toward ±1, where steps are tiny.
                loading, rest = np.split(self.vector, [self.n_items])
                self.vector = np.append(loading.clip(-_CLIP, _CLIP), rest)
            dispersion, slope = self.dispersion, self.model.parameters(self.vector).slope
            self.advance(_WARM_SWEEPS)
            report(f"warming up, about {self.probability.sum():.0f} edges")
            moved = np.abs(self.model.parameters(self.vector).slope - slope).max()
            cooled = self.dispersion > _SETTLED_DISPERSION * dispersion
            if index > _CLIPPED_ROUNDS and cooled and moved < _SETTLED_SLOPE:
                return True
        return False

    def advance(self, n_sweeps: int) -> None:
        """Run one round."""
        model, (first, second) = self.model, self.model.tables.pairs
        misfit = model.statistics.correlation - model.pattern.correlations(self.vector)[0]
        direction, scale = item_directions(model, self.vector), model.residual_scale(self.vector)
        left, unit = misfit - scale * self.effect, direction[first] * direction[second] * scale
        self._update_dispersion(left @ self.precision.times(left), scale)
        linear = _Linearised(model, self.vector, self.precision, unit, 1 / self.dispersion)
        chosen = self._candidates(linear.diagonal, linear.score(left))
        shift = self._sample(linear, misfit, chosen, n_sweeps)
        step = check_finite(linear.covariance @ linear.gradient(misfit - shift))
        self._move(step, shift, linear.covariance.diagonal())

    def _sample(
        self, linear: _Linearised, misfit: np.ndarray, chosen: np.ndarray, n_sweeps: int
    ) -> np.ndarray:
        """Sample some pairs' effects, and return what they add to the correlations on average."""
        testable, shift = self.model.tables.testable, np.zeros(len(misfit))
        run = sample_effects(
            self.rng,
            linear.block(chosen),
            linear.score(misfit)[chosen],
            self.kinds[chosen],
            n_sweeps=n_sweeps,
            prior_zeros=self.n_items + testable.sum() - len(chosen),
            capacity=min(len(chosen), _EDGES_AN_ITEM * self.n_items),
        )
        self.kinds[chosen], shift[chosen] = run.kinds, linear.unit[chosen] * run.effect
        left_score = linear.score(misfit - shift)
        self.probability = lone_probabilities(linear.diagonal, left_score, run.odds) * testable
        self.probability[chosen] = run.probability
        return shift

    def _move(self, step: np.ndarray, shift: np.ndarray, variance: np.ndarray) -> None:
        """Move the point of linearisation, but stay clear of the boundary."""
        while self.model.penalty(self.vector + _CLEARANCE * step) is None:
            step /= 2
        self.vector = self.vector + step
        self.effect = shift / self.model.residual_scale(self.vector)
        self.model = self.model.relearn(self.vector, variance)

    def _update_dispersion(self, chi_square: float, scale: np.ndarray) -> None:
        """Scale the covariance up by as much as the misfit clearly exceeds sampling error.

        At first that anneals the search. In the end it keeps the many slight misfits of real
        questionnaires from each becoming an edge, and is no more than effects below the floor
        would explain.
        """
        used = self.model.n_shared + self.probability.sum()
        spare = max(self.model.tables.testable.sum() - used, 1)
        excess = chi_square / spare / (1 + 2 * np.sqrt(2 / spare))
        slight = 1 + self.background**2 * np.mean(self.precision.diagonal * scale**2)
        self.dispersion = max(1.0, min(excess, max(slight, _COOLING * self.dispersion)))

    def _candidates(self, diagonal: np.ndarray, left_score: np.ndarray) -> np.ndarray:
        """Return the pairs worth sampling, in an order that ignores the items' order and keying."""
        statistics = self.model.statistics
        promise = left_score**2 / (diagonal + SPREAD**-2)
        promise += 1e3 * self.probability * (self.probability > 0.02)
        promise[self.kinds != 0] = np.inf
        testable = np.flatnonzero(statistics.tables.testable)
        size = max(_LEAST_CANDIDATES, _CANDIDATES_AN_ITEM * self.n_items)
        chosen = testable[np.argsort(-promise[testable])[:size]]
        return chosen[np.argsort(np.abs(statistics.correlation[chosen]).round(9), kind="stable")]
