"""The groups' estimates for a graph: choose the items' effects, and fit those that are likely."""

from typing import NamedTuple

import numpy as np

from pm_shuffle.cca.families.correlation import correlation_matrix
from pm_shuffle.cca.groups.law import KINDS, SHIFT, SPREAD, Departures, GroupEstimates
from pm_shuffle.cca.groups.model import GroupModel
from pm_shuffle.cca.groups.selection import Selection, select
from pm_shuffle.cca.laws.parameters import Parameters
from pm_shuffle.cca.pairs.fit import PairFit
from pm_shuffle.cca.search.spike_and_slab import Groups

_MAX_ROUNDS = 3
# Every effect has a slight part that does not count as one, with one of these standard deviations.
_BACKGROUNDS, _BACKGROUND_ODDS = np.array([[0.02, 0.04, 0.06], [50, 5, 1]])
# The sampler sees a spread in this unit, and no effect as larger than this.
_SPREAD_UNIT, _LARGEST = 1.5, 0.7
_SIGN_PRIOR, _SIZE_PRIOR = [1.0, 1.0], [3.0, 2.0, 1.0, 0.5]
# The prior odds against an item having a shift. Each other kind is expected once in all.
_SHIFT_RARITY = 4.0


class GroupFit(NamedTuple):
    """The shared parameters, on the first group's scale and with Gaussian edges, and the rest."""

    parameters: Parameters
    errors: Parameters
    loading_errors: np.ndarray
    groups: GroupEstimates
    converged: bool


def fit_groups(pooled: PairFit, rng: np.random.Generator) -> GroupFit:
    """Fit the groups, from the fit with Gaussian edges to their average statistics."""
    model = GroupModel(pooled)
    possible = _possible_effects(model)
    free, chosen = model.free(possible), np.zeros_like(possible)
    optional = slice(len(free) - possible.sum(), None)
    vector, converged = model.fit(chosen, model.start())
    # The effects' likelihood is linear around the last fit, so repeat until it chooses them again.
    for index in range(_MAX_ROUNDS):
        (gradient, curvature), (excess, steady) = (
            model.expand(free, vector),
            model.excess(free, vector),
        )
        bread = np.linalg.solve(curvature, np.eye(len(free))[:, optional]).T
        estimate = vector[free[optional]] - bread @ gradient
        covariance = bread @ (curvature + steady) @ bread.T
        found, background = _select(model, vector, possible, estimate, covariance, rng)
        probability, of_items = _probabilities(found, possible)
        likely = _likely(model, possible, probability, of_items)
        if (likely == chosen).all():
            break
        chosen = likely
        vector, converged = model.fit(chosen, vector)
        if index == _MAX_ROUNDS - 1:
            curvature, excess = model.expand(free, vector)[1], model.excess(free, vector)[0]

    kept = np.isin(free, model.free(chosen))
    bread, own = np.linalg.inv(curvature[np.ix_(kept, kept)]), np.ix_(free[kept], free[kept])
    covariance = np.zeros((len(vector),) * 2)
    covariance[own] = bread + bread @ excess[np.ix_(kept, kept)] @ bread
    # The doubt about the anchors: how far the other parameters would move with each draw.
    others = slice(optional.start)
    gaps = found.draws - vector[free[optional]]
    response = -np.linalg.solve(curvature[others, others], curvature[others, optional])
    response = np.vstack([response, np.diag(chosen[possible])])
    doubt = gaps.T @ gaps / len(gaps) + np.diag(background**2)
    covariance[np.ix_(free, free)] += response @ doubt @ response.T
    return _estimates(model, vector, covariance, probability, of_items, converged)


def _possible_effects(model: GroupModel) -> np.ndarray:
    """Flag the effects that the data can show, groups × kinds × items."""
    asked = model.within.item_shares > 0
    # Between two groups an effect is the second's. Among more, the first may be the odd one.
    n_asked = asked.sum(axis=0)
    possible = asked & ((n_asked > 2) | (asked.cumsum(axis=0) == 2))
    result = np.stack([possible] * len(KINDS), axis=1)
    # A binary item's spread is only its slope and its shift again.
    result[:, SPREAD] &= model.finite.sum(axis=1) > 1
    return result


