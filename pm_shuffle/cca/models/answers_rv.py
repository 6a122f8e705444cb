"""The random variable behind both questionnaire distributions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from numba import njit
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.variable import TensorVariable

from pm_shuffle.backend.compat import numba_core_rv_funcify, support_point_rule
from pm_shuffle.backend.jit import source_key
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.laws.draws import draw_answers, draw_given_latent


class AnswersRV(RandomVariable):
    """Rows of answers to the items of a graph.

    The first parameter says where the factors come from. Slope, cutpoints and dependence follow.
    """

    __props__: tuple[str, ...] = (*RandomVariable.__props__, "graph", "family")
    dtype = "int32"

    def __init__(self, *, graph: ItemGraph, family: str = "frank", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.graph, self.family = graph, family

    def variable(self, *parameters: TensorVariable, size: Any = None, rng: Any = None) -> Any:
        """Apply the Op. The two PyMC lines want different arguments in a plain call."""
        rng = pytensor.shared(np.random.default_rng()) if rng is None else rng
        return self.make_node(rng, size, *parameters).default_output()

    def draw_factors(self, rng: np.random.Generator, source: np.ndarray, size: Any) -> np.ndarray:
        """Return the factors of all rows."""
        raise NotImplementedError

    @staticmethod
    def draw_row_factors(rng: np.random.Generator, source: np.ndarray) -> np.ndarray:
        """Return one row's factors as a matrix, in code that Numba can compile."""
        raise NotImplementedError

    def rng_fn(self, rng: np.random.Generator, *inputs: Any) -> np.ndarray:
        source, slope, cutpoints, dependence, size = inputs
        latent, graph = self.draw_factors(rng, source, size), self.graph
        codes = draw_answers(
            rng,
            latent.reshape(-1, latent.shape[-1]),
            *(graph.item_factor, graph.edge_items, graph.is_reversed),
            *(slope.ravel(), cutpoints.reshape(cutpoints.shape[-2:]), dependence.ravel()),
            self.family,
        )
        return codes.reshape(*latent.shape[:-1], len(graph.degree))


@numba_core_rv_funcify.register(AnswersRV)
def _compile_draw(op: AnswersRV, node: Any) -> tuple[Callable[..., np.ndarray], int]:
    factor, edges, is_reversed = op.graph.item_factor, op.graph.edge_items, op.graph.is_reversed
    gaussian, row_factors = op.family == "gaussian", njit(op.draw_row_factors)

    @njit
    def draw(rng: Any, source: Any, slope: Any, cutpoints: Any, dependence: Any) -> np.ndarray:
        latent = row_factors(rng, source)
        structure = factor.copy(), edges.copy(), is_reversed.copy(), gaussian
        return draw_given_latent(
            rng, latent, slope.copy(), cutpoints.copy(), dependence.copy(), structure
        )[0]

    return draw, int(source_key(__name__), 16)


@support_point_rule.register(AnswersRV)
def _lowest_answers(op: AnswersRV, rv: TensorVariable, *inputs: Variable) -> TensorVariable:
    return pt.zeros(rv.shape, dtype=rv.dtype)
