"""Each row's factors in the exact model, on a scale where they sample well.

Thousands of factor values pin down the slopes and correlations, which can then move only as fast
as all of those values do. So the sampler sees each row's distance from a linear guess at its
factors, and the guess follows the parameters. This changes the speed, and not the posterior.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pytensor.tensor.variable import TensorVariable
from scipy.stats import norm

from pm_shuffle.cca.families.residuals import residual_correlation
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.laws.pair_grids import edge_links
from pm_shuffle.cca.pairs.fit import PairFit

# An edge's effect levels off on both sides, unequally: a sum of tanh(θ / width)^power follows it.
_WIDTHS, _POWERS = np.array([4, 12, 4, 12]), np.array([1, 1, 2, 2])


class Whitened(Transform):
    """The rows are ``centre + u @ spread``, where those two are the variable's last parameters."""

    name = "whitened"

    @staticmethod
    def _guess(inputs: tuple[Any, ...]) -> list[TensorVariable]:
        return [each for each in inputs if isinstance(each, TensorVariable)][-2:]

    def backward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        centre, spread = self._guess(inputs)
        return centre + value @ spread

    def forward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        centre, spread = self._guess(inputs)
        return (value - centre) @ pt.linalg.inv(spread)

    def log_jac_det(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        return value.shape[-2] * pt.log(pt.diagonal(self._guess(inputs)[1])).sum()


def _draw(root: TensorVariable, centre: TensorVariable, _: Any, size: Any) -> TensorVariable:
    return pm.MvNormal.dist(pt.zeros_like(centre), chol=root)


def _logp(value: TensorVariable, root: TensorVariable, *_: Any) -> TensorVariable:
    per_row = pt.log(np.sqrt(2 * np.pi) * pt.diagonal(root)).sum()
    squares = pt.sqr(value @ pt.linalg.inv(root).T).sum(axis=(-2, -1))
    return -squares / 2 - value.shape[-2] * per_row


def _smooth_correlation(graph: ItemGraph, dependence: TensorVariable) -> TensorVariable:
    """Return, roughly, the correlation that each Frank edge gives to its items' residuals."""
    links, grid = edge_links(graph), np.linspace(-30, 30, 16)
    degrees, which = np.unique(np.sort(links[:, 2:4]), axis=0, return_inverse=True)
    known = np.array([[residual_correlation(*pair, theta) for pair in degrees] for theta in grid])
    added = known[:, which.ravel()] * links[:, 4] * links[:, 5]
    basis = np.tanh(grid[:, None] / _WIDTHS) ** _POWERS
    weights = np.linalg.lstsq(basis, added, rcond=None)[0]
    curve = (pt.tanh(dependence[:, None] / _WIDTHS) ** _POWERS * weights.T).sum(axis=1)
    # Within this bound, the correlations always form a valid matrix together.
    bound = graph.degree[graph.edge_items].prod(axis=1) ** -0.5
    return pt.clip(curve, -bound, bound)


def predictor_variance(slopes: TensorVariable, root: TensorVariable) -> TensorVariable:
    """Return the variance of each item's predictor, from a matrix of items × factors."""
    return pt.sqr((slopes[:, :, None] * root).sum(axis=1)).sum(axis=1)


def latent_factors(
    fit: PairFit,
    root: TensorVariable,
    slopes: TensorVariable,
    cutpoints: TensorVariable,
    dependence: TensorVariable | None,
) -> TensorVariable:
    """Add ``latent`` to the model: normal rows, with ``root @ root.T`` as their correlations."""
    graph = fit.model.graph
    # An answer's response is the mean of a standard normal response between its two thresholds.
    codes, thresholds = fit.model.tables.rows.codes, fit.model.statistics.thresholds
    ends = np.pad(thresholds, [(0, 0), (1, 1)], constant_values=(-np.inf, np.inf))
    density, mass = norm.pdf(ends), np.diff(norm.cdf(ends))
    means = -np.diff(density) / np.maximum(mass, 1e-300)
    responses = np.where(codes < 0, 0, means[np.arange(len(means)), codes])
    variance, answered = (mass * means**2).sum(axis=1), (codes >= 0).mean(axis=0)

    # The responses move with the thresholds, here to first order.
    shrink = (1 + predictor_variance(slopes, root)) ** -0.5
    item, level = np.nonzero(np.isfinite(thresholds))
    moved = cutpoints[item, level] * shrink[item] - thresholds[item, level]
    pull = (answered[:, None] * density[:, 1:-1] * np.diff(means))[item, level]
    shift = pt.zeros(len(means))[item].inc(pull * moved)

    # The guess takes the responses as linear in the factors, with normal errors that edges link.
    loading = slopes * shrink[:, None]
    errors = pt.diag(1 / variance - 1 + shrink**2)
    if dependence is not None:
        first, second = graph.edge_items.T
        joint = _smooth_correlation(graph, dependence) * shrink[first] * shrink[second]
        errors = errors[first, second].set(joint)[second, first].set(joint)
    precision, seen = pt.linalg.inv(errors), np.sqrt(answered)[:, None] * loading
    weights = precision @ loading / variance[:, None]
    unroot = pt.linalg.inv(root)
    covariance = pt.linalg.inv(unroot.T @ unroot + seen.T @ precision @ seen)
    weights = weights @ covariance
    return pm.CustomDist(
        "latent",
        root,
        responses @ weights + shift @ weights,
        pt.linalg.cholesky(covariance).T,
        dist=_draw,
        logp=_logp,
        support_point=lambda rv, size, root, centre, spread: centre,
        default_transform=Whitened(),
        signature="(f,f),(n,f),(f,f)->(n,f)",
        class_name="MvNormal",
        dims=("row", "factor"),
    )