def _select(
    model: GroupModel,
    vector: np.ndarray,
    possible: np.ndarray,
    estimate: np.ndarray,
    covariance: np.ndarray,
    rng: np.random.Generator,
) -> tuple[Selection, np.ndarray]:
    """Sample the effects from their estimates when all are free.

    Also return the standard deviation that the background has at each, beyond the least.
    """
    pooled, (_, kind, item) = model.pooled, np.nonzero(possible)
    # Shifts and slopes count in standard deviations of the response, in the factor's direction.
    stretch = (1 - pooled.model.pattern.communalities(pooled.vector)) ** -0.5
    stretch = np.copysign(stretch, pooled.vector[: len(stretch)])
    plain = np.where(kind == SPREAD, _SPREAD_UNIT, stretch[item])
    unit = plain * np.abs(vector[model.places.effects[possible]] / plain / _LARGEST).clip(1)
    covariances = (
        (covariance + np.diag((sd * plain) ** 2)) / np.outer(unit, unit) for sd in _BACKGROUNDS
    )

    rarity = np.bincount(kind, minlength=len(KINDS)) + 1.0
    rarity[SHIFT] *= _SHIFT_RARITY / len(stretch)
    ones = np.ones((len(KINDS), 1))
    prior = Groups(kind, rarity, ones * _SIGN_PRIOR, ones * _SIZE_PRIOR, np.zeros(len(KINDS), int))
    found = select(
        rng, estimate / unit, covariances, _BACKGROUND_ODDS, prior, _blocks(model, possible)
    )
    excess = found.weights @ (_BACKGROUNDS**2 - _BACKGROUNDS[0] ** 2)
    return found._replace(draws=found.draws * unit), np.sqrt(excess) * plain


def _blocks(model: GroupModel, possible: np.ndarray) -> list[np.ndarray]:
    """List a factor's shifts in a group, which mimic its mean, and its slopes, its variance."""
    group, kind, item = np.nonzero(possible)
    keys = np.column_stack([group, kind, model.pooled.model.graph.item_factor[item]])
    distinct = np.unique(keys[kind != SPREAD], axis=0)
    return [np.flatnonzero((keys == key).all(axis=1)) for key in distinct]


def _probabilities(found: Selection, possible: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the probability of each effect, and that of any on each item."""
    probability, present = np.zeros(possible.shape), np.zeros((len(found.draws), *possible.shape))
    probability[possible], present[:, possible] = found.probability, found.draws
    # Counting draws misses what is rare, which each effect's own probability still shows.
    of_items = np.maximum(present.any(axis=(1, 2)).mean(axis=0), probability.max(axis=(0, 1)))
    return probability, np.where(possible.any(axis=(0, 1)), of_items, np.nan)


def _likely(
    model: GroupModel, possible: np.ndarray, probability: np.ndarray, of_items: np.ndarray
) -> np.ndarray:
    """Flag the effects that are more likely than not, and the likeliest of any such item."""
    likely = (probability > 0.5) | (probability == probability.max(axis=(0, 1))) & (of_items > 0.5)
    # Rival anchors can make all of a set likely. Its least likely member then is the anchor.
    _, kind, item = np.nonzero(possible)
    across = [
        np.flatnonzero((kind == k) & (item == i)) for k, i in np.argwhere(possible.sum(0) > 2)
    ]
    flags, chances = likely[possible], probability[possible]
    for members in _blocks(model, possible) + across:
        if flags[members].all():
            flags[members[chances[members].argmin()]] = False
    likely[possible] = flags
    return likely


def _estimates(
    model: GroupModel,
    vector: np.ndarray,
    covariance: np.ndarray,
    probability: np.ndarray,
    of_items: np.ndarray,
    converged: bool,
) -> GroupFit:
    places, pattern, sd = model.places, model.pooled.model.pattern, np.sqrt(covariance.diagonal())

    def corr(values: np.ndarray) -> np.ndarray:
        return correlation_matrix(pattern.shape[1], pattern.factor_pairs, values)

    def shared(values: np.ndarray, padding: float) -> Parameters:
        cutpoints = np.full(model.finite.shape, padding)
        cutpoints[model.finite] = values[places.cutpoints]
        first = corr(values[places.corr[0]])
        return Parameters(first, values[places.slope], cutpoints, values[places.dependence])

    errors, variance = shared(sd, np.nan), np.exp(vector[places.log_variance])
    np.fill_diagonal(errors.corr, 0)
    local = model.local(0)
    is_shared = ~np.isin(local, places.effects)
    slopes = model.jacobian(vector[local] * is_shared)[len(places.cutpoints) + places.slope]
    slopes = slopes.toarray() * is_shared
    of_loadings = np.sqrt((slopes @ covariance[np.ix_(local, local)] * slopes).sum(axis=1))
    groups = GroupEstimates(
        model.within.grouping,
        Departures(vector[places.mean], variance, vector[places.effects]),
        Departures(sd[places.mean], variance * sd[places.log_variance], sd[places.effects]),
        np.array(list(map(corr, vector[places.corr]))),
        probability,
        of_items,
    )
    return GroupFit(shared(vector, np.inf), errors, of_loadings, groups, converged)
