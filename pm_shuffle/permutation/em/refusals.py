"""The models for which a maximum is the wrong answer."""

from collections.abc import Iterator

import numpy as np
import pytensor.scalar as ps
from pymc import Model
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import SpecifyShape

from pm_shuffle.backend.compat import GATHERS
from pm_shuffle.permutation.graph.compiled import CompiledModel, free_pairings
from pm_shuffle.permutation.graph.scorer import Point

MOST_PARAMETERS = 1000
_ADVICE = "Use pm.sample, which integrates over them."


def refuse_unsuitable(model: Model, compiled: CompiledModel, point: Point) -> None:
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
                f"{_ADVICE} Or observe the other rows alone: `mean[perm][seen]` with `y[seen]`."
            )
        if not variable.dtype.startswith("float"):
            raise ValueError(
                f"`mcem` cannot fit the discrete values of `{variable.name}`. {_ADVICE}"
            )
    for effects, scale in _hierarchies(model, compiled, sizes):
        raise ValueError(
            f"`{effects.name}` are group effects that depend on `{scale.name}`, and maximising "
            f"over both degenerates. {_ADVICE}"
        )
    if not 0 < (count := sum(sizes.values())) <= MOST_PARAMETERS:
        raise ValueError(
            f"`mcem` fits 1 to {MOST_PARAMETERS:,} parameters, not {count:,}. Use pm.sample."
        )
    if compiled.objective is None:
        raise ValueError("`mcem` needs the gradient of the model's logp. Use pm.sample.")


def _hierarchies(
    model: Model, compiled: CompiledModel, sizes: dict[Variable, int]
) -> Iterator[tuple[Variable, Variable]]:
    """Effects and a scale of theirs, written centred or as a product."""

    def sources(*variables: Variable) -> list[Variable]:
        found = ancestors(variables, blockers=model.basic_RVs)
        return [each for each in found if each in sizes or each.owner is None]

    for variable in (each for each, size in sizes.items() if size > 1):
        for parent in sources(*variable.owner.inputs):
            if parent in sizes and model.rvs_to_values[parent].name not in compiled.in_data:
                yield variable, parent

    for node in {x.owner for x in ancestors([*model.basic_RVs, *model.potentials]) if x.owner}:
        op = getattr(node.op, "scalar_op", getattr(node.op, "core_op", node.op))
        for factor in map(_strip, node.inputs if isinstance(op, ps.Mul | Dot) else ()):
            if sizes.get(factor, 0) > 1 and not any(
                x in sizes for x in sources(*factor.owner.inputs)
            ):
                for other in node.inputs:
                    found = sources(_strip(other))
                    scales = [each for each in found if each in sizes and each is not factor]
                    if scales and not any(map(_is_data, found)):
                        yield factor, scales[0]


def _strip(variable: Variable) -> Variable:
    while variable.owner and isinstance(variable.owner.op, (DimShuffle, SpecifyShape, *GATHERS)):
        variable = variable.owner.inputs[0]
    return variable


def _is_data(variable: Variable) -> bool:
    if variable.owner or not hasattr(variable, "dtype"):
        return False
    values = variable.get_value(borrow=True) if hasattr(variable, "get_value") else variable.data
    return values.dtype.kind == "f" and values.size > 1 and np.ptp(values) > 0
