"""Between a model's named variables and the unconstrained point that its `logp` takes."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pymc import Model
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from pm_shuffle.permutation.graph.scorer import Point, PointFunction, without_dims

# These run a few thousand times at most, which takes less than compiling them.
_MODE = "FAST_COMPILE"
_MOST_DERIVED = 2000  # entries of a deterministic that is reported beside the parameters


class Scales:
    def __init__(self, model: Model, pairings: Sequence[TensorVariable]) -> None:
        named = [each for each in model.unobserved_RVs if each not in pairings]
        graphs = without_dims(model.replace_rvs_by_values(named))
        self.graphs = dict(zip((x.name for x in named), graphs, strict=True))
        self.derived = {each.name for each in model.deterministics}
        self.pairings = {model.rvs_to_values[each] for each in pairings}

        draws = {each: each.type(name=each.name) for each in model.free_RVs}
        self.forward = {}
        for each, draw in draws.items():
            transform = model.rvs_to_transforms[each]
            value = each if transform is None else transform.forward(each, *each.owner.inputs)
            self.forward[model.rvs_to_values[each].name] = (
                draw if transform is None else clone_replace(value, draws)
            )

    def derived_sizes(self, point: Point) -> dict[str, int]:
        return dict(zip(sorted(self.derived), map(int, self._sizes(point)), strict=True))

    @cached_property
    def _sizes(self) -> PointFunction:
        return PointFunction([pt.prod(self.graphs[x].shape) for x in sorted(self.derived)], _MODE)

    def constrain(self, point: Point) -> dict[str, np.ndarray]:
        """The parameters, and the small deterministics that no pairing affects."""
        if "_constrain" not in vars(self):
            sizes = self.derived_sizes(point)
            self._reported = [
                name
                for name, graph in self.graphs.items()
                if sizes.get(name, 0) <= _MOST_DERIVED
                and self.pairings.isdisjoint(ancestors([graph]))
            ]
            self._constrain = PointFunction([self.graphs[name] for name in self._reported], _MODE)
        return dict(zip(self._reported, map(np.array, self._constrain(point)), strict=True))

    def unconstrain(self, draw: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The point for one draw of the free variables."""
        if missing := [name for name in self._unconstrain.names if name not in draw]:
            raise ValueError(f"The result has no draws of {missing}. Is it from this model?")
        return dict(zip(self.forward, map(np.array, self._unconstrain(draw)), strict=True))

    @cached_property
    def _unconstrain(self) -> PointFunction:
        return PointFunction(list(self.forward.values()), _MODE)
