"""The observed information, which gives both Newton's steps and the standard errors.

By Louis's identity it is the complete information less the covariance of the gradients. Where most
information is missing that difference drowns in Monte Carlo error, so along those directions it
is measured directly, as the slope of the mean gradient between two distant points. Where those
directions are many and the file is small, it is read from the spread of a random walk instead.
"""

import math
from typing import NamedTuple

import numpy as np

from pm_shuffle.permutation.em.expectation import Chain
from pm_shuffle.permutation.model import optimise

_STEP_PER_ROW = 0.15  # the longest probe, in standard deviations of one row's information
_FEW, _WALK = 5, 3000  # directions, and sweeps
_FOLDS = 5
_LEAST_OBSERVED = 0.02  # share of the information, when taking a step


class _Probe(NamedTuple):
    direction: int
    length: float
    burn: int
    draws: int


class Information(NamedTuple):
    """Along the columns of `basis`, complete information is 1 and `observed` is what remains."""

    x: np.ndarray
    basis: np.ndarray
    observed: np.ndarray
    reach: np.ndarray  # how far along each it holds
    floor: float  # smaller values of `observed` may be noise, and would give wild steps
    unprobed: np.ndarray  # columns: the directions that rest on Louis's identity
    missing: np.ndarray  # the variance of the gradients along those
    held_out: np.ndarray  # the same, in draws that did not choose the directions
    draws: int
    is_peak: bool  # of the complete-data objective

    def newton(self, gradients: np.ndarray) -> np.ndarray:
        """Steps along the basis."""
        return gradients @ self.basis / np.maximum(self.observed, self.floor)

    def distance(self, first: np.ndarray, second: np.ndarray) -> float:
        """As a share of the reach."""
        return float(abs(optimise.coordinates(self.basis, first - second) / self.reach).max())

    def covariance(self, later: np.ndarray) -> np.ndarray:
        """The inverse along the basis, given later deviations too. NaN if this is no maximum.

        The directions left unprobed are those that looked best, partly by chance. Judged by the
        draws that chose them, their standard errors would be too small.
        """
        along, turn = later @ self.unprobed, optimise.coordinates(self.basis, self.unprobed)
        missing = (self.draws * np.diag(self.held_out) + along.T @ along) / (
            self.draws + len(along)
        )
        change = np.diag(self.missing) - missing
        observed, directions = np.linalg.eigh(np.diag(self.observed) + turn @ change @ turn.T)
        axes = directions / np.sqrt(np.maximum(observed, 1e-3))
        is_maximum = self.is_peak and min(observed.min(), self.observed.min()) > 0
        return axes @ axes.T * (1 if is_maximum else np.nan)


