"""What `mcem` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pm_shuffle.backend.compat import from_groups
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
    """

    params: dict[str, np.ndarray]
    standard_errors: dict[str, np.ndarray]
    converged: bool
    history: pd.DataFrame
    initvals: dict[str, np.ndarray]
    _stores: dict[str, PairingStore] = field(default_factory=dict)
    _facts: dict[str, Any] = field(default_factory=dict)
    _labels: Any = None  # the model's dims and coords
    _approximation: Any = None  # a generator and a count -> draws of the parameters

    def summary(self) -> pd.DataFrame:
        """Each estimate with its standard error."""
        columns = {"estimate": self.params, "standard_error": self.standard_errors}
        coords, dims = self._labels
        return pd.DataFrame({key: flatten(each, coords, dims) for key, each in columns.items()})

    def __repr__(self) -> str:
        state = "Converged" if self.converged else "Did not converge"
        return f"{state} in {len(self.history)} iterations.\n{self.summary()}"

    def pairing_groups(self) -> dict[str, xr.Dataset]:
        """The pairings drawn at the estimates, laid out as in a trace of one chain."""
        draws = min(map(len, self._stores.values()))
        index = {"chain": [0], "draw": np.arange(draws)}
        posterior = {
            name: stored_variable([store], draws, self._dims(name, 1)[0])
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
        for name, values in drawn.items():
            posterior[name] = ("chain", "draw", *self._dims(name, values.ndim - 1)), values[None]
        coords = {dim: list(x) for dim, x in self._labels[0].items() if x and dim in posterior.dims}
        return groups | {"posterior": posterior.assign_coords(coords)}

    def _dims(self, name: str, ndim: int) -> list[str]:
        dims = self._labels[1].get(name, [None] * ndim)
        return [dim or f"{name}_dim_{k}" for k, dim in enumerate(dims)]


def flatten(
    values: Mapping[str, np.ndarray], coords: Mapping[str, Any], dims: Mapping[str, Sequence]
) -> dict[str, float]:
    """Entries labelled as ArviZ labels them."""
    flat = {}
    for name, value in values.items():
        axes = [coords.get(dim) for dim in dims.get(name, [None] * value.ndim)]
        for index in np.ndindex(value.shape):
            labels = ", ".join(
                str(axis[k] if axis else k) for axis, k in zip(axes, index, strict=True)
            )
            flat[f"{name}[{labels}]" if index else name] = float(value[index])
    return flat
