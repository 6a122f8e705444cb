"""The pairwise composite likelihood of a questionnaire, with its factors integrated out."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import Discrete
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.variable import TensorVariable

from pm_shuffle.backend.compat import logprob_rule
from pm_shuffle.cca.data.encoding import Declared
from pm_shuffle.cca.data.rows import read_rows
from pm_shuffle.cca.families.correlation import CorrelationLogDet, draw_correlated
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.models import checks
from pm_shuffle.cca.models.answers_rv import AnswersRV
from pm_shuffle.cca.models.evidence import PairEvidence, warn_of_idle_edges
from pm_shuffle.cca.ops.pairwise import NotPointwise, PairwiseLogp
from pm_shuffle.cca.pairs.likelihood import calibrated_arrays, composite_arrays
from pm_shuffle.cca.pairs.statistics import PairStatistics
from pm_shuffle.cca.pairs.tables import PairTables


class PairwiseCCARV(AnswersRV):
    __props__ = (*AnswersRV.__props__, "calibrated", "evidence")
    name = "pairwise_cca"
    signature = "(f,f),(l),(p,k),(e)->(p)"
    _print_name = ("PairwiseCCA", "\\operatorname{PairwiseCCA}")
    draw_factors = staticmethod(draw_correlated)

    def __init__(self, *, calibrated: bool, evidence: PairEvidence | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.calibrated, self.evidence = calibrated, evidence


@logprob_rule.register(PairwiseCCARV)
def _pairwise_logp(
    op: PairwiseCCARV, values: list[TensorVariable], *inputs: TensorVariable, **kwargs: Any
) -> TensorVariable:
    (answers,), graph, evidence = values, op.graph, op.evidence
    corr, slope, cutpoints, dependence = map(checks.without_row_axes, inputs[2:], (2, 1, 2, 1))
    if not isinstance(answers, Constant):
        raise ValueError(
            "PairwiseCCA is a likelihood for fixed data: pass a DataFrame or an array as "
            "observed. Without data it only gives forward draws."
        )
    if evidence is None or not np.array_equal(answers.data, evidence.codes):
        rows = read_rows(answers.data, graph.items, sizes=partial(checks.level_counts, cutpoints))
        statistics = PairStatistics.estimate(PairTables.count(rows))
        if op.calibrated:
            statistics.tables.check_items()
            statistics = statistics.allowing_for_blanks(graph)
        evidence = _evidence(statistics, graph, op.calibrated)

    corr = pt.specify_shape(corr, (len(graph.factors),) * 2)
    dependence = pt.specify_shape(dependence, len(graph.edges))
    total = PairwiseLogp(op.calibrated)(
        corr, slope, cutpoints[:, : evidence.n_cutpoints], dependence, *evidence.variables
    )[0]
    total = check_parameters(total, CorrelationLogDet()(corr)[0] > -np.inf, msg="corr is valid")
    total = checks.checked_logp(total, graph, cutpoints, dependence)
    # A model's data carry the variable's name. A direct call of pm.logp gets the plain total, and
    # so does the model itself: PyMC asks a copy of it for the pointwise log likelihood.
    return total if answers.name is None or inputs[0] is evidence.stream else NotPointwise()(total)


def _evidence(statistics: PairStatistics, graph: ItemGraph, calibrated: bool) -> PairEvidence:
    if calibrated:
        arrays = calibrated_arrays(statistics.composite(), graph)
    else:
        arrays = composite_arrays(statistics.tables.observed or statistics.tables, graph)
    return PairEvidence(statistics.tables.rows.codes, statistics.thresholds.shape[1], arrays)


class PairwiseCCA(Discrete):
    r"""Rows of answers with the factors integrated out, fitted through their pairs of items.

    The factors are :math:`N(0, \text{corr})`, and answers follow `StructuredCCA` given them.
    The raw log likelihood is :math:`\sum_{i<j} \sum_{kl} n_{ijkl} \log P(Y_i = k, Y_j = l)`
    (Silva, UAI 2012). It counts each answer many times, so by default it is replaced by a
    normal likelihood of the pair statistics whose curvature is the Godambe information.
    The cost of a gradient does not depend on the number of rows.

    Forward draws are whole rows of codes from 0 to K − 1. There is no pointwise log
    likelihood, and asking for one is an error.

    Parameters
    ----------
    name : str
    graph : ItemGraph
    corr : tensor, shape (factors, factors)
        The factors' correlation matrix, not its Cholesky factor: see `correlation_prior`.
        One factor needs none.
    slope : tensor, shape (items,)
        On each item's own factor. A matrix of items × factors gives the cross-loadings' too.
    cross_slope : tensor, shape (cross-loadings,)
    intercept : tensor, shape (items,), optional
        For a questionnaire whose items are all binary.
    cutpoints : tensor, shape (items, K − 1), optional
        Increasing along each row, and padded with ``inf``: see `cutpoints_prior`.
    dependence : tensor, shape (edges,)
        Frank parameters, or residual correlations that form a positive definite matrix.
    family : {"frank", "gaussian"}, optional
        In place of the graph's own.
    calibrated : bool
        False gives the raw composite likelihood, whose posterior is too narrow.
    observed : data frame or array, optional
        Any data frame is matched by column name. An array holds codes.
    continuous : iterable, optional
        Items such as sliders, besides the graph's own. Each is read on as many levels as its row
        of ``cutpoints`` allows, which should be 20.
    levels, missing : list or mapping, optional
        The levels from low to high, and values that mean no answer: one list for all items,
        or a list for each of some items.
    weights, sampling_weights : column name or array, optional
        Frequency weights, which count respondents, and sampling weights, whose scale is free.

    Examples
    --------
    >>> import pymc as pm
    >>> graph = ItemGraph({"mood": ["a", "b", "c", "d"]}, edges=[("a", "b")])
    >>> truth = PairwiseCCA.dist(graph, slope=1, intercept=0, dependence=5, size=500)
    >>> with pm.Model(coords=graph.coords):
    ...     y = PairwiseCCA(
    ...         "y",
    ...         graph,
    ...         slope=pm.HalfNormal("slope", 2, dims="item"),
    ...         intercept=pm.Normal("intercept", 0, 2, dims="item"),
    ...         dependence=pm.Normal("dependence", 0, 10, dims="edge"),
    ...         observed=pm.draw(truth, random_seed=1),
    ...     )
    """

    rv_type = PairwiseCCARV

    def __new__(
        cls,
        name: str,
        graph: ItemGraph,
        *,
        family: str | None = None,
        calibrated: bool = True,
        observed: Any = None,
        continuous: Iterable[Any] = (),
        levels: Declared = None,
        missing: Declared = None,
        weights: Any = None,
        sampling_weights: Any = None,
        **kwargs: Any,
    ) -> TensorVariable:
        graph = checks.as_graph(graph, family).with_continuous(continuous)
        cutpoints = checks.as_cutpoints(graph, kwargs.get("intercept"), kwargs.get("cutpoints"))
        if isinstance(observed, Variable):
            raise ValueError(
                "PairwiseCCA counts its data once, so observed must be a DataFrame or an array, "
                "not pm.Data or another tensor."
            )
        reading = {"weights": weights, "sampling_weights": sampling_weights}
        reading |= {"levels": levels, "missing": missing}
        kwargs["calibrated"] = calibrated
        if observed is None:
            if any(option is not None for option in reading.values()):
                raise ValueError("levels, missing, weights and sampling_weights need observed.")
            return super().__new__(cls, name, graph, **kwargs)
        if not isinstance(observed, PairStatistics):
            reading["sizes"] = partial(checks.level_counts, cutpoints)
            observed = PairStatistics.read(observed, graph, **reading)
        warn_of_idle_edges(observed, graph)
        evidence = _evidence(observed, graph, calibrated)
        variable = super().__new__(
            cls, name, graph, evidence=evidence, observed=evidence.codes, **kwargs
        )
        evidence.stream = variable.owner.inputs[0]
        return variable

    @classmethod
    def rv_op(cls, *parameters: TensorVariable, props: dict[str, Any], **kwargs: Any) -> Any:
        return PairwiseCCARV(**props).variable(*parameters, **kwargs)

    @classmethod
    def dist(
        cls,
        graph: ItemGraph,
        *,
        corr: Any = None,
        slope: Any,
        cross_slope: Any = None,
        intercept: Any = None,
        cutpoints: Any = None,
        dependence: Any = None,
        family: str | None = None,
        calibrated: bool = True,
        evidence: PairEvidence | None = None,
        **kwargs: Any,
    ) -> TensorVariable:
        """Return the distribution without adding it to a model. ``size`` counts its rows."""
        graph = checks.as_graph(graph, family)
        shared = checks.as_shared(graph, slope, cross_slope, intercept, cutpoints, dependence)
        props = {"graph": graph, "calibrated": calibrated, "evidence": evidence}
        return super().dist([checks.as_corr(graph, corr), *shared], props=props, **kwargs)
