"""`pm.sample` for large files, with chains on this machine or on an executor."""

import logging
import multiprocessing as mp
import pickle
from collections.abc import Callable, Mapping, Sequence
from threading import Lock
from typing import Any

import cloudpickle
import numpy as np
import pymc as pm
import xarray as xr
from pymc.step_methods.compound import flatten_steps
from pymc.util import get_random_generator
from rich.progress import track

from pm_shuffle.permutation.arrays.store import PairingStore
from pm_shuffle.permutation.comparison import compute_log_likelihood
from pm_shuffle.permutation.diagnostics import diagnose
from pm_shuffle.permutation.graph.compiled import compile_model, free_pairings
from pm_shuffle.permutation.step import LARGE, PermutationStep
from pm_shuffle.permutation.traces import from_groups, groups_of, stored_variable

_log = logging.getLogger("pymc")
IN_MEMORY = 2**24  # values of one variable in one chain
_ONE_CHAIN_A_PROCESS = Lock()  # PyTensor's compiler is not safe in threads
Groups = dict[str, xr.Dataset]
Stores = dict[str, list[PairingStore]]


def sample(draws: int = 1000, *, executor: Any = None, **kwargs: Any) -> Any:
    """`pm.sample`, with bounded memory and with convergence checks that suit a pairing.

    It takes the same arguments, and gives the same draws for a seed. Where a chain would hold more
    than 16 million values of a pairing, they go to a temporary file and are read on demand; thin
    the trace before predicting from it or saving it. Deterministics that large are stored only if
    `var_names` asks for them. Pairings are always stored. Ctrl-C keeps the draws so far.

    Parameters
    ----------
    draws : int
    executor : concurrent.futures.Executor or dask.distributed.Client, optional
        Runs each chain as one task, with the draws of a local run.
    **kwargs
        For `pm.sample`. `idata_kwargs={"log_likelihood": True}` gives that of
        `compute_log_likelihood`.

    Examples
    --------
    >>> with model:  # doctest: +SKIP
    ...     idata = sample(500, tune=500, chains=4)
    """
    model = pm.modelcontext(kwargs.pop("model", None))
    if not free_pairings(model) and executor is None:
        return pm.sample(draws, model=model, **kwargs)
    if not kwargs.get("return_inferencedata", True) or kwargs.get("trace") is not None:
        raise ValueError("`sample` stores its own trace. Use pm.sample for another kind.")
    check = kwargs.pop("compute_convergence_checks", True)
    kwargs["idata_kwargs"] = dict(kwargs.get("idata_kwargs") or {})
    log_likelihood = bool(free_pairings(model)) and kwargs["idata_kwargs"].pop(
        "log_likelihood", False
    )
    if executor is None:
        if kwargs.get("cores") is None and _has_idle_core(model):
            kwargs["cores"] = 2
        groups, stores = _run(model, draws, kwargs)
    else:
        groups, stores = _run_on(executor, model, draws, kwargs)
    for name, chains in stores.items():
        dim = model.named_vars_to_dims.get(name, [None])[0] or f"{name}_dim_0"
        posterior = groups["posterior"]
        labels = model.coords.get(dim) or np.arange(len(chains[0].reference))
        posterior = posterior.assign({name: stored_variable(chains, posterior.sizes["draw"], dim)})
        groups["posterior"] = posterior.assign_coords({dim: np.asarray(labels)})
    trace = from_groups(groups)
    if log_likelihood:
        trace = compute_log_likelihood(
            trace, model, progressbar=bool(kwargs.get("progressbar", True))
        )
    for problem in diagnose(trace).problems if check and not kwargs.get("quiet") else ():
        _log.warning(problem)
    return trace


def _has_idle_core(model: pm.Model) -> bool:
    """PyMC takes half of the processors, which leaves one chain at a time on a small machine."""
    large = any(each.owner.op.structure.n >= LARGE for each in free_pairings(model))
    # Other ways to start a process would run an unguarded script again.
    forks = (mp.get_start_method(allow_none=True) or mp.get_all_start_methods()[0]) == "fork"
    return large and forks and not mp.current_process().daemon and mp.cpu_count() in (2, 3)


