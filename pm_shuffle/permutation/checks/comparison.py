"""A pointwise log-likelihood that is valid for LOO."""

from typing import Any

import numpy as np
import xarray as xr
from pymc import Model
from pytensor.graph.traversal import ancestors
from rich.progress import track

from pm_shuffle.backend.compat import from_groups
from pm_shuffle.permutation.checks.leave_one_out import LeaveOneOut
from pm_shuffle.permutation.checks.posterior_points import ScoredDraws, scorer_for
from pm_shuffle.permutation.model.compiled import compile_model

_JOB = "The pointwise log-likelihood"


def _outcomes(model: Model, name: str) -> list[Any]:
    def is_linked(variable: Any) -> bool:
        return model[name] in ancestors(variable.owner.inputs, blockers=model.basic_RVs)

    if others := list(filter(is_linked, [*model.free_RVs, *model.potentials])):
        raise ValueError(
            f"{_JOB} needs `{name}` to affect observed variables alone, and it affects "
            f"`{others[0].name}`. For a likelihood of your own, use pm.CustomDist."
        )
    if not (outcomes := list(filter(is_linked, model.observed_RVs))):
        raise ValueError(f"No observed variable depends on `{name}`.")
    return outcomes


def check_log_likelihood(model: Model, wanted: Any) -> None:
    """Refuse now what `compute_log_likelihood` would refuse after sampling."""
    compiled = compile_model(model)
    conditional, *others = compiled.conditionals.values()
    if others:
        raise ValueError(f"{_JOB} needs a model with one pairing.")
    names = [each.name for each in _outcomes(model, conditional.name)]
    if not isinstance(wanted, bool | np.bool_ | int) and set(np.ravel(wanted)) != set(names):
        raise ValueError(f"{_JOB} is that of {names} together. Pass `log_likelihood=True`.")
    scored = scorer_for(conditional, _JOB)(compiled.initial_point(0))
    LeaveOneOut(conditional.structure)(*scored)


def compute_log_likelihood(
    trace: Any, model: Model | None = None, *, progressbar: bool = True
) -> Any:
    """A copy of the trace with a `log_likelihood` group for `az.loo` and `az.compare`.

    PyMC's own conditions on the drawn pairing, which was chosen to fit each row and so flatters
    LOO. This one is log p(row's outcome | other rows, parameters), with the pairing summed out:
    exactly where allowed pairs connect up to 10 records, and elsewhere by belief propagation.

    Each draw costs time in proportion to the allowed pairs, which are limited to 25 million. For a
    thousand rows or more without blocks, thin the trace first. Outcomes that share the pairing are
    left out together, under their names joined by "+".

    Examples
    --------
    >>> az.loo(compute_log_likelihood(idata, model))  # doctest: +SKIP
    """
    scored = ScoredDraws(trace, model, None, _JOB)
    model, draws = scored.model, scored.draws
    outcomes = _outcomes(model, draws.name)
    leave_one_out, values = LeaveOneOut(scored.structure), np.empty((len(draws), draws.n))
    steps = track(
        scored.spread(len(draws)), "Summing over pairings", len(draws), disable=not progressbar
    )
    for number, (_, likelihood, gamma) in enumerate(steps):
        values[number] = leave_one_out(likelihood, gamma)
    name = "+".join(each.name for each in outcomes)
    dim = model.named_vars_to_dims.get(outcomes[0].name, [None])[0]
    dim = dim if len(model.coords.get(dim) or ()) == draws.n else None
    posterior = scored.groups["posterior"]
    coords = {key: posterior[key] for key in ("chain", "draw")}
    coords[dim or f"{name}_dim_0"] = list(model.coords[dim]) if dim else np.arange(draws.n)
    group = xr.Dataset({name: (list(coords), values.reshape(draws.values.shape))}, coords)
    return from_groups(scored.groups | {"log_likelihood": group})
