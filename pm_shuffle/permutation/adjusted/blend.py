"""Move the model-free estimate to the likelihood's, as far as their gap may be noise.

The slopes and the other parameters are judged apart: heavy tails may spoil a scale and spare the
slopes. The more the likelihood would gain, the more it takes to overrule it, since a false alarm
then costs more. But a model that is seen not to fit gets no such benefit.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats

from pm_shuffle.permutation.model_free.analysis import Analysis, Estimate

_FALSE_ALARMS, _GAIN_WEIGHT = 0.3, 2.0  # where the likelihood gains nothing, and how that falls
_MISFIT_LEVEL = 0.05  # of that level, for the other test
_STEEP = 4  # how quickly a gap comes to count as bias, as it nears the threshold


class Blended(NamedTuple):
    u: np.ndarray
    covariance: np.ndarray
    moved: np.ndarray  # the matrix that takes the gap to the move
    model_share: float  # of the slopes


def parts(analysis: Analysis) -> list[np.ndarray]:
    """Orthonormal directions: those that change the slopes, and those that leave them alone."""
    slopes = analysis.basis[analysis.predictors()]
    axes = np.linalg.qr((slopes / np.linalg.norm(slopes, axis=1)[:, None]).T, "complete")[0]
    return np.split(axes, [len(slopes)], axis=1)


def blend(free: Estimate, sharp: Estimate, groups: list[np.ndarray], p_value: float) -> Blended:
    """Both influences come from the same units. `p_value` is from another test of the model."""
    size, gap, apart = len(free.u), free.u - sharp.u, free.influence - sharp.influence
    moved, bias, shares = np.zeros((size, size)), np.zeros((size, size)), []
    for axes in (each for each in groups if each.size):
        along, own = apart @ axes, axes @ (gap @ axes)
        noise = along.T @ along
        total = np.trace(noise) + 1e-300
        best = np.clip((free.influence @ axes * along).sum() / total, 0, 1)  # if the model is true
        gain = total / ((sharp.influence @ axes) ** 2).sum()
        freedom = max(1 / (((noise / total) ** 2).sum() + 1e-300), 1)
        level = _FALSE_ALARMS / (1 + _GAIN_WEIGHT * gain)
        limit = stats.chi2.isf(level, freedom) / freedom
        trust = np.fmin(p_value / (_MISFIT_LEVEL * level), 1)
        limit, seen = np.fmax(limit, 1) ** trust, own @ own / total + 1e-300
        shares.append(float(best * min(limit / seen, 1)))
        doubt = max(1 - trust, min(seen / limit, 1) ** _STEEP)
        moved += shares[-1] * axes @ axes.T
        bias += doubt * max(1 - 1 / seen, 0) * shares[-1] ** 2 * np.outer(own, own)
    influence = free.influence - apart @ moved
    return Blended(free.u - moved @ gap, influence.T @ influence + bias, moved, shares[0])
