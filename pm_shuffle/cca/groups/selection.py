"""Which items work differently, with no anchors: the spike-and-slab sampler over their effects.

The data cannot tell a gap on a factor from a shift of all its items. The prior can, since it
favours few effects. So each choice of anchors is a mode, and one more move jumps between them.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax, logsumexp

from pm_shuffle.cca.search.spike_and_slab import MEANS, SPREAD, Groups, Summary, sample_effects

_WARM_SWEEPS, _SWEEPS = 80, 2400
# The rounds of jumps, which are fewer where there are many blocks.
_JUMPS, _LEAST_ROUNDS, _MOST_ROUNDS = 2000, 20, 75
_PROPOSED_ODDS = np.where(MEANS, 1 / (len(MEANS) - 1), 1)


class Selection(NamedTuple):
    """Each effect's probability, and its mean in each draw of the effects that are present."""

    probability: np.ndarray
    draws: np.ndarray


def select(
    rng: np.random.Generator,
    precision: np.ndarray,
    score: np.ndarray,
    groups: Groups,
    blocks: list[np.ndarray],
) -> Selection:
    """Sample the effects. Each of ``blocks`` lists some that can move together unseen."""

    def sweep(kinds: np.ndarray, n_sweeps: int) -> Summary:
        options = {"n_sweeps": n_sweeps, "capacity": len(score)}
        return sample_effects(rng, precision, score, kinds, groups, **options)

    def log_mass(kinds: np.ndarray) -> float:
        return _log_evidence(precision, score, kinds) + groups.log_prior(kinds)

    runs = [sweep(np.zeros(len(score), dtype=int), _WARM_SWEEPS)]
    proposals = [_anchored(precision, score, runs[0].effect, block) for block in blocks]
    n_rounds = int(np.clip(_JUMPS / max(len(blocks), 1), _LEAST_ROUNDS, _MOST_ROUNDS))
    for _ in range(n_rounds):
        kinds = runs[-1].kinds
        mass = log_mass(kinds)
        for block, table in zip(blocks, proposals, strict=True):
            trial, logits = kinds.copy(), table[rng.integers(len(block))]
            trial[block] = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
            if (trial == kinds).all():
                continue
            back, forth = (
                logsumexp(table[:, range(len(block)), each[block]].sum(axis=1))
                for each in (kinds, trial)
            )
            if (new := log_mass(trial)) - mass + back - forth > -rng.exponential():
                kinds, mass = trial, new
        runs.append(sweep(kinds, _SWEEPS // n_rounds))
    kept = runs[n_rounds // 5 + 1 :]
    return Selection(
        np.mean([run.probability for run in kept], axis=0), np.vstack([run.draws for run in kept])
    )


def _log_evidence(precision: np.ndarray, score: np.ndarray, kinds: np.ndarray) -> float:
    """Return the log likelihood of some kinds against none, with the effects integrated out."""
    active = np.flatnonzero(kinds)
    centre, own = MEANS[kinds[active]], precision[np.ix_(active, active)]
    left, matrix = SPREAD * (score[active] - own @ centre), np.eye(len(own)) + SPREAD**2 * own
    gain = left @ np.linalg.solve(matrix, left) - np.linalg.slogdet(matrix)[1]
    return centre @ (score[active] - own @ centre / 2) + gain / 2


def _anchored(
    precision: np.ndarray, score: np.ndarray, effect: np.ndarray, block: np.ndarray
) -> np.ndarray:
    """Return each kind's log probability if one effect is zero, anchors × effects × kinds."""
    own = precision[np.ix_(block, block)]
    covariance = np.linalg.inv(own + np.eye(len(block)))
    mean = covariance @ (score[block] - precision[block] @ effect + own @ effect[block])
    along = covariance / covariance.diagonal()[:, None]
    mean, variance = mean - along * mean[:, None], covariance.diagonal() - along * covariance
    variance = variance.clip(1e-6)[:, :, None] + SPREAD**2 * (MEANS != 0)
    squares = (mean[:, :, None] - MEANS) ** 2 / variance + np.log(variance)
    return log_softmax(np.log(_PROPOSED_ODDS) - squares / 2, axis=2)
