"""NUTS that rests for as long as over-relaxation serves in its place."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pymc import NUTS, Model
from pymc.sampling.mcmc import assign_step_methods
from pymc.step_methods import STEP_METHODS

from pm_shuffle.permutation.graph.scorer import Point

_LEAST_TUNE = 100
_CHOICES = ("step", "nuts", "target_accept", "permutation", "backend")  # then the user has chosen


class StandbyNUTS(NUTS):
    """The pairings' step wakes it, within the first `trial` draws of tuning or never."""

    def __init__(self, vars: list, trial: int, **kwargs: Any) -> None:
        super().__init__(vars, **kwargs)
        self.trial, self.is_awake = trial, True
        blank = {"f": np.nan, "O": None}
        self.at_rest = {
            name: blank.get(np.dtype(kind).kind, 0)
            for name, (kind, _) in self.stats_dtypes_shapes.items()
        }

    def step(self, point: Point) -> tuple[Point, list[dict[str, Any]]]:
        return super().step(point) if self.is_awake else (point, [dict(self.at_rest)])


def standby_nuts(model: Model, options: Mapping[str, Any]) -> StandbyNUTS | None:
    """For the variables that `pm.sample`, with these options, would give to NUTS."""
    tune = 1000 if options.get("tune") is None else options["tune"]
    if tune < _LEAST_TUNE or any(options.get(each) for each in _CHOICES):
        return None
    if not (variables := assign_step_methods(model, None, STEP_METHODS)[1].get(NUTS)):
        return None
    compile_kwargs = options.get("compile_kwargs")
    return StandbyNUTS(variables, tune // 2, model=model, compile_kwargs=compile_kwargs)
