"""A model's parameters, and those of them for which a maximum is the wrong answer."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import permutations

import numpy as np
import pytensor.scalar as ps
from pymc import Model
from pytensor.compile.ops import ViewOp
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorType
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import Subtensor

from pm_shuffle.backend.compat import GATHERS
from pm_shuffle.permutation.graph.scorer import Point
from pm_shuffle.permutation.model.compiled import CompiledModel, free_pairings

ADVICE = "Use pm.sample, which integrates over them."
_LINEAR = (
    DimShuffle,
    SpecifyShape,
    Reshape,
    Subtensor,
    CumOp,
    ps.Neg,
    ps.Identity,
    ViewOp,
    *GATHERS,
)
# The parameter that only shifts a distribution, by its place.
_LOCATIONS = {"t": 1, "multivariate_studentt": 1} | dict.fromkeys(
    ["normal", "multivariate_normal", "lognormal", "laplace", "logistic", "cauchy", "gumbel"], 0
)


def parameter_sizes(model: Model, point: Point, fitter: str, most: int) -> dict[Variable, int]:
    """The size of each parameter, if a fitter that climbs gradients can take them all."""
    pairings = free_pairings(model)
    if not pairings:
        raise ValueError("The model has no permutation or matching. Use pm.find_MAP.")
    sizes = {
        x: point[model.rvs_to_values[x].name].size for x in model.free_RVs if x not in pairings
    }
    for variable in sizes:
        if variable.name.endswith("_unobserved"):
            raise ValueError(
                f"`{variable.name}` holds missing values, which cannot be maximised over. "
                f"{ADVICE} Or observe the other rows alone: `mean[perm][seen]` with `y[seen]`."
            )
        if not variable.dtype.startswith("float"):
            raise ValueError(
                f"`{fitter}` cannot fit the discrete values of `{variable.name}`. {ADVICE}"
            )
    if not 0 < (count := sum(sizes.values())) <= most:
        raise ValueError(f"`{fitter}` fits 1 to {most:,} parameters, not {count:,}. Use pm.sample.")
    return sizes


def hierarchies(
    model: Model, compiled: CompiledModel, sizes: dict[Variable, int]
) -> list[tuple[Variable, Variable]]:
    """Group effects, each with a learned scale of theirs. Their joint maximum degenerates."""
    return [*_centred(model, compiled, sizes), *_non_centred(model, sizes)]


def _sources(model: Model, variables: Sequence[Variable]) -> list[Variable]:
    """The random variables and the data that go into some variables."""
    found = ancestors(variables, blockers=model.basic_RVs)
    return [each for each in found if each in model.free_RVs or _is_data(each)]


def _centred(
    model: Model, compiled: CompiledModel, sizes: dict[Variable, int]
) -> Iterator[tuple[Variable, Variable]]:
    """Effects, and a parameter that shapes their prior and nothing else."""
    for effects in (each for each, size in sizes.items() if size > 1):
        op, parameters = effects.owner.op, effects.owner.inputs
        location = _LOCATIONS.get(getattr(op, "name", ""))
        parameters = parameters if location is None else op.dist_params(effects.owner)
        for parent in _sources(model, [x for k, x in enumerate(parameters) if k != location]):
            if parent in sizes and model.rvs_to_values[parent].name not in compiled.in_data:
                yield effects, parent


def _non_centred(model: Model, sizes: dict[Variable, int]) -> Iterator[tuple[Variable, Variable]]:
    """Effects and a scale that act only as their product, so that the priors alone split it."""
    uses = [x for each in model.basic_RVs for x in each.owner.inputs] + model.potentials
    products = defaultdict(list)
    for variable in ancestors(uses):
        for effects, other in permutations(_factors(variable), 2):
            found = _sources(model, [other]) if sizes.get(effects, 0) > 1 else []
            for scale in found if all(each in sizes for each in found) else ():
                products[scale].append((effects, variable))
    for scale, found in sorted(products.items(), key=lambda item: sizes[item[0]]):
        elsewhere = set(ancestors(uses, blockers=[*model.basic_RVs, *(x for _, x in found)]))
        for effects, _ in found:
            if effects is not scale and not {effects, scale} & elsewhere:
                yield effects, scale


def _factors(variable: Variable) -> list[Variable]:
    """Those of a product or a quotient, through whatever is linear in them."""
    node = variable.owner
    op = node and getattr(node.op, "scalar_op", getattr(node.op, "core_op", node.op))
    if isinstance(op, ps.Mul | ps.TrueDiv | Dot):
        return [factor for each in node.inputs for factor in _factors(each)]
    return _factors(node.inputs[0]) if isinstance(op, _LINEAR) else [variable]


def _is_data(variable: Variable) -> bool:
    if variable.owner or not isinstance(variable.type, TensorType):
        return False
    values = variable.data if isinstance(variable, Constant) else variable.get_value(borrow=True)
    return values.dtype.kind == "f" and values.size > 1 and np.ptp(values) > 0
