"""Put wrong links into a model that was written without them."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd
from pymc import Model
from pymc.model.fgraph import clone_model
from pytensor.graph import Variable, graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from pm_shuffle.permutation.model.compiled import free_pairings
from pm_shuffle.permutation.outcomes.moving import BY_HAND, Mover, Shapes, is_distribution
from pm_shuffle.permutation.priors.distributions import FalseLinks, HammingPermutation

_LITERALS = {"True", "False", "None"}


def mislinked(
    model: Model,
    outcome: str | Sequence[str],
    *,
    mismatch_rate: Any,
    blocks: Any = None,
    safe: Any = None,
    false_links: bool = False,
    wrong: Any = None,
    keep: str | Sequence[str] = (),
    name: str = "perm",
) -> Model:
    """A copy of a model, in which an outcome is linked with error to all that predicts it.

    Each parameter of the outcome's distribution that has rows is indexed by a new pairing. Those
    that are plain data, such as numbers of trials and limits of censoring, stay with the outcome.
    Only the weights of `Cox` go with the covariates.

    Parameters
    ----------
    model : pm.Model
        It is left as it was. For Bambi, call `build()` and pass `backend.model`.
    outcome : str or list of str
        The observed variable, or several that were recorded together.
    mismatch_rate : float, array or tensor
        As in `HammingPermutation`. A distribution such as `pm.Beta.dist(1, 4)` becomes the variable
        `mismatch_rate`. It may also be an expression of the model's own variables.
    blocks, safe : optional
        As in `HammingPermutation`.
    false_links : bool
        Whether the wrong links' true partners are outside the file, as in `FalseLinks`.
    wrong : booleans or row numbers, optional
        With `false_links`, the rows known to be false.
    keep : str or list of str
        What was recorded with the outcome, and so is not moved. Name the covariate's `pm.Data`,
        or its coefficient, or the effects of a grouping.
    name : str
        Of the pairing.

    Examples
    --------
    >>> import numpy as np, pymc as pm
    >>> with pm.Model() as model:
    ...     _ = pm.Normal("y", pm.Normal("slope") * np.arange(5), observed=[0, 1, 4, 3, 2])
    >>> mislinked(model, "y", mismatch_rate=pm.Beta.dist(1, 4)).free_RVs[1:]  # doctest: +ELLIPSIS
    [mismatch_rate..., perm...]
    """
    if not isinstance(model, Model):
        raise ValueError(
            f"`model` must be a pm.Model; got {type(model).__name__}. For Bambi, call "
            "`model.build()` and pass `model.backend.model`."
        )
    if wrong is not None and not false_links:
        raise ValueError("`wrong` marks false links, so it needs `false_links=True`.")
    if name in model.named_vars:
        raise ValueError(f"The model has a variable `{name}` already. Pass another `name`.")
    new = _copy(model)
    outcomes, kept = _named(new, outcome, "outcome"), _named(new, keep, "keep")
    n = _count_rows(new, outcomes)
    if unused := [x.name for x in kept if x in outcomes or x not in ancestors(outcomes)]:
        raise ValueError(f"`keep` names {unused}, which the outcome does not depend on.")
    _check_terms(new, outcomes, kept)
    with new:
        rate = _rate(mismatch_rate, model, new)
        options = {"mismatch_rate": rate, "blocks": blocks, "safe": safe}
        options["dims"] = _labelled_dim(new, outcomes[0])
        if false_links:
            pairing = FalseLinks(name, n, **options, wrong=wrong)
        else:
            pairing = HammingPermutation(name, n, **options)
    mover = Mover(new, pairing, kept)
    for each in outcomes:
        each.owner.inputs[:] = mover.inputs_of(each.owner)  # in place, since the copy is ours
    if pairing not in ancestors(outcomes):
        raise ValueError(
            f"Nothing that predicts {outcome!r} differs between rows, beyond what `keep` names, so "
            "wrong links would change nothing."
        )
    return new


def _copy(model: Model) -> Model:
    """PyMC will not clone a model with initial values, so they are put back afterwards."""
    bare = object.__new__(type(model))
    vars(bare).update(vars(model), rvs_to_initial_values={})
    new = clone_model(bare)
    places = {name: place for place, name in enumerate(model.named_vars)}
    for variables in (new.free_RVs, new.deterministics):  # so that summaries keep their order
        variables.sort(key=lambda each: places[each.name])
    for variable, value in model.rvs_to_initial_values.items():
        new.rvs_to_initial_values[new[variable.name]] = _translated(value, model, new)
    return new


def _translated(value: Any, old: Model, new: Model) -> Any:
    """An expression of the old model's variables, in the new one's."""
    if not isinstance(value, Variable):
        return value
    twins = {variable: new[name] for name, variable in old.named_vars.items()}
    return twins[value] if value in twins else graph_replace(value, twins, strict=False)


def _named(model: Model, names: Any, argument: str) -> list[TensorVariable]:
    names = [names] if isinstance(names, str | Variable) else names
    names = list(dict.fromkeys(getattr(each, "name", each) for each in names))
    if unknown := [each for each in names if each not in model.named_vars]:
        raise ValueError(
            f"`{argument}` names {unknown}, but the model's variables are {list(model.named_vars)}."
        )
    return [model[each] for each in names]


def _count_rows(model: Model, outcomes: list[TensorVariable]) -> int:
    for each in outcomes:
        if reason := _refusal(model, each):
            raise ValueError(f"`{each.name}` cannot be the outcome, because {reason}.")
    rows = {each.name: Shapes(model)(model.rvs_to_values[each])[0] for each in outcomes}
    if len(counts := set(rows.values())) != 1:
        raise ValueError(f"`outcome` must name variables with one number of rows; got {rows}.")
    return counts.pop()


def _refusal(model: Model, outcome: TensorVariable) -> str | None:
    if f"{outcome.name}_unobserved" in model.named_vars:
        return "it has missing values. Drop those rows, or write the model with a pairing"
    if outcome not in model.observed_RVs:
        return f"it is not among the observed variables, {[x.name for x in model.observed_RVs]}"
    if hasattr(outcome.type, "dims"):
        return "it is a variable of pymc.dims. Index its predictor with a pairing yourself"
    if outcome.ndim <= (getattr(outcome.owner.op, "ndim_supp", 0) or 0):
        return "it is one draw of its distribution, and has no independent rows"
    if earlier := set(free_pairings(model)).intersection(ancestors([outcome])):
        return f"it is linked through `{earlier.pop().name}` already"
    for other in [*model.basic_RVs, *model.potentials]:
        if other is not outcome and outcome in ancestors([other]):
            return f"`{other.name}` depends on it. Write the model with a pairing"
    return None


def _check_terms(model: Model, outcomes: list[TensorVariable], kept: list[TensorVariable]) -> None:
    """Only their names show that a formula's terms, such as `z` and `x:z`, share a covariate."""
    named = [*model.free_RVs, *model.deterministics]
    staying = {word for each in kept if each in named for word in _covariates(model, each.name)}
    moving = set(ancestors(outcomes)) - set(ancestors(kept))
    for term in reversed(named):  # so that `x|g` is named, not the variables that make it
        if term in moving and (shared := staying & _covariates(model, term.name)):
            raise ValueError(
                f"`keep` leaves `{min(shared)}` with the outcome, but the term `{term.name}` would "
                "move it. Keep that term too if all its covariates were recorded with the outcome. "
                f"Otherwise: {BY_HAND}"
            )


