"""Run `pm.sample` with large pairings kept out of its trace, in stores of our own."""

import logging
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

import pandas as pd
import pymc as pm
import xarray as xr
from pymc.backends import NDArray
from pymc.step_methods.compound import flatten_steps

from pm_shuffle.backend.compat import from_groups, groups_of
from pm_shuffle.permutation.mcmc.standby import standby_nuts
from pm_shuffle.permutation.model.compiled import compile_model, free_pairings
from pm_shuffle.permutation.results.store import PairingStore
from pm_shuffle.permutation.results.traces import stored_variable

IN_MEMORY = 2**24  # values of one variable in one chain
_COUNTER = "pm_shuffle counter"  # PyMC counts draws by a stored variable, so one must be left
Groups = dict[str, xr.Dataset]
Stores = dict[tuple[str, str], list[PairingStore]]  # by group and variable, then by chain


class Run(NamedTuple):
    groups: Groups
    stores: Stores
    write_errors: list[str]


class _ChosenVariables(NDArray):
    """A backend given to PyMC can hold transformed variables, which `var_names` cannot name."""

    def setup(self, *args: Any, **kwargs: Any) -> None:
        self.samples: dict = {}  # each chain has a shallow copy of this object
        super().setup(*args, **kwargs)


class Recording:
    """Decides what is stored where. With `all_free`, free variables are kept until the end."""

    def __init__(
        self, model: pm.Model, draws: int, kwargs: Mapping[str, Any], all_free: bool
    ) -> None:
        self.model, self.draws, self.options = model, draws, kwargs["idata_kwargs"]
        pairings = {each.name: each.owner.op.structure.reference for each in free_pairings(model)}
        length = draws + (1000 if kwargs.get("tune") is None else kwargs["tune"])
        self.large = {name: x for name, x in pairings.items() if length * len(x) > IN_MEMORY}
        if self.large and self.options.get("log_prior"):
            raise ValueError(
                f"`log_prior` would load every draw of {list(self.large)}. Sample without it, thin "
                "the trace, and call pm.stats.compute_log_prior."
            )
        self.names: list[str] | None = None
        self.unasked: list[str] = []
        if kwargs.get("var_names") is not None:
            asked = {*kwargs["var_names"], *pairings}
            if unknown := asked - {each.name for each in model.unobserved_RVs}:
                raise ValueError(f"`var_names` has {sorted(unknown)}, which cannot be sampled.")
            self.unasked = [x.name for x in model.free_RVs if all_free and x.name not in asked]
            self.names = [*asked, *self.unasked]
        elif self.large:
            compiled = compile_model(model, (kwargs.get("compile_kwargs") or {}).get("mode"))
            sizes = compiled.scales.derived_sizes(compiled.initial_point(0))
            if dropped := [name for name, size in sizes.items() if length * size > IN_MEMORY]:
                logging.getLogger("pymc").warning(
                    f"Too large to store: {dropped}. Name them in `var_names` to keep them."
                )
            self.names = [x.name for x in model.unobserved_value_vars if x.name not in dropped]

    def run(self, kwargs: Mapping[str, Any], first_chain: int = 0) -> Run:
        stores: dict[tuple[str, str], dict[int, PairingStore]] = {}
        warmup = not kwargs.get("discard_tuned_samples", True)

        def callback(trace: Any, draw: Any) -> None:
            for name, reference in self.large.items() if warmup or not draw.tuning else ():
                chains = stores.setdefault(("warmup_" * draw.tuning + "posterior", name), {})
                if draw.chain not in chains:
                    chains[draw.chain] = PairingStore(reference)
                chains[draw.chain].append(draw.point[name])
            if own_callback := kwargs.get("callback"):
                if first_chain:
                    trace, draw = copy(trace), draw._replace(chain=first_chain)
                    trace.chain = first_chain
                own_callback(trace=trace, draw=draw)
            if any(each.error for chains in stores.values() for each in chains.values()):
                raise KeyboardInterrupt  # on which PyMC returns what it has

        options = {**kwargs, "var_names": self.names, "compute_convergence_checks": False}
        if self.large or kwargs.get("callback"):
            options["callback"] = callback
        if self.large:
            options |= {"var_names": None, "trace": self._backend()}
        if self._assigns_step(kwargs.get("step") or []):
            options["permutation"] = {**kwargs.get("permutation", {}), "advice": False}
            if standby := standby_nuts(self.model, kwargs):
                options["step"] = options["permutation"]["standby"] = standby
        groups = groups_of(pm.sample(self.draws, model=self.model, **options))
        if self.large and self.draws and not groups.keys() & {"posterior", "warmup_posterior"}:
            raise KeyboardInterrupt("Sampling stopped before tuning ended, so there are no draws.")
        errors = [x.error for chains in stores.values() for x in chains.values() if x.error]
        return Run(groups, _kept(groups, stores), errors)

    def _backend(self) -> NDArray:
        names = set(self.names or ()) - set(self.large)
        variables = [each for each in self.model.unobserved_value_vars if each.name in names]
        counter = self.model.rvs_to_values[self.model[next(iter(self.large))]][0].copy(_COUNTER)
        return _ChosenVariables(model=self.model, vars=[*variables, counter])

    def _assigns_step(self, given: Any) -> bool:
        steps = given if isinstance(given, Sequence) else [given]
        taken = {x.name for step in steps for each in flatten_steps(step) for x in each.vars}
        return any(each.name not in taken for each in free_pairings(self.model))

    def with_pairings(self, groups: Groups, stores: Stores) -> Groups:
        dims = {**self.model.named_vars_to_dims, **(self.options.get("dims") or {})}
        coords = {**self.model.coords, **(self.options.get("coords") or {})}
        for (key, name), chains in stores.items():
            group, dim = groups[key], dims.get(name, [None])[0] or f"{name}_dim_0"
            group = group.assign({name: stored_variable(chains, group.sizes["draw"], dim)})
            labels = range(group.sizes[dim]) if coords.get(dim) is None else coords[dim]
            groups[key] = group.drop_vars(_COUNTER, errors="ignore").assign_coords(
                {dim: pd.Index(labels, tupleize_cols=False).to_numpy()}
            )
        return groups

    def as_requested(self, trace: Any) -> Any:
        groups = groups_of(trace)
        for key in groups.keys() & {"posterior", "warmup_posterior"}:
            groups[key] = groups[key].drop_vars(self.unasked)
        return from_groups(groups)


def _kept(groups: Groups, stores: Mapping[tuple[str, str], dict[int, PairingStore]]) -> Stores:
    """After Ctrl-C, PyMC keeps the longest chains, and the last draw may not have reached us."""
    last = "posterior" if "posterior" in groups else "warmup_posterior"
    lengths = {
        k: len(x) for (key, _), each in stores.items() if key == last for k, x in each.items()
    }
    if not lengths:
        return {}
    kept = sorted(sorted(lengths, key=lambda k: -lengths[k])[: groups[last].sizes["chain"]])
    for key in (last, last.replace("posterior", "sample_stats")):
        groups[key] = groups[key].isel(draw=slice(min(lengths[k] for k in kept)))
    return {key: [each[k] for k in kept] for key, each in stores.items() if key[0] in groups}
