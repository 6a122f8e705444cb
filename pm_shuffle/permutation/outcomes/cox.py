"""A proportional-hazards outcome that is a sum over rows."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc import Continuous, Flat
from pymc.distributions.dist_math import check_parameters
from pytensor.graph import Constant, Variable
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RandomVariable

from pm_shuffle.backend.frames import to_pandas
from pm_shuffle.permutation import inputs
from pm_shuffle.permutation.core.assignment import name_rows
from pm_shuffle.permutation.outcomes.baseline import Baseline
from pm_shuffle.permutation.priors.labels import coords_of, labels_of, same_rows


class CoxRV(RandomVariable):
    """The log hazard ratio and the weight come first. The others belong to the outcome's row."""

    name = "cox"
    signature = "(),(),(),(),(),()->()"
    dtype = "float64"
    _print_name = ("Cox", "\\operatorname{Cox}")

    @classmethod
    def rng_fn(cls, *args: Any) -> Any:
        raise NotImplementedError("Cox has no law of censoring, so it cannot draw new times.")


def _logp(value: Any, log_ratio: Any, weight: Any, *own: Any) -> TensorVariable:
    log_hazard, exposure, event, time = own
    logp = log_hazard + event * log_ratio - exposure * pt.exp(log_ratio)
    return weight * check_parameters(logp, pt.eq(value, time), msg="times as given to Cox")


class _Times(Continuous):
    rv_op = CoxRV()
    logp = _logp


def Cox(
    name: str,
    log_hazard_ratio: Any,
    *,
    time: Any,
    event: Any,
    entry: Any = None,
    strata: Any = None,
    weights: Any = None,
    dims: str | None = None,
) -> TensorVariable:
    """Observed survival times with hazard h₀(t) exp(log_hazard_ratio), for a flexible h₀.

    With right links its slopes are those of Cox's partial likelihood, with Efron's rule for ties.
    Unlike that it is a sum over rows, so `log_hazard_ratio` can be indexed by a pairing. It adds
    the variable `{name}_baseline`, with a flat prior: at a dozen or so event times of each stratum,
    the log of h₀ over the hazard of all who are at risk.

    Parameters
    ----------
    name : str
    log_hazard_ratio : tensor
        One for each row, with no intercept. Centred covariates make `pm.sample` faster.
    time : array
        When each row had its event or was censored, 0 or more.
    event : booleans
        True or 1 for an event, and False or 0 for a censored time.
    entry : array, optional
        A row is at risk after this time only.
    strata : labels or DataFrame, optional
        Each has its own baseline. Like `time`, `event` and `entry`, they go with the outcome's row.
    weights : array or tensor, optional
        Sampling weights, for `adjust`. If they came with the covariates, index them with the
        pairing too: `pm.Data("w", w)[perm]`. `mislinked` does so, unless `keep` names their data.
    dims : str, optional

    Examples
    --------
    >>> import numpy as np, pymc as pm
    >>> with pm.Model():
    ...     ratio = pm.Normal("beta") * np.array([0.5, -1.0, 0.0, 1.0])
    ...     death = Cox("death", ratio, time=[2, 9, 4, 4], event=[1, 0, 1, 1])
    """
    given = {"time": time, "event": event, "entry": entry, "strata": strata}
    for argument, value in given.items():
        if isinstance(value, Variable):
            raise ValueError(
                f"`{argument}` must be an array, not a tensor or pm.Data: the baseline is built on "
                "it once. Index only `log_hazard_ratio` with a pairing."
            )
    given |= {} if isinstance(weights, Variable) else {"weights": weights}
    same_rows({key: labels_of(x, key) for key, x in given.items()}, {"dims": coords_of(dims)})
    time = _times(time, "time", None)
    n = len(time)
    event = _column(event, "event", n)
    _require(np.isin(event, (0, 1)), "`event` must be 1 for an event or 0 for a censored time")
    if not event.any():
        raise ValueError("`event` marks no row, and hazards cannot be compared without events.")
    entry = np.full(n, -np.inf) if entry is None else _times(entry, "entry", n)
    _require(entry < time, "`entry` must be before `time`")
    stratum = np.zeros(n) if strata is None else inputs.block_codes(strata, "strata")[0]
    baseline = Baseline(time, event == 1, entry, _column(stratum, "strata", n).astype(int))

    log_ratio = _by_row(log_hazard_ratio, "log_hazard_ratio", n)
    weight = 1.0 if weights is None else _by_row(weights, "weights", n)
    if isinstance(weight, Constant):
        _require(weight.data >= 0, "`weights` must be 0 or more")
    hazards = baseline(Flat(f"{name}_baseline", shape=baseline.knots))
    return _Times(name, [log_ratio, weight, *hazards, event, time], observed=time, dims=dims)


def _by_row(value: Any, argument: str, n: int) -> TensorVariable:
    tensor = inputs.parameter(value, argument)
    if tensor.type.shape not in ((n,), (None,)):
        raise ValueError(
            f"`{argument}` must have one entry for each of the {n} times; its shape is "
            f"{tensor.type.shape}."
        )
    return tensor


def _column(value: Any, argument: str, n: int | None) -> np.ndarray:
    value = to_pandas(value)
    if (value if hasattr(value, "dtype") else np.asarray(value)).dtype.kind in "mM":
        raise ValueError(
            f"`{argument}` holds dates or durations. Give numbers, such as `.dt.days`."
        )
    column = inputs.numbers(value, argument)
    if column.ndim != 1 or n not in (None, len(column)):
        rows = "each row" if n is None else f"each of the {n} times"
        raise ValueError(
            f"`{argument}` must have one entry for {rows}; its shape is {column.shape}."
        )
    return column


def _times(value: Any, argument: str, n: int | None) -> np.ndarray:
    times = _column(value, argument, n)
    _require(np.isfinite(times), f"`{argument}` must be known and finite")
    _require(times >= 0, f"`{argument}` must be 0 or more")
    return times


def _require(holds: np.ndarray, rule: str) -> None:
    if not holds.all():
        raise ValueError(f"{rule}, and is not at {name_rows(np.flatnonzero(~holds))}.")
