"""The exact law of a questionnaire's answers, given its factors."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pymc.distributions.distribution import Discrete
from pytensor.graph.basic import Variable
from pytensor.tensor.variable import TensorVariable

from pm_shuffle.backend.compat import logprob_rule
from pm_shuffle.backend.jit import jit
from pm_shuffle.cca.data.answers import by_label, declared_codes, read_answers
from pm_shuffle.cca.data.encoding import Declared
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.laws.elimination import plan_circuit
from pm_shuffle.cca.models import checks
from pm_shuffle.cca.models.answers_rv import AnswersRV
from pm_shuffle.cca.ops.exact import ExactLogp
from pm_shuffle.cca.pairs.level_order import check_answers_order


@jit
def _given_factors(rng: np.random.Generator, n_rows: int, latent: np.ndarray) -> np.ndarray:
    return latent


class StructuredCCARV(AnswersRV):
    name = "structured_cca"
    signature = "(f),(l),(p,k),(e)->(p)"
    _print_name = ("StructuredCCA", "\\operatorname{StructuredCCA}")
    draw_factors = staticmethod(_given_factors)


@logprob_rule.register(StructuredCCARV)
def _structured_logp(
    op: StructuredCCARV, values: list[TensorVariable], *inputs: TensorVariable, **kwargs: Any
) -> TensorVariable:
    (answers,), (_, _, latent, *shared) = values, inputs
    slope, cutpoints, dependence = map(checks.without_row_axes, shared, (1, 2, 1))
    if answers.type.broadcastable[:-1] != latent.type.broadcastable[:-1]:
        rows = tuple(pt.broadcast_shape(answers[..., 0], latent[..., 0]))
        answers, latent = (pt.broadcast_to(x, (*rows, x.shape[-1])) for x in (answers, latent))
    logp = ExactLogp(op.graph)(answers, latent, slope, cutpoints, dependence)
    return checks.checked_logp(logp, op.graph, cutpoints, dependence)


def check_exact(graph: ItemGraph) -> None:
    """Refuse a graph that has no exact likelihood, by its family or its width."""
    if graph.edges and not graph.edge_family.is_copula:
        raise ValueError(
            "The exact likelihood needs Frank edges: pass graph.with_family('frank'), or keep "
            "Gaussian ones with PairwiseCCA or likelihood='pairwise'."
        )
    plan_circuit(graph)


def _as_latent(graph: ItemGraph, latent: Any) -> TensorVariable:
    latent = checks.labelled(latent)
    return checks.as_parameter(
        latent, "latent", *[None] * (np.ndim(latent) - 1), list(graph.factors)
    )


class StructuredCCA(Discrete):
    r"""The exact law of each row of answers, given its factors.

    The margins are probit: :math:`P(Y_i \le k \mid x) = \Phi(c_{ik} - a_i x)`, or
    :math:`P(Y_i = 1 \mid x) = \Phi(a_i x + b_i)` for binary items. With :math:`u_i` an item's
    marginal CDF and :math:`h_i` its degree, the joint CDF is

    .. math:: \prod_{i \leftrightarrow j} C(u_i^{1/h_i}, u_j^{1/h_j}; \theta_{ij})
              \prod_{i: h_i = 0} u_i,

    where :math:`C` is the Frank copula (Silva, UAI 2012). The support is rows of codes from
    0 to K − 1. An observed −1 is no answer, and is summed out.

    Parameters
    ----------
    name : str
    graph : ItemGraph
        With Frank edges, of a width of at most 10.
    latent : tensor, shape (rows, factors)
        Any tensor: free, regressed on covariates, or part of a hierarchy.
    slope : tensor, shape (items,)
        On each item's own factor. A matrix of items × factors gives the cross-loadings' too.
    cross_slope : tensor, shape (cross-loadings,)
    intercept : tensor, shape (items,), optional
        For a questionnaire whose items are all binary.
    cutpoints : tensor, shape (items, K − 1), optional
        Increasing along each row. Rows of items with fewer levels end in ``inf``.
    dependence : tensor, shape (edges,)
        The Frank parameters: 0 is independence, and the limit is ±300.
    observed : data frame or array, optional
        Any data frame is matched by column name. An array or a ``pm.Data`` holds codes.
    levels, missing : list or mapping, optional
        The levels from low to high, and values that mean no answer: one list for all items,
        or a list for each of some items.

    Examples
    --------
    >>> import pymc as pm
    >>> graph = ItemGraph({"mood": ["a", "b", "c", "d"]}, edges=[("a", "b")])
    >>> with pm.Model(coords=graph.coords):
    ...     y = StructuredCCA(
    ...         "y",
    ...         graph,
    ...         latent=pm.Normal("latent", shape=(2, 1)),
    ...         slope=pm.HalfNormal("slope", dims="item"),
    ...         intercept=pm.Normal("intercept", dims="item"),
    ...         dependence=pm.Normal("dependence", 0, 5, dims="edge"),
    ...         observed=[[0, 0, 1, -1], [1, 1, 1, 0]],
    ...     )
    """

    rv_type = StructuredCCARV

    def __new__(
        cls,
        name: str,
        graph: ItemGraph,
        *,
        observed: Any = None,
        levels: Declared = None,
        missing: Declared = None,
        **kwargs: Any,
    ) -> TensorVariable:
        graph = checks.as_graph(graph)
        if observed is None or isinstance(observed, Variable):
            if levels is not None or missing is not None:
                raise ValueError("levels and missing need observed, and not a tensor of codes.")
            return super().__new__(cls, name, graph, observed=observed, **kwargs)
        cutpoints = checks.as_cutpoints(graph, kwargs.get("intercept"), kwargs.get("cutpoints"))
        sizes = partial(checks.level_counts, cutpoints)
        codes = declared_codes(observed, graph, levels, missing)
        answers = read_answers(observed, graph.items, sizes=sizes, **codes)
        check_answers_order(answers, graph)
        if isinstance(kwargs["latent"], pd.DataFrame):
            kwargs["latent"] = by_label(kwargs["latent"], answers.index, "latent")
        observed, found = answers.codes, checks.known_shape(_as_latent(graph, kwargs["latent"]))
        if len(found) == 2 and found[0] not in (None, 1, len(observed)):
            raise ValueError(f"latent has {found[0]} rows, but observed has {len(observed)}.")
        return super().__new__(cls, name, graph, observed=observed, **kwargs)

    @classmethod
    def rv_op(cls, *parameters: TensorVariable, graph: ItemGraph, **kwargs: Any) -> Any:
        return StructuredCCARV(graph=graph).variable(*parameters, **kwargs)

    @classmethod
    def dist(
        cls,
        graph: ItemGraph,
        *,
        latent: Any,
        slope: Any,
        cross_slope: Any = None,
        intercept: Any = None,
        cutpoints: Any = None,
        dependence: Any = None,
        **kwargs: Any,
    ) -> TensorVariable:
        """Return the distribution without adding it to a model."""
        check_exact(checks.as_graph(graph))
        shared = checks.as_shared(graph, slope, cross_slope, intercept, cutpoints, dependence)
        return super().dist([_as_latent(graph, latent), *shared], graph=graph, **kwargs)
