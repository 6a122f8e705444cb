"""The entry point."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from pymc import Model, modelcontext
from pymc.initial_point import make_initial_point_fn
from pymc.util import get_random_generator
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from pm_shuffle.permutation.em.agreement import disputed_entries, weak_entries
from pm_shuffle.permutation.em.baselines import plain
from pm_shuffle.permutation.em.expectation import Chain
from pm_shuffle.permutation.em.iterations import Iteration, accelerated
from pm_shuffle.permutation.em.result import MCEMResult
from pm_shuffle.permutation.graph.scorer import Point
from pm_shuffle.permutation.inputs import check_pairings, whole_number
from pm_shuffle.permutation.model.compiled import CompiledModel, compile_model
from pm_shuffle.permutation.model.objective import Layout
from pm_shuffle.permutation.model.parameters import ADVICE, hierarchies, parameter_sizes
from pm_shuffle.permutation.model.scales import Scales
from pm_shuffle.permutation.model_free.reference import reference_figures
from pm_shuffle.permutation.results.naming import Naming
from pm_shuffle.permutation.results.traces import data_facts, prior_facts
from pm_shuffle.permutation.start.stages import check_start, find_start

METHODS = ("mcem", "talk", "uniform", "joint")
_MOST_PARAMETERS = 1000


def mcem(
    model: Model | None = None,
    *,
    random_seed: Any = None,
    initvals: Mapping[str, Any] | None = None,
    method: str = "mcem",
    tolerance: float | None = None,
    max_iterations: int = 50,
    progressbar: bool = True,
    compile_kwargs: dict | None = None,
) -> MCEMResult:
    """Maximise the likelihood, summed over pairings, times the priors, by Monte Carlo EM.

    No Jacobian is added, so flat priors give the maximum-likelihood estimate. A random
    `mismatch_rate` or `gamma` is estimated with the rest. The fit relies on the outcome model, so
    a gap beyond noise between its slopes and the model-free ones is among its `problems`.

    Parameters
    ----------
    model : pm.Model, optional
    random_seed : int or Generator, optional
    initvals : dict, optional
        Starting values. The others come from the search for the main mode.
    method : {"mcem", "talk", "uniform", "joint"}
        The last three are baselines. They start at the naive fit and give no standard errors.
        "talk" is the scheme of Wang, Ben-David and Slawski: each E-step restarts at the most
        probable pairing and swaps rows blindly. "uniform" is EM with all allowed pairings equally
        likely, and "joint" maximises the likelihood over those pairings too.
    tolerance : float, optional
        The Monte Carlo error at which to stop, in standard errors. By default it is 0.03 until two
        million rows have been drawn in all, and then 0.3, which widens intervals by 4%.
    max_iterations : int
    progressbar : bool
    compile_kwargs : dict, optional
        Its `mode` chooses PyTensor's back end.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pm_shuffle as pms
    >>> x = np.arange(20.0)
    >>> y = 2 * x[[19, *range(1, 19), 0]] + np.sin(x)
    >>> with pm.Model():
    ...     perm = pms.HammingPermutation("perm", 20, mismatch_rate=0.1)
    ...     _ = pm.Normal("y", (pm.Flat("slope") * x)[perm], 1, observed=y)
    ...     fit = mcem(random_seed=1, progressbar=False)
    >>> float(fit.params["slope"].round(1))
    2.0
    """
    if method not in METHODS:
        raise ValueError(f"`method` must be one of {METHODS}; got {method!r}.")
    if tolerance is not None and not tolerance > 0:
        raise ValueError(f"`tolerance` must be positive; got {tolerance}.")
    max_iterations = whole_number(max_iterations, "max_iterations", 1)
    model, rng = modelcontext(model), get_random_generator(random_seed)
    options = initvals, method, tolerance, max_iterations, progressbar, compile_kwargs
    fit = fit_exactly(model, rng, *options)[0]
    if method == "mcem":
        compiled = compile_model(model, (compile_kwargs or {}).get("mode"))
        fit.hold_against(reference_figures(model, compiled))
    for problem in fit.problems:
        logging.getLogger("pymc").warning(problem)
    return fit


def fit_exactly(
    model: Model,
    rng: np.random.Generator,
    initvals: Mapping[str, Any] | None = None,
    method: str = "mcem",
    tolerance: float | None = None,
    max_iterations: int = 50,
    progressbar: bool = False,
    compile_kwargs: dict | None = None,
) -> tuple[MCEMResult, "Approximation"]:
    columns = SpinnerColumn(), TextColumn("MCEM: {task.description}"), TimeElapsedColumn()
    with Progress(*columns, disable=not progressbar) as progress:
        task = progress.add_task("compiling")
        compiled = compile_model(model, (compile_kwargs or {}).get("mode"))
        point, given = _initial_point(model, compiled, initvals or {}, rng)
        _refuse_unsuitable(model, compiled, point)
        check_start(compiled, point)

        def run(label: str) -> tuple[Chain, list[Iteration]]:
            progress.update(task, description=f"{label}searching for the main mode")
            chain, done = _start_chain(compiled, point, given, method, rng), []
            x = chain.parameters.layout.pack(chain.point)
            if method == "mcem":
                chain.add_twin()
            loop = accelerated(chain, x, tolerance) if method == "mcem" else plain(chain, x, method)
            for last in islice(loop, max_iterations):
                done.append(last)
                progress.update(task, description=f"{label}iteration {len(done)}, {last}")
                if last.converged:
                    break
            return chain, done

        chain, done = run("")
        problem = f" in {len(done)} iterations: {done[-1]}" if not done[-1].converged else ""
        # A bounded parameter may be weak at its bound alone, where all runs agree.
        unbounded = [x.name for x in model.free_RVs if x.name in chain.parameters.layout.places]
        if not problem and method == "mcem" and (weak := weak_entries(chain, done[-1], unbounded)):
            second = run("second run, ")[1][-1]
            for k in disputed_entries(weak, done[-1], second)[:1]:
                problem = (
                    f": `{chain.parameters.layout.name_of(k)}` came out as {done[-1].x[k]:.3g}, "
                    f"and as {second.x[k]:.3g} in a second run"
                )
    sentence = (
        f"MCEM did not converge{problem}. The data may say little about some parameter; look at "
        "`history`, or use pm.sample."
    )
    return _result(model, compiled, chain, done, [sentence] * bool(problem))


def _refuse_unsuitable(model: Model, compiled: CompiledModel, point: Point) -> None:
    sizes = parameter_sizes(model, point, "mcem", _MOST_PARAMETERS)
    for effects, scale in hierarchies(model, compiled, sizes):
        raise ValueError(
            f"`{effects.name}` are group effects that depend on `{scale.name}`, and maximising "
            f"over both degenerates. {ADVICE} So does pm_shuffle.adjust."
        )
    if compiled.objective is None:
        raise ValueError("`mcem` needs the gradient of the model's logp. Use pm.sample.")


def _initial_point(
    model: Model, compiled: CompiledModel, initvals: Mapping[str, Any], rng: np.random.Generator
) -> tuple[Point, set[str]]:
    values = {each.name: model.rvs_to_values[each].name for each in model.free_RVs}
    for name, value in initvals.items():
        if name not in values:
            raise ValueError(f"`initvals` has {name!r}, but the free variables are {list(values)}.")
        if name in compiled.conditionals:
            check_pairings(value, compiled.conditionals[name].structure, f"initvals[{name!r}]")
    function = compiled.initial_point
    if initvals:
        function = make_initial_point_fn(model=model, overrides=initvals, return_transformed=True)
    point = function(rng.integers(2**30))
    for name in initvals:
        if not np.isfinite(point[values[name]]).all():
            raise ValueError(f"`initvals[{name!r}]` is not inside the support of its prior.")
    return point, compiled.with_initval | {values[name] for name in initvals}


def _start_chain(
    compiled: CompiledModel, point: Point, given: set[str], method: str, rng: np.random.Generator
) -> Chain:
    assert compiled.objective is not None
    conditionals = compiled.conditionals.values()
    if method != "mcem" and (len(conditionals) > 1 or any(x.why_slow for x in conditionals)):
        raise ValueError(
            f'`method="{method}"` needs one pairing, and a likelihood that sums over rows.'
        )
    if method != "mcem" and any(each.structure.pool for each in conditionals):
        raise ValueError(f'`method="{method}"` knows nothing of stand-ins. Use `method="mcem"`.')
    moves, sweepers = "blind" if method == "talk" else "informed", {}
    for each in conditionals:
        each.say_if_slow()
        sweepers[each.name] = each.structure.sweeper(moves)
    names = {value.name for value in compiled.continuous}
    if method in ("uniform", "joint"):
        names -= compiled.in_pairing_priors - compiled.in_data
    # With no moves the search ends at the naive fit, where the prior's rate stays put.
    point = find_start(compiled, point, given, sweepers if method == "mcem" else {}, rng, False)
    return Chain(compiled, compiled.objective.over(names, point, False), point, sweepers, rng)


@dataclass
class Approximation:
    """The normal approximation on the unconstrained scale."""

    scales: Scales
    layout: Layout
    point: Point
    x: np.ndarray
    root: np.ndarray

    def constrain(self, x: np.ndarray) -> dict[str, np.ndarray]:
        return self.scales.constrain({**self.point, **self.layout.unpack(x)})

    def standard_errors(self) -> dict[str, np.ndarray]:
        """By the delta method."""
        with np.errstate(invalid="ignore"):
            return self.scales.errors(self.point, self.layout, self.x, self.root)

    def __call__(self, rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
        shifts = rng.normal(size=(count, len(self.x))) @ np.nan_to_num(self.root).T
        return self.scales.constrain_all(self.point, self.layout.unpack_all(self.x + shifts))


def _result(
    model: Model, compiled: CompiledModel, chain: Chain, done: list[Iteration], problems: list[str]
) -> tuple[MCEMResult, Approximation]:
    last, naming = done[-1], Naming(model)
    normal = Approximation(compiled.scales, chain.parameters.layout, chain.point, last.x, last.root)
    free = [each.name for each in model.free_RVs if each.name not in chain.stores]
    history = []
    for each in done:
        params = normal.constrain(each.x)
        progress = {"draws": each.draws, "step": each.step, "monte_carlo_error": each.error}
        values = naming.flatten({name: params[name] for name in free})
        history.append([*progress.values(), *values.values()])
    index = pd.RangeIndex(1, len(done) + 1, name="iteration")
    facts: dict[str, Any] = {}
    for name, conditional in compiled.conditionals.items():
        facts |= prior_facts(name, conditional.structure) | data_facts(model, name)
    fit = MCEMResult(
        params,
        normal.standard_errors(),
        not problems,
        pd.DataFrame(
            history, index, [*progress, *(f"{x}_" if x in progress else x for x in values)]
        ),
        {name: params[name] for name in free} | {name: chain.point[name] for name in chain.stores},
        problems,
        chain.stores,
        facts,
        naming,
        normal,
    )
    return fit, normal
