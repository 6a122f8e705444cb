"""Between a model's named variables and the unconstrained point that its `logp` takes."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pymc import Model
from pytensor.graph import vectorize_graph
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors, explicit_graph_inputs
from pytensor.tensor import TensorVariable

from pm_shuffle.permutation.graph.scorer import Point, PointFunction, without_dims
from pm_shuffle.permutation.model.objective import Layout

# These run a few thousand times at most, which takes less than compiling them.
_MODE = "FAST_COMPILE"
_STEP = 1e-3  # of the delta method, in standard errors
_MOST_DERIVED = 2000  # entries of a deterministic that is reported beside the parameters


class Scales:
    def __init__(self, model: Model, pairings: Sequence[TensorVariable]) -> None:
        named = [each for each in model.unobserved_RVs if each not in pairings]
        graphs = without_dims(model.replace_rvs_by_values(named))
        self.graphs = dict(zip((x.name for x in named), graphs, strict=True))
        self._batched: dict[tuple[str, ...], PointFunction | None] = {}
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

    def errors(
        self, point: Point, layout: Layout, x: np.ndarray, root: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Standard errors by the delta method, where `layout`'s variables are x + root × noise."""
        steps = _STEP * np.concatenate([root.T, -root.T])
        moved = self.constrain_all(point, layout.unpack_all(x + steps))
        halves = {name: np.split(1.0 * each, 2) for name, each in moved.items()}
        return {
            name: np.asarray(np.linalg.norm(up - down, axis=0) / (2 * _STEP))
            for name, (up, down) in halves.items()
        }

    def constrain_all(self, point: Point, draws: Point) -> dict[str, np.ndarray]:
        """`constrain` for many draws of some variables, along a first axis."""
        count, fixed = len(next(iter(draws.values()))), self.constrain(point)
        if (key := tuple(draws)) not in self._batched:
            self._batched[key] = _vectorised([self.graphs[name] for name in fixed], key)
        if (function := self._batched[key]) is None:
            each = [
                self.constrain({**point, **{x: draws[x][t] for x in key}}) for t in range(count)
            ]
            return {name: np.array([one[name] for one in each]) for name in fixed}
        found = zip(fixed.items(), function({**point, **draws}), strict=True)
        return {name: np.broadcast_to(x, (count, *one.shape)).copy() for (name, one), x in found}

    def unconstrain(self, draw: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The point for one draw of the free variables."""
        if missing := [name for name in self._unconstrain.names if name not in draw]:
            raise ValueError(f"The result has no draws of {missing}. Is it from this model?")
        return dict(zip(self.forward, map(np.array, self._unconstrain(draw)), strict=True))

    @cached_property
    def _unconstrain(self) -> PointFunction:
        return PointFunction(list(self.forward.values()), _MODE)


def _vectorised(graphs: list[TensorVariable], names: Sequence[str]) -> PointFunction | None:
    """None where PyTensor cannot add an axis, as with the variables of `pymc.dims`."""
    batch = {
        x: pt.TensorType(x.dtype, (None, *x.type.shape))(x.name)
        for x in explicit_graph_inputs(graphs)
        if x.name in names
    }
    try:
        return PointFunction(vectorize_graph(graphs, batch), _MODE)
    except (NotImplementedError, TypeError, ValueError):
        return None