def _choose_variables(
    model: pm.Model, draws: int, kwargs: Mapping[str, Any]
) -> tuple[list[str] | None, dict[str, np.ndarray]]:
    """PyMC's `var_names`, and the reference of each pairing that we store ourselves."""
    pairings = {each.name: each.owner.op.structure.reference for each in free_pairings(model)}
    length, names = draws + (kwargs.get("tune") or 1000), kwargs.get("var_names")
    large = {name: each for name, each in pairings.items() if length * len(each) > IN_MEMORY}
    if names is None and not large:
        return None, large
    if names is None:
        compiled = compile_model(model, (kwargs.get("compile_kwargs") or {}).get("mode"))
        sizes = compiled.scales.derived_sizes(compiled.initial_point(0))
        if dropped := [name for name, size in sizes.items() if length * size > IN_MEMORY]:
            _log.warning(f"Too large to store: {dropped}. Name them in `var_names` to keep them.")
        names = [each.name for each in model.unobserved_RVs if each.name not in dropped]
    return [name for name in dict.fromkeys([*names, *pairings]) if name not in large], large


def _run(model: pm.Model, draws: int, kwargs: dict[str, Any]) -> tuple[Groups, Stores]:
    names, large = _choose_variables(model, draws, kwargs)
    stores: dict[int, dict[str, PairingStore]] = {}
    own_callback: Callable | None = kwargs.get("callback")

    def store(trace: Any, draw: Any) -> None:
        if not draw.tuning:
            if draw.chain not in stores:
                stores[draw.chain] = {name: PairingStore(each) for name, each in large.items()}
            for name, each in stores[draw.chain].items():
                each.append(draw.point[name])
        if own_callback:
            own_callback(trace=trace, draw=draw)

    options = kwargs | {"var_names": names, "compute_convergence_checks": False}
    if large:
        options["callback"] = store
    steps = kwargs.get("step") or []
    steps = [
        x
        for step in (steps if isinstance(steps, Sequence) else [steps])
        for x in flatten_steps(step)
    ]
    if free_pairings(model) and not any(isinstance(step, PermutationStep) for step in steps):
        options["permutation"] = {**kwargs.get("permutation", {}), "memory_warning": False}
    if names == []:  # PyMC counts draws by its first stored variable
        model, options["var_names"] = model.copy(), ["first_partner"]
        pm.Deterministic("first_partner", free_pairings(model)[0][0], model=model)
    groups = groups_of(pm.sample(draws, model=model, **options))
    if not large:
        return groups, {}
    if "posterior" not in groups:
        raise KeyboardInterrupt("Sampling stopped before tuning ended, so there are no draws.")
    # After Ctrl-C, PyMC keeps the longest chains, and the last draw may not have reached us.
    lengths = {chain: min(map(len, each.values())) for chain, each in sorted(stores.items())}
    kept = sorted(sorted(lengths, key=lambda x: -lengths[x])[: groups["posterior"].sizes["chain"]])
    for name in ("posterior", "sample_stats"):
        groups[name] = groups[name].isel(draw=slice(min(lengths[chain] for chain in kept)))
    return groups, {name: [stores[chain][name] for chain in kept] for name in large}


def _run_chain(task: bytes, options: dict[str, Any]) -> tuple[Groups, Stores]:
    with _ONE_CHAIN_A_PROCESS:
        model, draws, kwargs = pickle.loads(task)
        return _run(model, draws, kwargs | options)


def _run_on(
    executor: Any, model: pm.Model, draws: int, kwargs: dict[str, Any]
) -> tuple[Groups, Stores]:
    chains, initvals = kwargs.pop("chains", None) or 4, kwargs.pop("initvals", None)
    initvals = initvals if isinstance(initvals, Sequence) else [initvals] * chains
    if len(initvals) != chains:
        raise ValueError(f"`initvals` has {len(initvals)} entries for {chains} chains.")
    rng, quiet = get_random_generator(kwargs.pop("random_seed", None)), kwargs.get("quiet")
    options = {"chains": 1, "cores": 1, "progressbar": False, "quiet": True}
    task, futures = cloudpickle.dumps((model, draws, kwargs)), []
    for start in initvals:
        # PyMC gives each chain the next child of one generator.
        own = options | {"random_seed": get_random_generator(rng), "initvals": start}
        futures.append(executor.submit(_run_chain, task, own))
        rng.spawn(1)
    results = []
    try:
        for future in track(
            futures, "Chains", disable=quiet or not kwargs.get("progressbar", True)
        ):
            results.append(future.result())
    except KeyboardInterrupt:
        if not (results := [future.result() for future in futures if future.done()]):
            raise
    finally:
        for future in futures:
            future.cancel()
    groups = dict(results[0][0])
    for name in (name for name, group in groups.items() if "chain" in group.dims):
        joined = xr.concat([each[name] for each, _ in results], "chain")
        groups[name] = joined.assign_coords(chain=np.arange(len(results)))
    return groups, {name: [each[name][0] for _, each in results] for name in results[0][1]}
