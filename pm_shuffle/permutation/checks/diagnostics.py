"""Convergence checks that mean something for a pairing."""

from dataclasses import dataclass
from typing import Any

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr

from pm_shuffle.permutation.model_free.reference import disagreement
from pm_shuffle.permutation.results.traces import (
    PairingDraws,
    as_groups,
    pairing_draws,
    pairing_names,
)

_MOST_R_HAT, _LEAST_ESS, _APART = 1.01, 100, 1.5
_MOST_ENTRIES, _MOST_VALUES, _FINGERPRINTS = 500, 2**28, 4


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """`table` has each variable's worst R-hat and effective size. `problems` are sentences."""

    table: pd.DataFrame
    problems: list[str]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        return "\n".join(
            [self.table.round(3).to_string(), *(self.problems or ["No problems found."])]
        )


def diagnose(trace: Any) -> Diagnosis:
    """Check a trace for convergence, in place of PyMC's checks of each entry of a pairing.

    Most entries of a pairing are constant or nearly so, and their R-hat is NaN or noise. So a
    pairing is judged by its mismatch count, its log-likelihood and four random projections. Other
    variables are judged as usual, on 500 evenly spaced entries if they have more. The slopes are
    also compared with the model-free estimate that the step recorded.

    Examples
    --------
    >>> diagnose(idata).ok  # doctest: +SKIP
    True
    """
    groups = as_groups(trace)
    posterior, stats = groups["posterior"], groups.get("sample_stats", xr.Dataset())
    names, series, problems = pairing_names(groups), {}, []
    chains, draws = posterior.sizes["chain"], posterior.sizes["draw"]
    for name, values in posterior.items():
        if name not in names and values.size:
            flat = values.transpose("chain", "draw", ...).values.reshape(chains, draws, -1)
            series[str(name)] = flat[..., :: -(-flat.shape[2] // _MOST_ENTRIES)]
    for name in names:
        if name in posterior:
            series[f"{name} (projections)"] = _fingerprints(pairing_draws(trace, name))
        for key in (f"{name}_mismatches", f"{name}_loglik"):
            if key in stats:
                series[key] = stats[key].values[..., None]
        if f"{name}_moved" in stats:
            moves = (stats[f"{name}_moved"].values > 0).sum(axis=1)
            if moves.min() == 0 and moves.max() >= 20:
                problems.append(
                    f"`{name}` never moved in chain {moves.argmin()}, though it did in others."
                )
    table = pd.DataFrame({name: _worst(x) for name, x in series.items()}, ["r_hat", "ess"]).T

    def listed(failing: pd.Series) -> str:
        return ", ".join(f"`{name}`" for name in table.index[failing])

    if chains < 2 or draws < 100:
        problems.append("Checking convergence takes at least two chains of 100 draws.")
    if "diverging" in stats and (count := int(stats["diverging"].sum())):
        problems.append(f"There were {count} divergences after tuning.")
    if (apart := table["r_hat"] > _APART).any():
        problems.append(
            f"The chains ended in different modes: they disagree on {listed(apart)}. "
            f"Do not pool them.{_best_chain(stats)}"
        )
    if (slow := (table["r_hat"] > _MOST_R_HAT) & ~apart).any():
        problems.append(f"R-hat is above {_MOST_R_HAT} for {listed(slow)}. Take more draws.")
    if (few := (table["ess"] < _LEAST_ESS * chains) & ~apart).any():
        problems.append(f"There are under {_LEAST_ESS} effective draws a chain of {listed(few)}.")
    means = {name: x.mean(("chain", "draw")) for name, x in posterior.items() if name not in names}
    problems += filter(None, [disagreement(stats, means)])
    return Diagnosis(table, problems)


def _fingerprints(draws: PairingDraws) -> np.ndarray:
    """Sums of random signs over the pairs, which differ between chains that hold other links."""
    rng, (chains, length, n) = np.random.default_rng(0), draws.values.shape
    # For a large file, the mismatch count already covers all rows and draws.
    stride = -(-chains * length * n // _MOST_VALUES)
    if stride > 1 and length // stride < 500:
        return np.zeros((chains, length, 0))
    row_keys, column_keys = (rng.integers(256, size=k, dtype=np.uint8) for k in (n, draws.m + 1))
    signs = rng.choice([-1.0, 1.0], (256, _FINGERPRINTS))
    found = np.empty((chains, len(range(0, length, stride)), _FINGERPRINTS))
    for chain in range(chains):
        for t, pairing in enumerate(draws.values[chain, ::stride].values):
            found[chain, t] = (
                np.bincount(row_keys ^ column_keys[draws.partners(pairing)], minlength=256) @ signs
            )
    return found


def _worst(values: np.ndarray) -> tuple[float, float]:
    """Of chain × draw × entry values, but for entries that are nearly constant in all chains."""
    values = values.astype(float)
    away = (~np.isclose(values, np.median(values, axis=(0, 1)), rtol=1e-12, atol=0)).mean(axis=1)
    values = values[..., away.max(axis=0) > 0.1]
    if values.size == 0 or values.shape[1] < 4:
        return np.nan, np.nan
    data = xr.Dataset({"x": (("chain", "draw", "entry"), values)})
    with np.errstate(all="ignore"):
        ess = az.ess(data)["x"].min()
        # Chains frozen at different values have no R-hat, and are the worst case.
        r_hat = az.rhat(data)["x"].max() if len(values) > 1 else np.nan
    frozen = len(values) > 1 and (np.ptp(values, axis=1) == 0).all(axis=0).any()
    return np.inf if frozen else float(r_hat), float(ess)


def _best_chain(stats: xr.Dataset) -> str:
    # Beside another step, PyMC's NUTS records 0 as `lp`. Its energy is intact.
    if "energy" not in stats or stats["energy"].ndim != 2:
        return ""
    means = ", ".join(f"{-each:.0f}" for each in stats["energy"].mean("draw").values)
    return f" Their mean log densities, up to one constant, are {means}."
