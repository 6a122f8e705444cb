"""The joint fit of all groups to their own margins and correlations.

The vector holds the shared slopes, finite cutpoints and residual correlations. Then, for each
group, come its factors' means, log variances and correlations, and its items' effects. A group's
*local* vector is the shared part and its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag
from scipy.special import xlogy

from pm_shuffle.cca.families.penalties import Expansion
from pm_shuffle.cca.groups.law import KINDS, Departures, on_standard_factors
from pm_shuffle.cca.groups.within import WithinGroups
from pm_shuffle.cca.pairs.blanks.information import by_item, level_scores
from pm_shuffle.cca.pairs.fit import Minimum, PairFit, minimise
from pm_shuffle.cca.pairs.model import PairModel
from pm_shuffle.cca.pairs.precision import as_dense
from pm_shuffle.cca.pairs.statistics import level_shares

# The weak priors' standard deviations.
_MEAN_SD, _LOG_VARIANCE_SD, _EFFECT_SD = 3.0, 2.0, 4.0
_COMPLEX_STEP = 1e-20


class Places(NamedTuple):
    """Positions in the vector. The last four have a row for each group."""

    slope: np.ndarray
    cutpoints: np.ndarray
    dependence: np.ndarray
    mean: np.ndarray
    log_variance: np.ndarray
    corr: np.ndarray
    effects: np.ndarray


@dataclass(frozen=True)
class GroupModel:
    """The groups' model for the graph of a Gaussian fit to their average statistics."""

    pooled: PairFit

    @property
    def within(self) -> WithinGroups:
        """The groups' statistics."""
        statistics = self.pooled.model.statistics
        assert isinstance(statistics, WithinGroups)
        return statistics

    @cached_property
    def finite(self) -> np.ndarray:
        """Which cutpoints exist, shape (items, K − 1)."""
        return np.isfinite(self.within.thresholds)

    @cached_property
    def places(self) -> Places:
        """Where each parameter is."""
        pattern, n_edges = self.pooled.model.pattern, len(self.pooled.model.edge_pairs)
        (n_items, n_factors), n_groups = pattern.shape, len(self.within.parts)
        shared = np.cumsum([len(pattern.item), self.finite.sum(), n_edges])
        own = np.cumsum([n_factors, n_factors, len(pattern.factor_pairs), len(KINDS) * n_items])
        rows = shared[-1] + np.arange(n_groups * own[-1]).reshape(n_groups, -1)
        mean, log_variance, corr, effects = np.split(rows, own[:-1], axis=1)
        slope, cutpoints, dependence = np.split(np.arange(shared[-1]), shared[:-1])
        effects = effects.reshape(n_groups, len(KINDS), n_items)
        return Places(slope, cutpoints, dependence, mean, log_variance, corr, effects)

    def local(self, group: int) -> np.ndarray:
        """Return the positions of a group's local vector."""
        places = self.places
        return np.concatenate([*places[:3], *(each[group].ravel() for each in places[3:])])

    def start(self) -> np.ndarray:
        """Return the vector at which every group is the average one."""
        places, (corr, slope, cutpoints, dependence) = self.places, self.pooled.parameters
        vector = np.zeros(places.effects.max() + 1)
        vector[places.slope], vector[places.cutpoints] = slope, cutpoints[self.finite]
        vector[places.dependence] = dependence
        vector[places.corr] = corr[*self.pooled.model.pattern.factor_pairs.T]
        return vector

    def free(self, effects: np.ndarray) -> np.ndarray:
        """Return the positions that a fit moves, with some flagged effects last."""
        places = self.places
        parts = *places[:3], places.mean[1:], places.log_variance[1:], places.corr
        return np.concatenate([*map(np.ravel, parts), places.effects[effects]])

    def standardised(self, local: np.ndarray) -> np.ndarray:
        """Return a group's finite thresholds, and then its vector for a `PairModel`."""
        places, model, item = self.places, self.pooled.model, np.nonzero(self.finite)[0]
        slope, cutpoints, dependence, mean, log_variance, corr, effects = (
            local[..., at] for at in (*places[:3], *(each[0] for each in places[3:]))
        )
        own = Departures(mean, np.exp(log_variance), effects)
        slope, cutpoints = on_standard_factors(model.graph, slope, cutpoints, item, own)
        stretch = np.sqrt(1 + model.pattern.item_products(slope, corr))
        parts = cutpoints / stretch[..., item], slope / stretch[..., model.pattern.item]
        return np.concatenate([*parts, corr, dependence], axis=-1)

    def jacobian(self, local: np.ndarray) -> sparse.csr_array:
        """Return the slopes of `standardised`, which imaginary steps give exactly."""
        steps = np.array_split(np.eye(len(local)), len(local) // 256 + 1)
        moved = (self.standardised(local + 1j * _COMPLEX_STEP * each).imag for each in steps)
        return sparse.hstack([sparse.csr_array(each.T / _COMPLEX_STEP) for each in moved], "csr")

    @cached_property
    def _groups(self) -> list["_Group"]:
        within, graph = self.within, self.pooled.model.graph
        # A level that nobody at all chose keeps its fraction of an answer.
        counted = within.tables.observed
        assert counted is not None
        unseen = within.item_shares[:, :, None] * (counted.smoothed_margins - counted.margins)
        return [
            _Group(self, PairModel(part, graph), np.sqrt(shares), extra)
            for part, shares, extra in zip(within.parts, within.shares, unseen, strict=True)
        ]

    @cached_property
    def _prior_precision(self) -> np.ndarray:
        places, precision = self.places, 0 * self.start()
        precision[places.mean], precision[places.log_variance] = _MEAN_SD**-2, _LOG_VARIANCE_SD**-2
        precision[places.effects] = _EFFECT_SD**-2
        return precision

    def _add_up(self, free: np.ndarray, vector: np.ndarray, part: Callable) -> list[np.ndarray]:
        """Carry each group's vectors and matrices from its `standardised` scale to the free one."""
        totals: list[np.ndarray] = []
        for index, group in enumerate(self._groups):
            local = self.local(index)
            _, own, to = np.intersect1d(local, free, return_indices=True)
            slopes = self.jacobian(vector[local])[:, own].T
            terms = part(group, self.standardised(vector[local]))
            totals = totals or [np.zeros((len(free),) * term.ndim) for term in terms]
            for total, term in zip(totals, terms, strict=True):
                carried = slopes @ (slopes @ term).T if term.ndim == 2 else slopes @ term
                total[np.ix_(*[to] * term.ndim)] += carried
        return totals

    def loss(self, vector: np.ndarray) -> float:
        """Return the groups' misfit, and minus the log prior. It is infinite if invalid."""
        own = (self.standardised(vector[self.local(at)]) for at in range(len(self._groups)))
        return sum(map(_Group.loss, self._groups, own)) + self._prior_precision @ vector**2 / 2

    def expand(self, free: np.ndarray, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient and the curvature of `loss`."""
        gradient, curvature = self._add_up(free, vector, _Group.expand)
        precision = self._prior_precision[free]
        return gradient + precision * vector[free], curvature + np.diag(precision)

    def excess(self, free: np.ndarray, vector: np.ndarray) -> list[np.ndarray]:
        """Return by how much the gradient's covariance exceeds the curvature.

        Then that again, shrunk where a group has few rows, so that its inverse can be trusted.
        """
        return self._add_up(free, vector, _Group.excess)

    def fit(self, effects: np.ndarray, start: np.ndarray) -> Minimum:
        """Fit the model in which only the flagged effects are not zero."""
        free = self.free(effects)

        def whole(values: np.ndarray) -> np.ndarray:
            vector = np.zeros(len(start))
            vector[free] = values
            return vector

        def loss(values: np.ndarray) -> tuple[float, Callable[[], tuple[np.ndarray, np.ndarray]]]:
            return self.loss(whole(values)), partial(self.expand, free, whole(values))

        none: Expansion = 0.0, np.zeros(1), np.zeros(1)
        values, converged = minimise(loss, lambda _: none, start[free], 1e-5)
        return Minimum(whole(values), converged)


@dataclass(frozen=True)
class _Group:
    """One group's part of the loss, as a function of `GroupModel.standardised`.

    Its margins count by their likelihood, which an empty level does not trouble. Its correlations
    have its share of the average fit's weights, whose root is ``scale``.
    """

    whole: GroupModel
    model: PairModel
    scale: np.ndarray
    unseen: np.ndarray

    @cached_property
    def counts(self) -> np.ndarray:
        """The margins behind the thresholds, which allow for blanks."""
        tables = self.model.tables
        smoothed = level_shares(self.model.statistics.thresholds)
        smoothed *= tables.smoothed_margins.sum(axis=1, keepdims=True)
        return (smoothed - tables.smoothed_margins + tables.margins).clip(0).round(9) + self.unseen

    def _split(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        finite = self.whole.finite
        thresholds = np.full(finite.shape, np.inf)
        thresholds[finite] = values[: finite.sum()]
        return thresholds, values[finite.sum() :]

    def loss(self, values: np.ndarray) -> float:
        thresholds, vector = self._split(values)
        shares, prior = level_shares(thresholds), self.model.penalty(vector)
        if prior is None or not (shares >= 0).all():
            return np.inf
        misfit = self.scale * self.model.misfit(vector)[0]
        squares = misfit @ self.whole.pooled.precision.times(misfit)
        return squares / 2 - xlogy(self.counts, shares).sum() + prior[0]

    def _terms(self, values: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the gradient, the margins' and the pairs' information, and the pairs' weights."""
        (thresholds, vector), finite = self._split(values), self.whole.finite
        (shares, slopes), (misfit, jacobian) = level_scores(thresholds), self.model.misfit(vector)
        expected = shares * self.counts.sum(axis=1, keepdims=True)
        of_margins = by_item(np.einsum("iy,iky,ily->ikl", expected, slopes, slopes), finite)
        scale = sparse.diags_array(self.scale)
        weighted = (scale @ self.whole.pooled.precision.times(scale @ jacobian)).T
        gradient = -np.einsum("iy,iky->ik", self.counts, slopes)[finite], weighted @ misfit
        return np.concatenate(gradient), of_margins, as_dense(weighted @ jacobian), weighted

    def expand(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gradient, of_margins, of_pairs, _ = self._terms(values)
        prior = self.model.penalty(self._split(values)[1])
        assert prior is not None
        gradient[len(of_margins) :] += prior[1]
        return gradient, block_diag(of_margins, of_pairs + prior[2])

    def excess(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        _, of_margins, of_pairs, weighted = self._terms(values)
        statistics, finite = self.model.statistics, self.whole.finite
        # The margins enter as shares, so a threshold's error counts by its own density.
        ratio = np.exp((values[: finite.sum()] ** 2 - statistics.thresholds[finite] ** 2) / 2)
        reach = block_diag(of_margins * ratio, np.eye(len(of_pairs)))
        covariance = reach @ statistics.sandwich(weighted, np.eye(len(of_pairs))) @ reach.T
        excess, n_rows = covariance - block_diag(of_margins, of_pairs), statistics.tables.n_rows
        return excess, excess * n_rows / (n_rows + len(KINDS) * len(finite))
