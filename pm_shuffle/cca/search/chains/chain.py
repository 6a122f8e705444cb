"""One chain over edges and cross-loadings, from the joint law of the pairs' correlations.

The observed correlations are normal around those of the factors plus a sparse set of effects.
Each round makes the model linear, integrates the other parameters out, samples the effects, and
moves the point of linearisation to the posterior mean.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.pairs.fit import check_finite
from pm_shuffle.cca.search.chains.background import Errors
from pm_shuffle.cca.search.chains.linearised import Linearised
from pm_shuffle.cca.search.chains.starts import Start
from pm_shuffle.cca.search.pooling import PooledModel
from pm_shuffle.cca.search.problem import Problem, directions
from pm_shuffle.cca.search.spike_and_slab import (
    SPREAD,
    Groups,
    Summary,
    lone_probabilities,
    sample_effects,
)

_COOLING, _CLEARANCE = 0.6, 1.5
_WARM_ROUNDS, _WARM_SWEEPS = 30, 40
_CONFINED_ROUNDS, _CONFINED = 3, 0.8
# The warm-up ends when the dispersion keeps this share, and no loading moves this far. But in a
# long questionnaire some doubtful ones always do, so one in this many items is let off.
_SETTLED_DISPERSION, _SETTLED_LOADING, _ITEMS_A_MOVER = 0.9, 0.05, 20
# The sampler holds at most this many effects an item, among this many pairs (or the least).
_EFFECTS_AN_ITEM, _PAIRS_AN_ITEM, _LEAST_PAIRS = 4, 5, 300
# It considers the likely cross-loadings, and this many others.
_SPARE_LOADINGS = 40
_LIKELY = 0.02
# Many cross-loadings would let the factors rotate away from the user's, so the prior counts each
# possible one as absent this many times. It does so for edges too where the model misfits.
_RARITY = 5
_EDGES, _CROSS_LOADINGS, _WORDING = range(3)
# Dirichlet weights of the two signs. An effect mostly moves items the way that their factors do,
# and wording moves all items one way.
_SIGN_PRIORS = np.array([[1.0, 0.5], [1.0, 1.0], [1.0, 1e-9]])
# Those of the sizes. Many large cross-loadings would mean factors that are no longer the user's.
_SIZE_PRIORS = np.array([[1.5, 1.5, 1.0, 0.5], [22, 14, 3.6, 0.4], [1.5, 1.5, 1.0, 0.5]])


class Round(NamedTuple):
    """Posterior means. Those of loadings are matrices, items × factors.

    ``log_mass`` estimates the posterior mass around the chain, up to a constant. ``draws`` has
    Λ and Σ, one above the other, for each graph that the chain drew.
    """

    loadings: np.ndarray
    corr: np.ndarray
    loading_probability: np.ndarray
    effect: np.ndarray
    probability: np.ndarray
    log_mass: float
    draws: np.ndarray


@dataclass
class Chain:
    """The sampler's state between rounds.

    Attributes
    ----------
    graph : ItemGraph
        What is required, and any wording factor with all its loadings, which are optional.
    dependence : ndarray
        Of the required edges.
    dispersion : float
        The factor on the covariance of the pairs' correlations.
    """

    problem: Problem
    errors: Errors
    graph: ItemGraph
    model: PooledModel
    last: Round
    dependence: np.ndarray
    pair_kinds: np.ndarray
    loading_kinds: np.ndarray
    dispersion: float = np.inf
    settled: bool = False

    @classmethod
    def start(cls, problem: Problem, errors: Errors, start: Start) -> "Chain":
        """Start with no edge but the required ones."""
        (graph, loadings, corr), plain = start, problem.plain
        none, kinds = np.zeros(len(problem.open_pairs)), np.zeros(loadings.shape, int)
        crossed = 1.0 * (loadings != 0) * _open_loadings(problem, len(corr))
        first = Round(loadings, corr, crossed, none, none, -np.inf, np.empty(0))
        model, dependence = PooledModel(plain.model.statistics, graph), plain.vector
        dependence = dependence[plain.model.n_shared :]
        return cls(problem, errors, graph, model, first, dependence, none.astype(int), kinds)

    def warm_up(self) -> None:
        """Run short rounds until the loadings and the dispersion settle."""
        for index in range(_WARM_ROUNDS):
            dispersion, loadings = self.dispersion, self.last.loadings
            if index < _CONFINED_ROUNDS:
                # A strong edge drives its items' loadings toward ±1, where steps are tiny.
                total = np.sqrt((loadings @ self.last.corr * loadings).sum(axis=1, keepdims=True))
                self.last = self.last._replace(loadings=loadings / (total / _CONFINED).clip(1))
            moved = np.abs(self.advance(_WARM_SWEEPS).loadings - loadings) > _SETTLED_LOADING
            still = moved.sum() <= self.errors.is_rough * len(moved) / _ITEMS_A_MOVER
            cooled = self.dispersion > _SETTLED_DISPERSION * dispersion
            self.settled = index > _CONFINED_ROUNDS and cooled and still
            if self.settled:
                break

    def advance(self, n_sweeps: int, dispersion: float | None = None) -> Round:
        """Run one round, at a dispersion that is learned unless it is given."""
        places = self._loading_candidates()
        model, n_crossed = self.model, places.shape[1]
        vector = model.pattern.vector(self.last.loadings, self.last.corr)
        # A small cross-loading may just have left, and taken its item out of bounds.
        vector = model.within_bounds(np.append(vector, self.dependence))
        crossed = np.isin(range(len(vector)), self.problem.n_required + np.arange(n_crossed))
        # At first this anneals the search. In the end it is no more than a background explains.
        cooled = max(self.errors.allowance, _COOLING * self.dispersion)
        self.dispersion = dispersion or max(1.0, min(self.excess(), cooled))
        scale, heat = model.residual_scale(vector), 1 / self.dispersion
        linear = Linearised(model, vector, crossed, self.errors.precision, scale, heat)
        diagonal, left_score = linear.lone_pairs(scale * self.last.effect)
        pairs = self._pair_candidates(diagonal, left_score)
        of_loadings, of_pairs = self._signs(places)
        run = self._sample(linear, places, pairs, np.append(of_loadings, of_pairs[pairs]), n_sweeps)

        vectors = check_finite(linear.vectors(pairs, np.vstack([run.effect, run.draws])))
        step = vectors[0] - vector
        while model.penalty(vector + _CLEARANCE * step) is None:
            step /= 2
        vector = vector + step

        self.loading_kinds, self.pair_kinds = self._spread(run.kinds, places, pairs)
        probability = lone_probabilities(diagonal, left_score * of_pairs, run.odds[_EDGES])
        probability *= self.problem.open_pairs
        probability[pairs] = run.probability[n_crossed:]
        self.last = Round(
            *model.pattern.matrices(vector),
            self._spread(run.probability, places, pairs)[0],
            self._spread(run.effect, places, pairs)[1] * scale / model.residual_scale(vector),
            probability,
            linear.log_mass + run.log_mass,
            np.array([np.vstack(model.pattern.matrices(each)) for each in vectors[1:]]),
        )
        covariance = np.zeros((len(vector),) * 2)
        covariance[np.ix_(~crossed, ~crossed)] = linear.covariance
        self.model, self.dependence = model.relearn(vector, covariance), vector[model.n_shared :]
        return self.last

    def _signs(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the sign that the prior takes as positive, for some loadings and all pairs."""
        by_item, by_factor = directions(self.graph, self.last.loadings, self.last.corr)
        is_wording = places[1] == len(self.problem.graph.factors)
        of_loadings = np.where(is_wording, 1, by_item[places[0]] * by_factor[places[1]])
        return of_loadings, np.outer(by_item, by_item)[self.model.tables.pairs]

    def _sample(
        self, linear: Linearised, places: np.ndarray, pairs: np.ndarray, sign: np.ndarray, n: int
    ) -> Summary:
        """Run ``n`` sweeps over the turned effects, and turn them back."""
        precision, score = linear.effects(pairs)
        run = sample_effects(
            self.problem.rng,
            precision * np.outer(sign, sign),
            score * sign,
            np.append(self.loading_kinds[*places], self.pair_kinds[pairs]),
            self._groups(places, pairs),
            n_sweeps=n,
            capacity=min(len(score), _EFFECTS_AN_ITEM * len(self.loading_kinds)),
        )
        return replace(run, effect=sign * run.effect, draws=sign * run.draws)

    def _spread(
        self, values: np.ndarray, places: np.ndarray, pairs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Put the sampled effects' values among all loadings, and among all pairs."""
        of_loadings = np.zeros(self.loading_kinds.shape, values.dtype)
        of_pairs = np.zeros(len(self.pair_kinds), values.dtype)
        of_loadings[*places], of_pairs[pairs] = np.split(values, [places.shape[1]])
        return of_loadings, of_pairs

    def _groups(self, places: np.ndarray, pairs: np.ndarray) -> Groups:
        """Edges and cross-loadings are rare, and a wording factor may hold any share of items."""
        n_pairs, n_loadings = self.problem.open_pairs.sum(), self.problem.open_loadings.sum()
        kind = np.where(places[1] < len(self.problem.graph.factors), _CROSS_LOADINGS, _WORDING)
        group = np.append(kind, np.full(len(pairs), _EDGES))
        unseen = ([n_pairs, n_loadings, 0] - np.bincount(group, minlength=3)).clip(0)
        of_edges = len(self.graph.degree) + _RARITY * n_pairs * self.errors.is_rough
        rarity = np.array([of_edges, 1 + _RARITY * n_loadings, 1.0])
        return Groups(group, rarity, _SIGN_PRIORS, _SIZE_PRIORS, unseen)

    def excess(self, least: float = 0.0) -> float:
        """Return how many times the misfit clearly exceeds the errors, without any smaller edge."""
        last, large = self.last, np.abs(self.last.effect) >= least
        misfit = self._left(last.effect * large)
        used = (
            len(self.problem.plain.vector)
            + last.probability @ large
            + last.loading_probability.sum()
        )
        spare = max(self.model.tables.testable.sum() - used, 1)
        return misfit @ self.errors.precision.times(misfit) / spare / (1 + 2 * np.sqrt(2 / spare))

    def _left(self, effect: np.ndarray) -> np.ndarray:
        """Return the observed less the implied correlations, with these optional edges."""
        loadings, pairs, effect = self.last.loadings, self.model.tables.pairs, effect.copy()
        products, effect[self.model.edge_pairs] = (
            loadings @ self.last.corr @ loadings.T,
            self.dependence,
        )
        room = np.sqrt(1 - products.diagonal())
        return self.model.statistics.correlation - (
            products[pairs] + np.outer(room, room)[pairs] * effect
        )

    def _pair_candidates(self, diagonal: np.ndarray, left_score: np.ndarray) -> np.ndarray:
        """Return the pairs worth sampling, in an order that ignores the items' order and keying."""
        probability, observed = self.last.probability, self.model.statistics.correlation
        promise = left_score**2 / (diagonal + SPREAD**-2) + 1e3 * probability * (
            probability > _LIKELY
        )
        promise[self.pair_kinds != 0] = np.inf
        allowed = np.flatnonzero(self.problem.open_pairs)
        size = max(_LEAST_PAIRS, _PAIRS_AN_ITEM * len(self.graph.degree))
        chosen = allowed[np.argsort(-promise[allowed])[:size]]
        return chosen[np.argsort(np.abs(observed[chosen]).round(9), kind="stable")]

    def _loading_candidates(self) -> np.ndarray:
        """Put the loadings worth sampling into the model, and return their items and factors."""
        last, tables, graph = self.last, self.model.tables, self.graph
        reach, items = last.loadings @ last.corr, np.arange(len(graph.degree))
        left, observed = self._left(last.effect), self.model.statistics.correlation
        # A cross-loading counts by what the item's own loading cannot mimic.
        weight, own = tables.square(self.errors.precision.diagonal), reach[:, graph.item_factor].T
        mimic = (weight * own) @ reach / ((weight * own**2).sum(axis=1) + 1)[:, None]
        score = tables.square(self.errors.precision.times(left)) @ reach
        score -= mimic * score[items, graph.item_factor, None]
        promise = score**2 / (weight @ reach**2 - mimic * ((weight * own) @ reach) + SPREAD**-2)
        kept = (self.loading_kinds != 0) | (last.loading_probability > _LIKELY)
        kept[:, self.problem.open_loadings.shape[1] :] = True
        allowed = np.flatnonzero(_open_loadings(self.problem, len(last.corr)))
        ranked = allowed[np.argsort(-np.where(kept, np.inf, promise).flat[allowed])]
        chosen = ranked[: kept.sum() + _SPARE_LOADINGS]
        key = (tables.square(observed**2) @ reach**2).flat[chosen].round(9)
        places = np.array(np.unravel_index(chosen[np.argsort(key, stable=True)], kept.shape))
        self.model = replace(self.model, graph=self.problem.graph_with(graph, places))
        return places


def _open_loadings(problem: Problem, n_factors: int) -> np.ndarray:
    """Flag where a loading may be added, which on a wording factor is everywhere."""
    given = problem.open_loadings
    return np.pad(given, [(0, 0), (0, n_factors - given.shape[1])], constant_values=True)
