"""The random variable behind both questionnaire distributions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from numba import njit
from numba.extending import register_jitable
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.variable import TensorVariable

from pm_shuffle.backend.compat import numba_core_rv_funcify, support_point_rule
from pm_shuffle.backend.jit import source_key
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.laws.draws import draw_answers, predictors


class AnswersRV(RandomVariable):
    """Rows of answers to the items of a graph.

    The first parameter says where the factors come from. Slope, cutpoints and dependence follow.
    """

    __props__: tuple[str, ...] = (*RandomVariable.__props__, "graph")
    dtype = "int32"
    # The compiled function of a generator, a number of rows and that parameter, as a matrix.
    draw_factors: Callable[..., np.ndarray]

    def __init__(self, *, graph: ItemGraph, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.graph = graph

    def variable(self, *parameters: TensorVariable, size: Any = None, rng: Any = None) -> Any:
        """Apply the Op. The two PyMC lines want different arguments in a plain call."""
        rng = pytensor.shared(np.random.default_rng()) if rng is None else rng
        return self.make_node(rng, size, *parameters).default_output()

    def rng_fn(self, rng: np.random.Generator, *inputs: Any) -> np.ndarray:
        source, slope, cutpoints, dependence, size = inputs
        rows = source.shape[: -self.ndims_params[0]] if size is None else tuple(size)
        if self.ndims_params[0] == 1:
            source = np.broadcast_to(source, (*rows, source.shape[-1]))
        latent = self.draw_factors(
            rng, int(np.prod(rows)), source.reshape(-1, source.shape[-1]).copy()
        )
        shared = slope.ravel(), cutpoints.reshape(cutpoints.shape[-2:]), dependence.ravel()
        _check_lengths(*shared, self.graph.loadings, len(self.graph.edge_items))
        return draw_answers(rng, self.graph, latent, *shared).reshape(*rows, len(shared[1]))


@register_jitable
def _check_lengths(
    slope: Any, cutpoints: Any, dependence: Any, loadings: Any, n_edges: int
) -> None:
    wanted = loadings.shape[1], loadings[0].max() + 1, n_edges
    if (len(slope), len(cutpoints), len(dependence)) != wanted:
        raise ValueError("The parameters need one entry for each item, or for each edge.")


@numba_core_rv_funcify.register(AnswersRV)
def _compile_draw(op: AnswersRV, node: Any) -> tuple[Callable[..., np.ndarray], int]:
    loadings, edges, is_reversed = op.graph.loadings, op.graph.edge_items, op.graph.is_reversed
    draw_factors, draw_codes = op.draw_factors, op.graph.edge_family.draw

    @njit
    def draw(rng: Any, source: Any, slope: Any, cutpoints: Any, dependence: Any) -> np.ndarray:
        _check_lengths(slope, cutpoints, dependence, loadings, len(edges))
        latent = draw_factors(rng, 1, source.copy().reshape(-1, source.shape[-1]))
        rest = cutpoints.copy(), dependence.copy(), edges.copy(), is_reversed.copy()
        return draw_codes(rng, predictors(latent, slope.copy(), loadings.copy()), *rest)[0]

    return draw, int(source_key(type(op).__module__), 16)


@support_point_rule.register(AnswersRV)
def _lowest_answers(op: AnswersRV, rv: TensorVariable, *inputs: Variable) -> TensorVariable:
    return pt.zeros(rv.shape, dtype=rv.dtype)
