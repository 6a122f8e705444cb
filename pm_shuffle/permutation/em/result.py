"""What `mcem` returns."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pm_shuffle.backend.compat import from_groups
from pm_shuffle.permutation.model_free.reference import disagreement
from pm_shuffle.permutation.results.store import PairingStore
from pm_shuffle.permutation.results.traces import stored_variable


@dataclass(repr=False, eq=False)
class MCEMResult:
    """A fit by Monte Carlo EM. The result functions, such as `best_match`, accept it.

    Attributes
    ----------
    params, standard_errors : dict
        By variable name, on the constrained scale. They include small deterministics. Standard
        errors allow for the unknown pairing and for Monte Carlo error.
    converged : bool
    history : pandas.DataFrame
        A row for each iteration: its `draws`, its largest `step` and `monte_carlo_error` in
        standard errors, and each parameter after it. A parameter with one of those three names
        gets a final underscore.
    initvals : dict
        The estimates and a drawn pairing, for `pm.sample(initvals=...)`.
    problems : list of str
        Why it did not converge, and whether it disagrees with the model-free estimate.
    """

    params: dict[str, np.ndarray]
    standard_errors: dict[str, np.ndarray]
    converged: bool
    history: pd.DataFrame
    initvals: dict[str, np.ndarray]
    problems: list[str]
    _stores: dict[str, PairingStore] = field(default_factory=dict)
    _facts: dict[str, Any] = field(default_factory=dict)
    _naming: Any = None
    _approximation: Any = None  # a generator and a count -> draws of the parameters

    def hold_against(self, figures: dict[str, float]) -> None:
        """Keep the model-free figures for `diagnose`, and note a disagreement."""
        self._facts |= figures
        self.problems += filter(None, [disagreement(figures, self.params)])

    def summary(self) -> pd.DataFrame:
        """Each estimate with its standard error."""
        columns = {"estimate": self.params, "standard_error": self.standard_errors}
        return pd.DataFrame({key: self._naming.flatten(each) for key, each in columns.items()})

    def __repr__(self) -> str:
        state = "Converged" if self.converged else "Did not converge"
        lines = [f"{state} in {len(self.history)} iterations.", str(self.summary())]
        return "\n".join([*lines, *self.problems])

    def pairing_groups(self) -> dict[str, xr.Dataset]:
        """The pairings drawn at the estimates, laid out as in a trace of one chain."""
        draws = min(map(len, self._stores.values()))
        index = {"chain": [0], "draw": np.arange(draws)}
        posterior = {
            name: stored_variable([store], draws, self._naming.dims_of(name, 1)[0])
            for name, store in self._stores.items()
        }
        stats = {key: (("chain", "draw"), np.full((1, draws), x)) for key, x in self._facts.items()}
        return {"posterior": xr.Dataset(posterior, index), "sample_stats": xr.Dataset(stats, index)}

    def to_inference_data(self, random_seed: Any = 0) -> Any:
        """A trace for ArviZ, of one chain.

        It has the pairings drawn at the estimates and, beside each, an independent draw of the
        parameters from the normal approximation on their unconstrained scale.
        """
        if any(np.isnan(each).any() for each in self.standard_errors.values()):
            raise ValueError(
                "This fit has no standard errors, so its parameters cannot be drawn: it is a "
                "baseline, or did not end at a maximum. Read `params`, or use pm.sample."
            )
        return from_groups(self.groups(random_seed))

    def groups(self, random_seed: Any = 0) -> dict[str, xr.Dataset]:
        """Those of `to_inference_data`. Without standard errors, the parameters do not vary."""
        groups = self.pairing_groups()
        posterior = groups["posterior"]
        drawn = self._approximation(np.random.default_rng(random_seed), posterior.sizes["draw"])
        drawn = self._naming.dataset(
            {name: x[None] for name, x in drawn.items()}, ("chain", "draw")
        )
        return groups | {"posterior": self._naming.labelled(posterior.merge(drawn))}
