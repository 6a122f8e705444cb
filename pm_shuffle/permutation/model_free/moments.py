"""The moment equation: the file's score, less what its wrong links add on average.

Weights from the inverse of the prior's link probabilities make the weighted pairs an unbiased
estimate of the correctly linked file's log likelihood, whatever law the data follow.
"""

from typing import NamedTuple

import numpy as np

from pm_shuffle.permutation.model import optimise
from pm_shuffle.permutation.model_free.analysis import Analysis, Estimate, Pairs, differences
from pm_shuffle.permutation.model_free.partners import Partners, block_sums, chances

_LEAST_KEPT = 0.2  # a link's chance of being right, below which its weight grows no more
_PAIRS, _LEAST_LAYERS, _MOST_LAYERS = 5e5, 3, 16  # pairs times parameters, to aim for
_TOLERANCE, _RUNAWAY = 1e-4, 3.0
_UNBOUNDED = 30.0  # times what Newton's step would gain: a maximum is never so high


def layer_count(analysis: Analysis) -> int:
    return int(np.clip(_PAIRS / analysis.structure.n / analysis.size, _LEAST_LAYERS, _MOST_LAYERS))


def moment_pairs(partners: Partners, rates: np.ndarray) -> Pairs:
    redrawn, draw = chances(partners.structure, rates)
    own = 1 / np.maximum(1 - redrawn, _LEAST_KEPT)
    outcome = draw * own / block_sums(partners.structure, draw * own)
    others = -partners.shares * outcome * (redrawn * own)[partners.columns[1:]]
    total = ((1 - redrawn) * own).mean()
    return partners.pairs(own / total, others / total)


class Solution(NamedTuple):
    u: np.ndarray
    place: np.ndarray  # from which the last step was taken
    stepped: np.ndarray  # columns: the directions in which there is no root


def solve(analysis: Analysis, pairs: Pairs, anchor: Pairs, u: np.ndarray) -> Solution:
    """The root, from `u`, which fits `anchor`.

    Noise can leave the equation without one: a small variance may come out negative. The bounded
    variables, or else all, then take one Newton step from `u`.
    """
    function, steady = analysis.objective(pairs), analysis.objective(anchor)
    if not np.isfinite(function(u)[0]):
        raise ValueError(
            "Some outcomes are impossible with other rows' covariates, so the effect of a wrong "
            "link cannot be taken off. Use a likelihood that allows them, or pm.sample."
        )
    root = optimise.whiten(steady, u)[0]
    bounded = (analysis.basis @ root)[analysis.bounded()]
    axes = root @ np.linalg.qr(bounded.T, "complete")[0]  # the last leave those variables alone
    place, stepped = u, axes
    for held in sorted({0, len(bounded)} - {len(u)}):
        if (found := _root(analysis, function, u, axes[:, held:])) is not None:
            place, stepped = found, axes[:, :held]
            break
    return Solution(place + stepped @ (function(place)[1] @ stepped), place, stepped)


def _root(
    analysis: Analysis, function: optimise.Smooth, u: np.ndarray, axes: np.ndarray
) -> np.ndarray | None:
    def along(t: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = function(u + axes @ t)
        return value, gradient @ axes

    start = np.zeros(axes.shape[1])
    value, newton = along(start)
    ceiling = value + _UNBOUNDED * (1 + newton @ newton)
    t = optimise.maximise(along, start, np.eye(len(start)), 50, _TOLERANCE, ceiling)
    # Only a prior can stop slopes that run far beyond Newton's step.
    slopes = analysis.basis[analysis.predictors()]
    slopes = slopes / np.linalg.norm(slopes, axis=1)[:, None] @ axes
    near, far = (np.linalg.norm(slopes @ each) for each in (newton, t))
    if not (far < _RUNAWAY * (near + 1) and np.linalg.norm(gradient := along(t)[1]) < 1):
        return None
    root, is_peak = optimise.whiten(along, t)
    return u + axes @ t if is_peak and np.linalg.norm(gradient @ root) < 0.1 else None


def noise_gain(
    analysis: Analysis, partners: Partners, pairs: Pairs, u: np.ndarray, axes: np.ndarray
) -> float:
    """The gradient's variance along some axes, beyond that of the correctly linked file."""
    gain = 0.0
    for each in analysis.row_gradients(u, pairs, axes):
        terms = pairs.weights * each
        gain += (partners.by_unit(terms) ** 2).sum() - (terms * each).sum()
    return gain


def fit_moments(
    analysis: Analysis, partners: Partners, pairs: Pairs, anchor: Pairs, u: np.ndarray
) -> Estimate:
    found, place, stepped = solve(analysis, pairs, anchor, u)
    axes = np.eye(analysis.size)
    gradients = partners.gradients(analysis, place, pairs, axes)
    function = analysis.objective(pairs)
    jacobian = differences(lambda u: function(u)[1], place, axes)
    if stepped.size:  # there the anchor's curvature was used, which is 1 along each
        steady = analysis.objective(anchor)
        duals = -differences(lambda u: steady(u)[1], u, axes) @ stepped
        others = axes - stepped @ duals.T
        jacobian = others.T @ jacobian @ others - duals @ duals.T
    estimate = analysis.estimate(found, gradients.T, jacobian)
    return estimate._replace(clean=0 * estimate.clean) if stepped.size else estimate
