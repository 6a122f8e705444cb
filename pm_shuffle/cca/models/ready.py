"""A ready PyMC model for a questionnaire."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from narwhals.dependencies import is_dask_dataframe
from pytensor.tensor.variable import TensorVariable

from pm_shuffle.cca.data.encoding import Declared
from pm_shuffle.cca.families.correlation import correlation_matrix
from pm_shuffle.cca.families.family import GAUSSIAN
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.models import priors
from pm_shuffle.cca.models.checks import as_cutpoints, as_graph, as_slopes
from pm_shuffle.cca.models.latent import latent_factors, predictor_variance
from pm_shuffle.cca.models.pairwise import PairwiseCCA
from pm_shuffle.cca.models.structured import StructuredCCA, check_exact
from pm_shuffle.cca.models.transforms import Rescaled
from pm_shuffle.cca.pairs.fit import PairFit, fit_graph
from pm_shuffle.cca.pairs.statistics import PairStatistics

LIKELIHOODS = ("pairwise", "exact")
SLOPE_SD = 1.5
ETA = 2.0

# Chains start within this many standard errors of the point fit, and so are overdispersed.
_SPREAD = 2.0
# Beyond these sizes the likelihood of a slope, or of a Frank parameter, flattens.
_SLOPE_UNIT, _FRANK_UNIT = 1.0, 4.0
# One half would whiten the slopes and the edges each on their own, but a ridge runs through both.
_MIXING_POWER = 0.75
# No direction among standardised estimates is taken to have a smaller variance than this.
_LEAST_VARIANCE = 0.01


def cca_model(
    data: Any,
    graph: ItemGraph,
    *,
    likelihood: str = "pairwise",
    family: str | None = None,
    calibrated: bool = True,
    continuous: Iterable[Any] = (),
    levels: Declared = None,
    missing: Declared = None,
    weights: Any = None,
    sampling_weights: Any = None,
) -> pm.Model:
    """Build a model of a questionnaire, with weak priors, ready for ``pm.sample()``.

    Its variables are ``slope`` and any ``cross_slope`` (Normal(0, 1.5)), ``intercept`` if all
    items are binary or else ``cutpoints`` (`cutpoints_prior`), ``corr`` (`correlation_prior`) if
    there are several factors, ``dependence`` (Normal(0, 10), or `residual_prior` for Gaussian
    edges) if there are edges, and the answers ``y``. The exact model also has each row's factors,
    ``latent``.

    Turning a factor round changes no probability. A point fit turns each factor as
    `fit_structure` does, and the factor's clearest slope keeps the sign that it has there: its
    prior is that half of the normal. Chains start around that fit.

    Parameters
    ----------
    data : data frame or array
    graph : ItemGraph
    likelihood : {"pairwise", "exact"}
        `PairwiseCCA` or `StructuredCCA`. The exact model has Frank edges and takes no weights.
    continuous : iterable, optional
        Items such as sliders, besides the graph's own. Naming more makes the edges Gaussian,
        unless a ``family`` is given.
    family, calibrated, levels, missing, weights, sampling_weights
        As for `PairwiseCCA`.

    Examples
    --------
    >>> graph = ItemGraph({"mood": ["a", "b", "c", "d"]}, edges=[("a", "b")])
    >>> truth = PairwiseCCA.dist(graph, slope=1, intercept=0, dependence=5, size=500)
    >>> model = cca_model(pm.draw(truth, random_seed=1), graph)
    >>> sorted(model.named_vars)
    ['dependence', 'intercept', 'intercept_share', 'slope', 'y']
    """
    given = as_graph(graph)
    graph = given.with_continuous(continuous)
    graph = graph.with_family(
        family or (None if graph.continuous == given.continuous else GAUSSIAN)
    )
    if likelihood not in LIKELIHOODS:
        raise ValueError(f"likelihood must be one of {LIKELIHOODS}, not {likelihood!r}.")
    weighting = {"weights": weights, "sampling_weights": sampling_weights}
    if likelihood == "exact":
        if not calibrated or any(each is not None for each in weighting.values()):
            raise ValueError("Weights and calibrated=False need likelihood='pairwise'.")
        check_exact(graph)
        data = data.compute() if is_dask_dataframe(data) else data
    statistics = PairStatistics.read(data, graph, levels=levels, missing=missing, **weighting)
    fit, codes = fit_graph(statistics.composite(), graph), statistics.tables.rows.codes
    fit.warn_unless_converged()
    errors = fit.standard_errors()
    for index in np.flatnonzero(fit.at_boundary()[0]):
        warnings.warn(
            f"Item {graph.items[index]!r} is at the boundary: the data allow its factor to "
            "explain all of it, so only the prior bounds its slope. An edge may be missing.",
            stacklevel=2,
        )

    with pm.Model(coords=graph.coords | {"row": range(len(codes))}) as model:
        parameters: dict[str, Any] = _slopes(fit, errors.slope)
        root = _correlation_root(graph, fit.parameters.corr, errors.corr)
        slope = as_slopes(graph, parameters["slope"], parameters.get("cross_slope"))
        slopes = pt.zeros(fit.model.pattern.shape)[*graph.loadings].set(slope)
        variance = predictor_variance(slopes, root) if graph.cross_loadings else slope**2
        parameters |= _margins(graph, statistics, variance)
        if graph.edges:
            parameters["dependence"] = _dependence(fit, errors.dependence)
        if len(graph.factors) > 1:
            parameters["corr"] = priors.record_correlation("corr", graph, root)
        parameters["dims"] = ("row", "item")
        if likelihood == "pairwise":
            PairwiseCCA("y", graph, calibrated=calibrated, observed=statistics, **parameters)
        else:
            parameters.pop("corr", None)
            cutpoints = as_cutpoints(graph, *map(parameters.get, ("intercept", "cutpoints")))
            dependence = parameters.get("dependence")
            latent = latent_factors(fit, root, slopes, cutpoints, dependence)
            observed = pt.constant(codes.astype("int32"), name="y")
            StructuredCCA("y", graph, latent=latent, observed=observed, **parameters)
    return model


def _start_at(start: np.ndarray, transform: Rescaled) -> dict[str, Any]:
    # PyMC cannot copy a model that has initvals, as pm.do and compute_log_likelihood must.
    # A support point does the same job, and only a CustomDist lets one choose it.
    return {
        "support_point": lambda rv, *_: pt.broadcast_to(start, rv.shape),
        "default_transform": transform,
    }


def _normal(
    name: str, sd: float, start: np.ndarray, transform: Rescaled, dims: str
) -> TensorVariable:
    """Add normal variables, each cut to the side of zero on which the transform keeps it."""
    sign = np.zeros(len(start)) if transform.sign is None else transform.sign

    def dist(mu: TensorVariable, sigma: TensorVariable, size: Any) -> TensorVariable:
        whole = pm.Normal.dist(mu, sigma, size=size)
        return pt.where(sign, sign * pt.abs(whole), whole)

    def logp(value: TensorVariable, mu: TensorVariable, sigma: TensorVariable) -> TensorVariable:
        density = pm.logp(pm.Normal.dist(mu, sigma), value) + np.log(1 + np.abs(sign))
        return pt.where(sign * value < 0, -np.inf, density)

    options = {"dist": dist, "logp": logp, "class_name": "Normal", **_start_at(start, transform)}
    return pm.CustomDist(name, 0.0, sd, dims=dims, **options)


def _stretched_scale(start: np.ndarray, error: np.ndarray, unit: float) -> np.ndarray:
    # The divisor is roughly the curve's slope at the start.
    return _scale(error / np.minimum(np.hypot(unit, start), 3 * unit))


def _beta(
    name: str, alpha: np.ndarray, beta: np.ndarray, start: np.ndarray, error: np.ndarray
) -> TensorVariable:
    transform = Rescaled(_scale(error / (start * (1 - start))), "logistic")
    return pm.CustomDist(
        name,
        alpha,
        beta,
        dist=lambda alpha, beta, size: pm.Beta.dist(alpha, beta, size=size),
        class_name="Beta",
        **_start_at(start, transform),
    )


def _scale(error: np.ndarray) -> np.ndarray:
    return np.clip(_SPREAD * error, 1e-4, 0.7)


def _mixing(fit: PairFit, part: slice) -> np.ndarray:
    """Return a power of the correlation matrix of some estimates.

    Edges inside a factor trade off against its slopes. That leaves a ridge, along which a sampler
    with a diagonal metric creeps, unless each free number moves the parameters together.
    """
    if not fit.model.graph.edges and not fit.model.graph.cross_loadings:
        return np.ones(1)
    covariance = fit.covariance[part, part]
    sd = np.sqrt(covariance.diagonal())
    values, vectors = np.linalg.eigh(covariance / np.outer(sd, sd))
    return vectors * values.clip(_LEAST_VARIANCE) ** _MIXING_POWER @ vectors.T


def _slopes(fit: PairFit, error: np.ndarray) -> dict[str, TensorVariable]:
    graph, start = fit.model.graph, fit.parameters.slope
    (item, factor), n_items = graph.loadings, len(graph.items)
    # The standardised loading over its error: unlike the slope's, this grows with the loading.
    clarity, sign = np.abs(start) * (1 + start**2) / error, np.zeros(len(start))
    for index in range(len(graph.factors)):
        anchor = np.argmax(np.where(factor == index, clarity, -1))
        sign[anchor] = -1 if start[anchor] < 0 else 1
    start = np.where(sign, sign * np.maximum(np.abs(start), 0.05), start)
    names, result = [graph.items[at] for at in item], {}
    parts = (
        ("slope", "item", slice(n_items)),
        ("cross_slope", "cross_loading", slice(n_items, len(item))),
    )
    for name, dims, part in parts[: 1 + bool(graph.cross_loadings)]:
        scale = _mixing(fit, part) * _stretched_scale(start[part], error[part], _SLOPE_UNIT)
        transform = Rescaled(scale, "stretch", _SLOPE_UNIT, sign[part], names[part])
        result[name] = _normal(name, SLOPE_SD, start[part], transform, dims)
    return result


def _margins(
    graph: ItemGraph, statistics: PairStatistics, variance: TensorVariable
) -> dict[str, TensorVariable]:
    sizes = statistics.tables.rows.encoding.n_categories
    name = "intercept" if sizes.max() == 2 else "cutpoints"
    start = priors.level_shares(statistics.thresholds)
    at_or_above = statistics.tables.margins[:, ::-1].cumsum(axis=1)[:, :0:-1]
    error = np.sqrt(start * (1 - start) / (1 + at_or_above[np.isfinite(statistics.thresholds)]))
    shares = _beta(f"{name}_share", np.ones(len(start)), priors.levels_above(sizes), start, error)
    cutpoints = priors.cutpoints_from_shares(shares, sizes, variance)
    if name == "intercept":
        return {name: pm.Deterministic(name, -cutpoints[:, 0], dims="item")}
    return {name: priors.record_cutpoints(name, graph, cutpoints, sizes)}


def _correlation_root(graph: ItemGraph, corr: np.ndarray, error: np.ndarray) -> TensorVariable:
    size, free = graph.is_correlated.sum(), np.ix_(*[graph.is_correlated] * 2)
    if size < 2:
        return pt.constant(np.eye(len(corr)))
    corr, error = corr[free], error[free]
    shape, below = priors.partial_shapes(size, ETA), np.tril_indices(size, -1)
    shares = _beta("corr_partial", shape, shape, priors.partial_shares(corr), error[below] / 2)
    return priors.correlation_root(shares, graph)


def _dependence(fit: PairFit, error: np.ndarray) -> TensorVariable:
    graph, start = fit.model.graph, fit.parameters.dependence
    if graph.edge_family.is_copula:
        mixing = _mixing(fit, slice(fit.model.n_shared, None))
        scale = mixing * _stretched_scale(start, error, _FRANK_UNIT)
        transform = Rescaled(scale, "stretch", _FRANK_UNIT)
        return _normal("dependence", graph.edge_family.prior, start, transform, "edge")
    # A start must stay positive definite, so its rows move by less than the least eigenvalue.
    matrix = correlation_matrix(len(graph.items), graph.edge_items, start)
    room = np.linalg.eigvalsh(matrix)[0] / graph.degree[graph.edge_items].max(axis=1)
    transform = Rescaled(np.minimum(_scale(error / (1 - start**2)), room), "tanh")
    return priors.residual_prior(
        "dependence", graph, graph.edge_family.prior, **_start_at(start, transform)
    )