def correlation_time(series: np.ndarray) -> np.ndarray:
    """Each column's integrated autocorrelation time, by Geyer's initial positive sequence."""
    centred = series - series.mean(axis=0)
    power = abs(np.fft.rfft(centred, 2 * len(series), axis=0)) ** 2
    covariances = np.fft.irfft(power, axis=0)[: len(series) // 2 * 2]
    correlations = covariances / np.maximum(covariances[0], 1e-300)
    pairs = correlations[::2] + correlations[1::2]
    return np.maximum(2 * (pairs * np.cumprod(pairs > 0, axis=0)).sum(axis=0) - 1, 1.0)


def deviations_of(gradients: np.ndarray) -> np.ndarray:
    """From their mean, widened for what the mean of a short chain takes from them."""
    lost = min(float(correlation_time(gradients).mean()) / len(gradients), 0.25)
    return (gradients - gradients.mean(axis=0)) / math.sqrt(1 - lost)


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


def _reach(chain: Chain, observed: np.ndarray) -> np.ndarray:
    """Many standard errors in a large file, and one or two in a small one."""
    least = 1.5 / np.sqrt(np.maximum(observed, 0.05))
    return np.maximum(_STEP_PER_ROW * math.sqrt(chain.rows), least)


def measure(
    chain: Chain, x: np.ndarray, gradients: np.ndarray, precision: float, last: Information | None
) -> Information:
    """From the gradients' deviations, to a relative error of `precision` in each direction."""
    objective = chain.stored_objective(most=min(max(1, 10_000 // chain.rows), 200))
    root, is_peak = optimise.whiten(objective, x, last and last.basis)
    white = gradients @ root
    missing, directions = np.linalg.eigh(white.T @ white / len(gradients))
    basis, missing = root @ directions, missing.clip(0)
    times, reach = correlation_time(gradients @ basis), _reach(chain, 1 - missing)
    errors = missing * np.sqrt(2 * times / len(gradients)) / np.maximum(1 - missing, 1e-9)
    probes = []
    for k in np.flatnonzero(errors > 1.5 * precision).tolist():
        length = reach[k] * linear_share(chain.objective(), x, reach[k] * basis[:, k], basis)
        left, time = max(1 - missing[k], 0.15), max(times[k], 2.0)
        # What is left of the last pairing must fade well below the information that remains.
        burn = math.ceil(time / 2 * math.log(1 / (left * precision))) + 1
        draws = math.ceil(min(missing[k], 1) * time / 2 / (length * left * precision) ** 2)
        draws = min(draws, len(gradients))
        if (
            4 * draws * length**2 > len(gradients) or missing[k] > 0.9
        ):  # else too short to do better
            probes.append(_Probe(k, length, burn, draws))
    cost = 2 * sum(each.burn + each.draws for each in probes)
    left_alone = ~np.isin(np.arange(len(x)), [each.direction for each in probes])
    if len(probes) > _FEW and cost > _WALK:
        matrix, floor, left_alone[:] = _from_walk(chain, x, basis), _LEAST_OBSERVED, False
    else:
        matrix = _from_probes(chain, x, basis, np.diag(1 - missing), probes)
        matrix[np.ix_(~left_alone, left_alone)] = matrix[np.ix_(left_alone, ~left_alone)].T
        floor = max(0.2 * precision * math.sqrt(len(probes)), _LEAST_OBSERVED)
    observed, directions = np.linalg.eigh(np.nan_to_num(matrix + matrix.T) / 2)
    louis = basis[:, left_alone], missing[left_alone], _held_out(white)[left_alone], len(white)
    return Information(
        x, basis @ directions, observed, _reach(chain, observed), floor, *louis, is_peak
    )


def _held_out(deviations: np.ndarray) -> np.ndarray:
    """The variance along each principal axis, from the least, by cross-validation."""
    total, squares = deviations.T @ deviations, np.zeros(deviations.shape[1])
    for fold in np.array_split(deviations, _FOLDS):
        squares += ((fold @ np.linalg.eigh(total - fold.T @ fold)[1]) ** 2).sum(axis=0)
    return squares / len(deviations)


def _from_probes(
    chain: Chain, x: np.ndarray, basis: np.ndarray, matrix: np.ndarray, probes: list[_Probe]
) -> np.ndarray:
    """Replace the probed columns of Louis's matrix."""
    for k, length, burn, draws in probes:
        ends = chain.visit([x + length * basis[:, k], x - length * basis[:, k]], burn, draws)
        matrix[:, k] = (ends[1] - ends[0]) @ basis / (2 * length)
    return matrix


def _from_walk(chain: Chain, x: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Redraw x from its normal approximation given each pairing. Its covariance is the inverse."""
    path = np.zeros((max(_WALK, 20 * len(x)), len(x)))
    with chain.excursion():
        for t in range(1, len(path)):
            gradient = np.nan_to_num(chain.gradients(x + basis @ path[t - 1], 0, 1)[0] @ basis)
            path[t] = path[t - 1] + gradient.clip(-5, 5) + chain.rng.normal(size=len(x))
    return np.linalg.inv(np.cov(path[100:], rowvar=False))
