"""What `adjust` returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd
import xarray as xr

from pm_shuffle.backend.compat import from_groups
from pm_shuffle.permutation.inputs import numbers
from pm_shuffle.permutation.results.naming import Naming

_CHAINS = 4
Values = dict[str, np.ndarray]


class Summary(pd.DataFrame):
    """A data frame that is shown with the sentences in `attrs["notes"]`."""

    def __repr__(self) -> str:
        return "\n".join([self.to_string(float_format="{:.4g}".format), *self.attrs["notes"]])

    def _repr_html_(self) -> str:
        return super()._repr_html_() + "".join(f"<p>{each}</p>" for each in self.attrs["notes"])


def describe(params: Values, draws: Mapping[str, np.ndarray]) -> dict[str, Values]:
    """The columns of a summary, by variable."""
    low, high = (
        {name: np.asarray(np.quantile(1.0 * x, level, axis=0)) for name, x in draws.items()}
        for level in (0.025, 0.975)
    )
    errors = {name: np.asarray(x.std(axis=0)) for name, x in draws.items()}
    return {"estimate": params, "standard_error": errors, "low": low, "high": high}


@dataclass(repr=False, eq=False)
class AdjustedFit:
    """Estimates of what a model would give on the correctly linked file.

    Attributes
    ----------
    params, standard_errors : dict
        By variable name, with small deterministics that have no rows. The errors allow for
        sampling, for the wrong links and for doubt about their rate.
    intervals : dict
        A 95% pair `(low, high)` for each of those.
    naive : dict
        The estimates that take every link as right.
    model_share : float
        How much of the slopes rests on the outcome model's being true, from 0 to 1.
    converged : bool
    """

    params: Values
    standard_errors: Values
    intervals: dict[str, tuple[np.ndarray, np.ndarray]]
    naive: Values
    model_share: float
    converged: bool
    _notes: list[str]
    _draws: Values
    _naming: Naming
    _at_rate: Callable[[float], dict[str, Values]] | None

    def summary(self) -> pd.DataFrame:
        """The naive and the adjusted estimates side by side, and what the latter rest on."""
        low, high = ({name: x[k] for name, x in self.intervals.items()} for k in (0, 1))
        columns = {"naive": self.naive, "adjusted": self.params}
        columns |= {"standard_error": self.standard_errors, "low": low, "high": high}
        flat = {key: self._naming.flatten(each) for key, each in columns.items()}
        table = Summary(flat, index=list(flat["adjusted"]))
        table.attrs["notes"] = self._notes
        return table

    def __repr__(self) -> str:
        return repr(self.summary())

    def __getstate__(self) -> bytes:
        """It holds the model's compiled functions, which `pickle` alone cannot always write."""
        return cloudpickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

    def sensitivity(self, rates: Sequence[float]) -> pd.DataFrame:
        """The fit at each of some mean mismatch rates, taken as known.

        It has a row for each rate. Under "estimate", "standard_error", "low" and "high", it has a
        column for each parameter. `plot_sensitivity` draws it.
        """
        if self._at_rate is None:
            raise ValueError("This fit's prior has no mismatch rate that could be varied.")
        chosen = numbers(rates, "rates").ravel()
        if not len(chosen) or not ((chosen >= 0) & (chosen < 1)).all():
            raise ValueError(f"`rates` must be shares, from 0 to below 1; got {rates}.")
        rows = [
            {
                (key, label): value
                for key, values in self._at_rate(rate).items()
                for label, value in self._naming.flatten(values).items()
            }
            for rate in chosen
        ]
        index = pd.Index(chosen, name="mismatch_rate")
        return pd.DataFrame(rows, index, pd.MultiIndex.from_tuples(rows[0]))

    def to_inference_data(self) -> Any:
        """The draws behind the intervals, for ArviZ. Its `to_netcdf` saves them.

        The groups `naive` and `adjusted` hold the two estimates, with the summary's notes.
        """
        draws = {name: x.reshape(_CHAINS, -1, *x.shape[1:]) for name, x in self._draws.items()}
        posterior = self._naming.dataset(draws, ("chain", "draw"))
        posterior = posterior.assign_coords(
            {x: range(posterior.sizes[x]) for x in ("chain", "draw")}
        )
        facts = {"model_share": self.model_share, "converged": int(self.converged)}
        adjusted: xr.Dataset = self._naming.dataset(self.params)
        adjusted.attrs |= facts | {"notes": " ".join(self._notes)}
        naive = self._naming.dataset(self.naive)
        return from_groups({"posterior": posterior, "adjusted": adjusted, "naive": naive})
