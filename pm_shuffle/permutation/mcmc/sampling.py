"""`pm.sample` for large files, with chains on this machine or on an executor."""

import logging
import multiprocessing as mp
import pickle
from collections.abc import Sequence
from tempfile import gettempdir
from threading import Lock
from typing import Any

import cloudpickle
import numpy as np
import pymc as pm
import xarray as xr
from pymc.util import get_random_generator
from rich.progress import track

from pm_shuffle.backend.compat import from_groups
from pm_shuffle.permutation.checks.comparison import check_log_likelihood, compute_log_likelihood
from pm_shuffle.permutation.checks.diagnostics import diagnose
from pm_shuffle.permutation.mcmc.recording import Recording, Run
from pm_shuffle.permutation.mcmc.step import LARGE
from pm_shuffle.permutation.model.compiled import free_pairings

_log = logging.getLogger("pymc")
_ONE_CHAIN_A_PROCESS = Lock()  # PyTensor's compiler is not safe in threads


def sample(draws: int = 1000, *, executor: Any = None, **kwargs: Any) -> Any:
    """`pm.sample`, faster, with bounded memory and with convergence checks that suit a pairing.

    It takes the same arguments. Where tuning shows that it serves, a cheaper exact update takes the
    place of NUTS; passing `step`, `nuts` or `target_accept` keeps NUTS.

    Where a chain would hold more than 16 million values of a pairing, they go to a temporary file
    and are read on demand; thin the trace before predicting from it or saving it. Deterministics
    that large are stored only if `var_names` asks for them. Pairings are always stored. Ctrl-C, or
    a full disk, keeps the draws so far.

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
    options = kwargs["idata_kwargs"] = dict(kwargs.get("idata_kwargs") or {})
    if log_likelihood := free_pairings(model) and options.pop("log_likelihood", False):
        check_log_likelihood(model, log_likelihood)
    recording = Recording(model, draws, kwargs, bool(log_likelihood or options.get("log_prior")))
    if executor is None:
        if kwargs.get("cores") is None and _has_idle_core(model):
            kwargs["cores"] = 2
        groups, stores, errors = recording.run(kwargs)
    else:
        groups, stores, errors = _run_on(executor, recording, kwargs)
    if errors:
        _log.warning(
            f"Sampling stopped early, because draws could not be written to {gettempdir()}: "
            f"{errors[0]}. The trace has the draws so far. Set TMPDIR to a folder with more room."
        )
    trace = from_groups(recording.with_pairings(groups, stores))
    if "posterior" not in groups:
        return trace
    if log_likelihood:
        shown = bool(kwargs.get("progressbar", True)) and not kwargs.get("quiet")
        trace = compute_log_likelihood(trace, model, progressbar=shown)
    trace = recording.as_requested(trace)
    for problem in diagnose(trace).problems if check and not kwargs.get("quiet") else ():
        _log.warning(problem)
    return trace


def _has_idle_core(model: pm.Model) -> bool:
    """PyMC takes half of the processors, which leaves one chain at a time on a small machine."""
    large = any(each.owner.op.structure.n >= LARGE for each in free_pairings(model))
    # Other ways to start a process would run an unguarded script again.
    forks = (mp.get_start_method(allow_none=True) or mp.get_all_start_methods()[0]) == "fork"
    return large and forks and not mp.current_process().daemon and mp.cpu_count() in (2, 3)


def _run_chain(task: bytes, options: dict[str, Any], chain: int) -> Run:
    with _ONE_CHAIN_A_PROCESS:
        recording, kwargs = pickle.loads(task)
        return recording.run(kwargs | options, first_chain=chain)


def _run_on(executor: Any, recording: Recording, kwargs: dict[str, Any]) -> Run:
    chains, initvals = kwargs.pop("chains", None), kwargs.pop("initvals", None)
    if chains is None:  # as many as a local run would have
        chains = max(2, kwargs.get("cores") or min(4, mp.cpu_count() // 2))
    initvals = initvals if isinstance(initvals, Sequence) else [initvals] * chains
    if len(initvals) != chains:
        raise ValueError(f"`initvals` has {len(initvals)} entries for {chains} chains.")
    rng, quiet = get_random_generator(kwargs.pop("random_seed", None)), kwargs.get("quiet")
    options = {"chains": 1, "cores": 1, "progressbar": False, "quiet": True}
    task, futures = cloudpickle.dumps((recording, kwargs)), []
    for chain, start in enumerate(initvals):
        # PyMC gives each chain the next child of one generator.
        own = options | {"random_seed": get_random_generator(rng), "initvals": start}
        futures.append(executor.submit(_run_chain, task, own, chain))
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
    groups = dict(results[0].groups)
    for name in (name for name, group in groups.items() if "chain" in group.dims):
        joined = xr.concat([each.groups[name] for each in results], "chain", join="inner")
        groups[name] = joined.assign_coords(chain=np.arange(len(results)))
    stores = {key: [each.stores[key][0] for each in results] for key in results[0].stores}
    return Run(groups, stores, [error for each in results for error in each.write_errors])
