"""Which items work differently, with no anchors: the spike-and-slab sampler over their effects.

The data cannot tell a gap on a factor from a shift of all its items. The prior can, since it
favours few effects. So each choice of anchors is a mode, and one more move jumps between them.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax, softmax

from pm_shuffle.cca.search.spike_and_slab import MEANS, SPREAD, Groups, Summary, sample_effects

_WARM_SWEEPS, _SWEEPS = 80, 2400
# The rounds of jumps, which are fewer where there are many blocks.
_JUMPS, _LEAST_ROUNDS, _MOST_ROUNDS = 2000, 20, 150
_PROPOSED_ODDS = np.where(MEANS, 1 / (len(MEANS) - 1), 1)


class Selection(NamedTuple):
    """Each effect's probability, and its mean in each draw of the effects that are present.

    ``weights`` has the probability of each of the covariances.
    """

    probability: np.ndarray
    draws: np.ndarray
    weights: np.ndarray


class _Likelihood:
    """The normal likelihood of the effects, from their estimates."""

    def __init__(self, estimate: np.ndarray, covariance: np.ndarray) -> None:
        self.precision = np.linalg.inv(covariance)
        self.score = self.precision @ estimate
        self._of_none = -(estimate @ self.score + np.linalg.slogdet(covariance)[1]) / 2

    def log_evidence(self, kinds: np.ndarray) -> float:
        """Return the log likelihood of some kinds, with the effects integrated out."""
        active = np.flatnonzero(kinds)
        centre, score = MEANS[kinds[active]], self.score[active]
        own = self.precision[np.ix_(active, active)]
        left, matrix = SPREAD * (score - own @ centre), np.eye(len(own)) + SPREAD**2 * own
        gain = left @ np.linalg.solve(matrix, left) - np.linalg.slogdet(matrix)[1]
        return self._of_none + centre @ (score - own @ centre / 2) + gain / 2

    def sweep(
        self, rng: np.random.Generator, kinds: np.ndarray, groups: Groups, n_sweeps: int
    ) -> Summary:
        """Update the kinds one at a time."""
        options = {"n_sweeps": n_sweeps, "capacity": len(kinds)}
        return sample_effects(rng, self.precision, self.score, kinds, groups, **options)

    def anchored(self, effect: np.ndarray, block: np.ndarray) -> np.ndarray:
        """Return each kind's log probability if one effect is zero, anchors × effects × kinds."""
        own = self.precision[np.ix_(block, block)]
        covariance = np.linalg.inv(own + np.eye(len(block)))
        score = self.score[block] - self.precision[block] @ effect + own @ effect[block]
        mean, along = covariance @ score, covariance / covariance.diagonal()[:, None]
        mean, variance = mean - along * mean[:, None], covariance.diagonal() - along * covariance
        variance = variance.clip(1e-6)[:, :, None] + SPREAD**2 * (MEANS != 0)
        squares = (mean[:, :, None] - MEANS) ** 2 / variance + np.log(variance)
        return log_softmax(np.log(_PROPOSED_ODDS) - squares / 2, axis=2)


def select(
    rng: np.random.Generator,
    estimate: np.ndarray,
    covariances: Iterable[np.ndarray],
    odds: np.ndarray,
    groups: Groups,
    blocks: list[np.ndarray],
) -> Selection:
    """Sample the effects, and which covariance their estimates have, by these prior odds.

    Each of ``blocks`` lists effects that can move together unseen.
    """
    laws = [_Likelihood(estimate, each) for each in covariances]
    runs = [laws[0].sweep(rng, np.zeros(len(estimate), dtype=int), groups, _WARM_SWEEPS)]
    tables = [[law.anchored(runs[0].effect, block) for block in blocks] for law in laws]
    n_rounds, weights = int(np.clip(_JUMPS / len(blocks), _LEAST_ROUNDS, _MOST_ROUNDS)), []
    for _ in range(n_rounds):
        weights.append(softmax(np.log(odds) + [law.log_evidence(runs[-1].kinds) for law in laws]))
        at = rng.choice(len(laws), p=weights[-1])
        kinds = _jump(rng, laws[at], groups, runs[-1].kinds, zip(blocks, tables[at], strict=True))
        runs.append(laws[at].sweep(rng, kinds, groups, _SWEEPS // n_rounds))
    kept = slice(n_rounds // 5, None)
    return Selection(
        np.mean([run.probability for run in runs[kept]], axis=0),
        np.vstack([run.draws for run in runs[kept]]),
        np.mean(weights[kept], axis=0),
    )


def _jump(
    rng: np.random.Generator,
    law: _Likelihood,
    groups: Groups,
    kinds: np.ndarray,
    proposals: Iterable[tuple[np.ndarray, np.ndarray]],
) -> np.ndarray:
    """Offer each block new kinds around a random anchor, by Metropolis and Hastings' rule."""
    mass = law.log_evidence(kinds) + groups.log_prior(kinds)
    for block, table in proposals:
        trial, logits = kinds.copy(), table[rng.integers(len(block))]
        trial[block] = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
        if (trial == kinds).all():
            continue
        back, forth = (
            np.logaddexp.reduce(table[:, range(len(block)), each[block]].sum(axis=1))
            for each in (kinds, trial)
        )
        new = law.log_evidence(trial) + groups.log_prior(trial)
        if new - mass + back - forth > -rng.exponential():
            kinds, mass = trial, new
    return kinds
