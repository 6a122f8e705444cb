"""The observed information, which gives both Newton's steps and the standard errors.

By Louis's identity it is the complete information less the covariance of the scores. Where most
information is missing that difference drowns in Monte Carlo error, so along those directions it
is measured directly, as the slope of the mean score between two distant points.
"""

import math
from typing import NamedTuple

import numpy as np

from pm_shuffle.permutation.arrays import optimise
from pm_shuffle.permutation.em.expectation import Chain

_STEP_PER_ROW = 0.15  # the longest probe, in standard deviations of one row's information
_LEAST_OBSERVED = 0.01  # share of the information, when taking a step


class Information(NamedTuple):
    """Along the columns of `basis`, complete information is 1 and `observed` is what remains."""

    x: np.ndarray
    basis: np.ndarray
    observed: np.ndarray
    reach: float  # how far from x the objective is close to quadratic, in the same units

    def newton(self, scores: np.ndarray) -> np.ndarray:
        """Steps along the basis."""
        return scores @ self.basis / np.maximum(abs(self.observed), _LEAST_OBSERVED)

    def distance(self, x: np.ndarray) -> float:
        return float(abs(np.linalg.solve(self.basis, x - self.x)).max())


def correlation_time(series: np.ndarray) -> np.ndarray:
    """Each column's integrated autocorrelation time, summed while neighbouring pairs are positive."""
    centred = series - series.mean(axis=0)
    power = abs(np.fft.rfft(centred, 2 * len(series), axis=0)) ** 2
    covariances = np.fft.irfft(power, axis=0)[: len(series) // 2 * 2]
    correlations = covariances / np.maximum(covariances[0], 1e-300)
    pairs = correlations[::2] + correlations[1::2]
    return np.maximum(2 * (pairs * np.cumprod(pairs > 0, axis=0)).sum(axis=0) - 1, 1.0)


def linear_share(
    function: optimise.Smooth, x: np.ndarray, step: np.ndarray, basis: np.ndarray
) -> float:
    """The share of `step`, either way, over which the gradient stays close to linear."""
    centre, share = function(x)[1] @ basis, 1.0
    for _ in range(30):
        up, down = (function(x + sign * share * step)[1] @ basis - centre for sign in (1, -1))
        if np.linalg.norm(up + down) <= 0.15 * np.linalg.norm(up - down):
            break
        share *= 0.6
    return share


def louis(chain: Chain, x: np.ndarray, scores: np.ndarray) -> Information:
    """From the scores of the draws that the chain has stored."""
    objective = chain.stored_objective(most=min(max(1, 20_000 // chain.rows), 200))
    root = optimise.inverse_root(optimise.curvature(objective, x))
    missing, directions = np.linalg.eigh(np.atleast_2d(np.cov(scores @ root, rowvar=False)))
    reach = max(_STEP_PER_ROW * math.sqrt(chain.rows), 1.0)
    return Information(x, root @ directions, 1 - missing.clip(0), reach)


def measure(chain: Chain, x: np.ndarray, scores: np.ndarray, precision: float) -> Information:
    """`precision` is the relative Monte Carlo error to aim for, in each direction."""
    _, basis, observed, reach = louis(chain, x, scores)
    missing, times = 1 - observed, correlation_time(scores @ basis)
    errors = missing * np.sqrt(2 * times / len(scores)) / np.maximum(observed, 1e-9)
    matrix, probed = np.diag(observed), np.flatnonzero(errors > 2 * precision)
    home = dict(chain.point)
    for k in probed:
        length = reach * linear_share(chain.objective(), x, reach * basis[:, k], basis)
        left, time = max(observed[k], 0.1), max(times[k], 2.0)
        # What is left of the last pairing must fade well below the information that remains.
        burn = math.ceil(time / 2 * math.log(1 / (left * precision))) + 2
        draws = math.ceil(min(missing[k], 1) * time / 2 / (length * left * precision) ** 2)
        if 2 * draws * length**2 < len(scores) / 4 and observed[k] > 0.1:
            continue
        ends = []
        for sign in (1, -1):
            ends.append(
                chain.scores(x + sign * length * basis[:, k], burn, min(draws, len(scores)))
            )
            chain.point = dict(home)
        matrix[:, k] = (ends[1].mean(axis=0) - ends[0].mean(axis=0)) @ basis / (2 * length)
    others = np.setdiff1d(np.arange(len(x)), probed)
    matrix[np.ix_(probed, others)] = matrix[np.ix_(others, probed)].T
    observed, directions = np.linalg.eigh(np.nan_to_num(matrix + matrix.T) / 2)
    return Information(x, basis @ directions, observed, reach)
