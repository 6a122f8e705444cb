"""The step method that samples pairings."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pymc import Model, modelcontext
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.compound import BlockedStep, Competence, StepMethodState
from pymc.step_methods.state import dataclass_state
from pymc.util import get_random_generator, get_value_vars_from_user_vars
from pytensor.tensor import TensorVariable

from pm_shuffle.permutation.core import pair_table
from pm_shuffle.permutation.graph.ops import pairing_op
from pm_shuffle.permutation.graph.scorer import Point
from pm_shuffle.permutation.mcmc.ownership import forget_offers, gradient_sampled, note_offer
from pm_shuffle.permutation.mcmc.relaxation import MOST_PARAMETERS, Relaxation
from pm_shuffle.permutation.mcmc.standby import StandbyNUTS
from pm_shuffle.permutation.mcmc.watch import DRAWS, Watch
from pm_shuffle.permutation.model.compiled import compile_model, free_pairings
from pm_shuffle.permutation.model.conditional import Conditional, Sweep
from pm_shuffle.permutation.model.objective import Slice
from pm_shuffle.permutation.model_free.reference import reference_figures
from pm_shuffle.permutation.moves.sweep import ROUNDS, ROUNDS_ALONE, Sweeper
from pm_shuffle.permutation.results.traces import data_facts, prior_facts
from pm_shuffle.permutation.start.stages import check_start, find_start, given_names

_log = logging.getLogger("pymc")
LARGE = 50_000  # rows, from which stored pairings fill memory
_CATCH_UP = 50  # draws in which the user's own steps can follow the pairings to their start
_WORTH_COMPILING = 1000  # rows
_SERVES = 0.6  # the running acceptance below which NUTS must take over
_STILL_DRAWS, _PROBED_PAIRS, _CLOSE_RIVAL = 50, 1_000_000, -1.0


@dataclass
class _Chain:
    sweepers: dict[str, Sweeper]
    still: dict[str, int]  # the draws since tuning, for each pairing that has yet to move
    relaxation: Relaxation | None = None
    wait: int = 0  # tuning draws for which the pairings stay put
    watched: int = 0
    total: dict[str, Any] = field(default_factory=dict)  # of the draws watched


@dataclass_state
class _State(StepMethodState):
    tune: bool
    chain: _Chain | None


class PermutationStep(BlockedStep):
    """Samples pairings from their law given the rest of the model. `pm.sample` assigns it.

    It reads each pair's likelihood from the model. A chain's first tuning draw also searches for
    the main mode, and moves the variables that PyMC assigned to NUTS there, but for those with
    initial values. Later draws over-relax them by an exact Metropolis move.

    For a pairing named `perm`, each draw has the statistics `perm_mismatches` (rows out of place
    or without a partner), `perm_acceptance`, `perm_moved` (the share of rows that
    changed partner) and `perm_loglik`. The step warns once if the slopes disagree with the
    model-free estimate, which it records for `diagnose`.

    Parameters
    ----------
    vars : list of variables, optional
        By default, all of the model's pairings.
    moves : "informed", "blind" or list of names
        "blind" swaps rows drawn uniformly, as Wang, Ben-David and Slawski do. It is a baseline.
    start : bool
        Whether to search for the main mode, to over-relax, and to find the model-free estimate.
        If not, only the pairings change.
    model : pm.Model, optional

    Examples
    --------
    >>> import pymc as pm, pm_shuffle as pms
    >>> with pm.Model():
    ...     perm = pms.HammingPermutation("perm", 10, mismatch_rate=0.2)
    ...     step = PermutationStep([perm], moves="blind")
    """

    name = "permutation"
    _state_class = _State

    def __init__(
        self,
        vars: Sequence[TensorVariable] | None = None,
        *,
        moves: str | Sequence[str] = "informed",
        start: bool = True,
        model: Model | None = None,
        initial_point: Point | None = None,
        compile_kwargs: dict | None = None,
        blocked: bool = True,
        rng: Any = None,
        advice: bool = True,
        standby: StandbyNUTS | None = None,
    ) -> None:
        self.model = model = modelcontext(model)
        self.vars = get_value_vars_from_user_vars(
            free_pairings(model) if vars is None else vars, model
        )
        for value in self.vars:
            if not pairing_op(model.values_to_rvs[value]):
                raise ValueError(f"`{value.name}` is not a permutation or a matching.")
        if not self.vars:
            raise ValueError("The model has no permutation or matching to sample.")
        self.moves, self.start, self.blocked = moves, start, blocked
        self.standby = standby
        self.rng, self.tune = get_random_generator(rng), True
        self.in_sampler = False  # stepped by hand, it leaves the other variables alone
        self.chain: _Chain | None = None
        self.parameters: Slice | None = None
        self.compiled = compile_model(model, (compile_kwargs or {}).get("mode"))
        self.stats_dtypes_shapes: dict[str, tuple[type, list]] = {}
        for conditional in self._conditionals():
            if moves != "informed":
                conditional.structure.sweeper(moves)  # refuses moves that do not suit it
            self._announce(conditional, advice)
            nothing = Sweep(conditional.structure.reference, 0.0, np.zeros(1))
            for key, value in _statistics(conditional, nothing, nothing.pairing).items():
                self.stats_dtypes_shapes[key] = (type(value), [])
        self.data_facts = self._data_facts()
        self.stats_dtypes_shapes |= {key: (int, []) for key in self.data_facts}
        self.figures: dict[str, float] = {}  # of the model-free estimate
        self.watch = Watch() if start and advice else None
        if start and self.compiled.continuous:
            objective = self.compiled.objective  # compiled here, so that each worker need not
            if objective and standby and self.compiled.rows >= _WORTH_COMPILING:
                objective.compile_value()
            self.figures = reference_figures(model, self.compiled)
        self.stats_dtypes_shapes |= {key: (float, []) for key in self.figures}
        self.stats_dtypes_shapes |= {"relaxed": (bool, [])} if standby else {}
        self.stats_dtypes = [{key: kind for key, (kind, _) in self.stats_dtypes_shapes.items()}]
        self.first_point = initial_point
        if initial_point is None:  # built by hand, before PyMC assigns the other variables
            forget_offers(model)
            self.digest = self.compiled.digest()
        else:
            check_start(self.compiled, initial_point)

    def _conditionals(self) -> list[Conditional]:
        return [self.compiled.conditionals[value.name] for value in self.vars]

    def _data_facts(self) -> dict[str, int]:
        return {k: x for each in self.vars for k, x in data_facts(self.model, each.name).items()}

    @staticmethod
    def _announce(conditional: Conditional, advice: bool) -> None:
        name, n = conditional.name, conditional.structure.n
        conditional.say_if_slow()
        if n >= LARGE and advice:
            _log.warning(
                f"Each draw of `{name}` takes {4 * n / 1e6:.1f} MB: four chains of 1,000 + 1,000 "
                f"draws need {48_000 * n / 1e9:.0f} GB, and checking each entry's convergence "
                f"takes about {n / 20_000:.0f} minutes. pm_shuffle.sample takes the same "
                "arguments, and avoids both."
            )

    @staticmethod
    def competence(var: TensorVariable, has_grad: bool) -> Competence:
        note_offer(var, has_grad)
        return Competence.IDEAL if pairing_op(var) else Competence.INCOMPATIBLE

    def set_rng(self, rng: np.random.Generator) -> None:
        """A sampler begins each chain with this call, or with `setup_chain`."""
        self.rng, self.in_sampler = rng, True
        self.reset_tuning()

    def setup_chain(self, rng: np.random.Generator, tune: int, draws: int) -> None:
        self.set_rng(rng)

    def reset_tuning(self) -> None:
        self.tune, self.chain = True, None
        if self.standby:
            self.standby.is_awake = False

    def step(self, point: Point) -> tuple[dict[str, np.ndarray], list[dict[str, Any]]]:
        point = self._begin_chain(point) if self.chain is None else dict(point)
        assert self.chain is not None
        stats: dict[str, Any] = {**self.data_facts, **self.figures}
        for conditional in self._conditionals():
            name, before = conditional.name, point[conditional.name]
            sweep = conditional.sweep(point, self.chain.sweepers[name], self.rng, self.tune)
            if self.tune and self.chain.wait > 0:
                sweep = sweep._replace(pairing=before.copy())
            point[name] = sweep.pairing
            stats |= _statistics(conditional, sweep, before)
            if not self.tune and name in self.chain.still:
                self.chain.still[name] += 1
                if stats[f"{name}_moved"]:
                    del self.chain.still[name]
                elif self.chain.still[name] == _STILL_DRAWS:
                    _report_if_stuck(conditional, point)
        self.chain.wait -= 1
        accepted = False
        if (relaxation := self.chain.relaxation) and self.parameters:
            moved, accepted = relaxation(self.parameters, point, self.rng, self.tune)
            point = dict(moved)
            on_trial = self.standby and relaxation.alone and relaxation.tuned <= self.standby.trial
            if on_trial and relaxation.acceptance < _SERVES:
                self._relax(point, alone=False)
        stats |= {"relaxed": accepted} if self.standby else {}
        if self.watch and self.figures and not self.tune and self.chain.watched < DRAWS:
            self._watch(self.watch, self.chain, point)
        return point, [stats]

    def _watch(self, watch: Watch, chain: _Chain, point: Point) -> None:
        names, chain.watched = [each.name for each in self.compiled.continuous], chain.watched + 1
        chain.total = {name: chain.total.get(name, 0) + point[name] for name in names}
        if chain.watched == DRAWS:
            watch.judge(self.compiled, self.figures, {**point, **chain.total})

    def _begin_chain(self, point: Point) -> dict[str, np.ndarray]:
        if not self.compiled.describes(self.model):
            self.compiled = compile_model(self.model, self.compiled.mode)
        check_start(self.compiled, point)
        # Built by hand, it may outlive a pm.set_data.
        if self.first_point is None and (digest := self.compiled.digest()) != self.digest:
            self.digest = digest
            now = self._data_facts()
            self.data_facts = (
                now if now.keys() == self.data_facts.keys() else dict.fromkeys(self.data_facts, -1)
            )
            fresh = reference_figures(self.model, self.compiled) if self.figures else {}
            self.figures = {key: fresh.get(key, np.nan) for key in self.figures}
        sweepers = {each.name: each.structure.sweeper(self.moves) for each in self._conditionals()}
        self.chain = _Chain(sweepers, dict.fromkeys(sweepers, 0))
        if not (self.start and self.tune and self.in_sampler):
            return dict(point)
        ours = self._ours()
        others = {value.name for value in self.compiled.continuous} - ours
        size = sum(point[name].size for name in ours)
        can_relax = self.standby and self.compiled.objective and size <= MOST_PARAMETERS
        self._relax(point, alone=bool(can_relax))
        # NUTS may come before an automatic step, but never before one that was built by hand.
        first = self.first_point or {name: point[name] for name in ours}
        given = given_names(self.compiled, {**first, **{name: point[name] for name in sweepers}})
        found = find_start(self.compiled, point, given, sweepers, self.rng, disperse=True)
        self.chain.wait = _CATCH_UP * bool((others - given) & self.compiled.in_data)
        return found | {name: point[name] for name in others}

    def _ours(self) -> set[str]:
        """The variables that this step may move besides its own."""
        if self.standby:
            return {value.name for value in self.standby.vars}
        return gradient_sampled(self.model, type(self))

    def _relax(self, point: Point, alone: bool) -> None:
        """From now on, over-relax in place of NUTS, or else beside it."""
        assert self.chain is not None
        compiled, names, self.chain.relaxation = self.compiled, self._ours(), None
        if self.standby:
            self.standby.is_awake = not alone
        for sweeper in self.chain.sweepers.values():
            sweeper.rounds = ROUNDS_ALONE if alone else ROUNDS
        if compiled.continuous and compiled.objective:
            names &= names if alone else compiled.in_data | compiled.in_pairing_priors
            self.parameters = compiled.objective.over(names, point, jacobian=True)
            if 0 < self.parameters.layout.size <= MOST_PARAMETERS:
                self.chain.relaxation = Relaxation(alone)


def _statistics(conditional: Conditional, sweep: Sweep, before: np.ndarray) -> dict[str, Any]:
    name, structure = conditional.name, conditional.structure
    now, before = structure.partners(sweep.pairing), structure.partners(before)
    astray = now == structure.no_partner if structure.no_partner >= 0 else now != structure.identity
    return {
        f"{name}_mismatches": int(np.count_nonzero(astray)),
        f"{name}_acceptance": float(sweep.acceptance),
        f"{name}_moved": float(np.count_nonzero(now != before) / structure.n),
        f"{name}_loglik": float(sweep.density.sum()),
        **prior_facts(name, structure),
    }


def _report_if_stuck(conditional: Conditional, point: Point) -> None:
    """Standing still is right if the posterior has no other likely pairing."""
    scores, stand_ins = conditional.structure.scores, conditional.structure.pool
    if conditional.scorer is None or stand_ins or pair_table.count_pairs(scores) > _PROBED_PAIRS:
        return
    likelihood, gamma = conditional.scorer(point)
    table = pair_table.pair_table(scores, gamma, "The probe")
    weights = pair_table.posterior_weights(table, likelihood)
    odds = pair_table.best_rival(table, weights, point[conditional.name], scores.unmatched)
    if odds > _CLOSE_RIVAL:
        _log.warning(
            f"A chain's `{conditional.name}` has not moved in {_STILL_DRAWS} draws, though another "
            f"pairing has log odds {odds:.1f} against it. The chain is stuck, and its link "
            "probabilities are too confident."
        )


STEP_METHODS.append(PermutationStep)
