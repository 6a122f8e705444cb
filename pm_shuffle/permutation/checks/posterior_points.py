"""Walk through a trace's draws as points of the model, with each one's pair scores."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from pymc import Model, modelcontext

from pm_shuffle.permutation.core.likelihood import Likelihood
from pm_shuffle.permutation.graph.scorer import Scorer
from pm_shuffle.permutation.model.compiled import compile_model
from pm_shuffle.permutation.model.conditional import Conditional
from pm_shuffle.permutation.results.traces import as_groups, pairing_draws


def scorer_for(conditional: Conditional, job: str) -> Scorer:
    if conditional.scorer is None:
        raise ValueError(
            f"{job} needs a likelihood that sums over rows, but {conditional.why_slow}."
        )
    return conditional.scorer


class ScoredDraws:
    def __init__(self, result: Any, model: Model | None, var_name: str | None, job: str) -> None:
        self.model = modelcontext(model)
        self.compiled = compile_model(self.model)
        self.groups = as_groups(result)
        self.draws = pairing_draws(result, var_name)
        conditional = self.compiled.conditionals.get(self.draws.name)
        if conditional is None or conditional.structure.n != self.draws.n:
            raise ValueError(f"The result's `{self.draws.name}` is not a pairing of this model.")
        ids = self.draws.fingerprints, conditional.structure.fingerprints
        if all(ids) and ids[0] != ids[1]:
            raise ValueError("The result is from a model of other records, or of another order.")
        self.scorer, self.structure = scorer_for(conditional, job), conditional.structure

    def spread(self, most: int) -> Iterator[tuple[np.ndarray, Likelihood, np.ndarray]]:
        """The pairing, the likelihood and gamma, at up to `most` evenly spaced draws."""
        posterior, count = self.groups["posterior"], len(self.draws)
        variables = {
            x.name: (posterior[x.name].variable.transpose("chain", "draw", ...), x.dtype)
            for x in self.model.free_RVs
            if x.name in posterior
        }
        for number in np.linspace(0, count - 1, min(most, count)).round().astype(int):
            place = divmod(number, posterior.sizes["draw"])
            draw = {
                name: np.array(x[place].values, dtype) for name, (x, dtype) in variables.items()
            }
            yield draw[self.draws.name], *self.scorer(self.compiled.scales.unconstrain(draw))
