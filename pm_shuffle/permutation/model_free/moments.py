"""The moment equation: the file's score, less what its wrong links add on average.

Weights from the inverse of the prior's link probabilities make the weighted pairs an unbiased
estimate of the correctly linked file's log likelihood, whatever law the data follow.
"""

import numpy as np

from pm_shuffle.permutation.model import optimise
from pm_shuffle.permutation.model_free.analysis import Analysis, Estimate, Pairs, differences
from pm_shuffle.permutation.model_free.partners import Partners, block_sums, chances

_LEAST_KEPT = 0.2  # a link's chance of being right, below which its weight grows no more
_PAIRS, _LEAST_LAYERS, _MOST_LAYERS = 5e5, 3, 16  # pairs times parameters, to aim for
_TOLERANCE, _RUNAWAY = 1e-4, 3.0


def layer_count(analysis: Analysis) -> int:
    return int(np.clip(_PAIRS / analysis.structure.n / analysis.size, _LEAST_LAYERS, _MOST_LAYERS))


def moment_pairs(partners: Partners, rates: np.ndarray) -> Pairs:
    redrawn, draw = chances(partners.structure, rates)
    own = 1 / np.maximum(1 - redrawn, _LEAST_KEPT)
    outcome = draw * own / block_sums(partners.structure, draw * own)
    others = -partners.shares * outcome * (redrawn * own)[partners.columns[1:]]
    total = ((1 - redrawn) * own).mean()
    return partners.pairs(own / total, others / total)


def solve(
    analysis: Analysis, pairs: Pairs, anchor: Pairs, u: np.ndarray
) -> tuple[np.ndarray, bool]:
    """The root, from `u`, which fits `anchor`; and whether there is one.

    Noise can leave the equation without a root. Newton's step from `u` is then the estimate.
    """
    function, steady = analysis.objective(pairs), analysis.objective(anchor)
    if not np.isfinite(function(u)[0]):
        raise ValueError(
            "Some outcomes are impossible with other rows' covariates, so the effect of a wrong "
            "link cannot be taken off. Use a likelihood that allows them, or pm.sample."
        )
    root = optimise.whiten(steady, u)[0]
    found = optimise.maximise(function, u, root, 50, _TOLERANCE)
    (value, gradient), step = function(found), root @ (function(u)[1] @ root)
    # Only a prior can stop slopes that have run this far.
    slopes = analysis.basis[analysis.predictors()]
    near, far = (
        np.linalg.norm(slopes @ x / np.linalg.norm(slopes, axis=1)) for x in (step, found - u)
    )
    if np.isfinite(value) and far < _RUNAWAY * (near + 1) and np.linalg.norm(gradient @ root) < 1:
        own_root, is_peak = optimise.whiten(function, found, root)
        if is_peak and np.linalg.norm(gradient @ own_root) < 0.1:
            return found, True
    return u + step, False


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
    analysis: Analysis, partners: Partners, rates: np.ndarray, anchor: Pairs, u: np.ndarray
) -> Estimate:
    pairs = moment_pairs(partners, rates)
    found, is_root = solve(analysis, pairs, anchor, u)
    place, function = (
        (found, analysis.objective(pairs)) if is_root else (u, analysis.objective(anchor))
    )
    axes = np.eye(analysis.size)
    jacobian = differences(lambda u: function(u)[1], place, axes)
    terms = (pairs.weights * each for each in analysis.row_gradients(place, pairs, axes))
    gradients = np.column_stack([partners.by_unit(each) for each in terms])
    estimate = analysis.estimate(found, gradients, jacobian)
    return estimate if is_root else estimate._replace(clean=0 * estimate.clean)