def _covariates(model: Model, term: str) -> set[str]:
    """The words of a term but for functions and keywords. `sigma_z` is z's term for `sigma`."""
    parameter, _, rest = term.partition("_")
    term = rest if rest and model.named_vars.get(parameter) in model.deterministics else term
    return set(re.findall(r"\b[^\W\d][\w.]*+(?!\s*[(=])", re.sub("'.*?'", "", term))) - _LITERALS


def _rate(rate: Any, old: Model, new: Model) -> Any:
    rate = _translated(rate, old, new)
    if not isinstance(rate, Variable):
        return rate
    if is_distribution(rate) and rate not in new.basic_RVs:
        own = rate.owner.clone().outputs[rate.index]
        rate = new.register_rv(own, rate.name or "mismatch_rate")
    if any(is_distribution(each) and each not in new.basic_RVs for each in ancestors([rate])):
        raise ValueError(
            "`mismatch_rate` must be numbers, one distribution such as pm.Beta.dist(1, 4), or an "
            "expression of the model's own variables."
        )
    return rate


def _labelled_dim(model: Model, outcome: TensorVariable) -> str | None:
    """Plain row numbers, as Bambi gives, say nothing of a data frame's order."""
    dim = model.named_vars_to_dims.get(outcome.name, [None])[0]
    labels = pd.Index(model.coords.get(dim) or [])
    return None if labels.equals(pd.RangeIndex(len(labels))) else dim
