"""All that the step and MCEM need from a model, compiled once for as long as it is unchanged."""

import pickle
from collections.abc import Iterable, Sequence
from functools import cached_property
from hashlib import sha256
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pytensor.tensor as pt
from pymc import Model
from pymc.initial_point import make_initial_point_fn
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile import SharedVariable
from pytensor.gradient import NullTypeGradError
from pytensor.graph import clone_replace
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor import TensorVariable

from pm_shuffle.permutation.graph.gathers import pairing_gathers
from pm_shuffle.permutation.graph.ops import level_vector, pairing_op
from pm_shuffle.permutation.graph.scorer import Point, Scorer, without_dims
from pm_shuffle.permutation.graph.tracing import Trace
from pm_shuffle.permutation.graph.weights import without_weights
from pm_shuffle.permutation.model.conditional import Conditional
from pm_shuffle.permutation.model.objective import Objective, RowSums, find_row_sums
from pm_shuffle.permutation.model.scales import Scales
from pm_shuffle.permutation.structures import Structure

_COMPILED: WeakKeyDictionary[Model, "CompiledModel"] = WeakKeyDictionary()


def compile_model(model: Model, mode: Any = None) -> "CompiledModel":
    known = _COMPILED.get(model)
    if known is None or known.mode != mode or not known.describes(model):
        known = _COMPILED[model] = CompiledModel(model, mode)
    return known


def free_pairings(model: Model) -> list[TensorVariable]:
    return [variable for variable in model.free_RVs if pairing_op(variable)]


def start_trace(model: Model, pairing: TensorVariable, point: Point) -> Trace:
    def is_matching(variable: TensorVariable) -> bool:
        return variable.owner.op.structure.no_partner >= 0

    others = [each for each in free_pairings(model) if each is not pairing]
    return Trace(
        model.rvs_to_values[pairing],
        {value: point[value.name] for value in model.value_vars},
        is_matching(pairing),
        {model.rvs_to_values[other] for other in others if not is_matching(other)},
    )


def gamma_of(model: Model, pairing: TensorVariable) -> TensorVariable:
    return model.replace_rvs_by_values([level_vector(pairing.owner.inputs[-1])])[0]


def _contents(model: Model) -> list[Any]:
    variables = [*model.basic_RVs, *model.potentials, *model.deterministics, *model.value_vars]
    return [*variables, *model.rvs_to_initial_values.values()]


class CompiledModel:
    """It keeps no reference to the model, so that the cache lets go of both."""

    def __init__(self, model: Model, mode: Any) -> None:
        self.mode, self.contents = mode, _contents(model)
        pairings = free_pairings(model)
        for pairing in pairings:
            if pairing.ndim != 1:
                raise ValueError(
                    f"`{pairing.name}` is a stack of pairings, which can only be observed. To "
                    "sample several, give each its own variable."
                )
        self.rows = max((each.owner.op.structure.n for each in pairings), default=0)
        self.initial_point = make_initial_point_fn(model=model, return_transformed=True)
        self.with_initval = {
            model.rvs_to_values[variable].name
            for variable, value in model.rvs_to_initial_values.items()
            if value is not None and not isinstance(value, str)
        }
        point = self.initial_point(0)
        self.scales = Scales(model, pairings)
        self.continuous = list(model.continuous_value_vars)
        variables = [*model.free_RVs, *model.observed_RVs, *model.potentials]
        plain = without_dims(model.logp(variables, jacobian=False, sum=False))
        unweighted = {x: _unweighted(model, x, plain[len(model.free_RVs) :]) for x in pairings}
        # Rewritten as NUTS sees them, which makes logarithms of products and the like stable.
        self.terms = list(rewrite_pregrad(plain))
        jacobians = without_dims(_log_jacobians(model))
        self.log_jacobian = pt.sum([0.0, *(each.sum() for each in jacobians)])

        by_variable = dict(zip(variables, self.terms, strict=True))
        self.other_terms = [term for x, term in by_variable.items() if x not in pairings]
        self.outcomes = [  # the observed values that a pairing affects
            model.rvs_to_values[x]
            for x in model.observed_RVs
            if not set(pairings).isdisjoint(ancestors([x]))
        ]
        self.in_data = self.used_by(self.terms[len(model.free_RVs) :])
        self.in_pairing_priors = self.used_by(by_variable[pairing] for pairing in pairings)

        self.conditionals: dict[str, Conditional] = {}
        self.unweighted: dict[str, Scorer | None] = {}  # for the pairings whose rows have weights
        self.row_sums: list[RowSums] = []
        read = set()
        for pairing in pairings:
            trace, structure = start_trace(model, pairing, point), pairing.owner.op.structure
            others = [term for each, term in by_variable.items() if each is not pairing]
            linked = [term for term in others + jacobians if trace.pairing in ancestors([term])]
            if not linked and self.in_data - self.in_pairing_priors:
                raise ValueError(
                    f"Nothing that is observed depends on `{pairing.name}`, so the fit would "
                    f"ignore the wrong links. Index the predictor: `(X @ beta)[{pairing.name}]`."
                )
            if linked and not structure.in_own_order:
                raise ValueError(
                    f"The model uses `{pairing.name}` on the files' rows, but its scores do not "
                    "know their order. Give `link_scores` each file's ids as they stand in the "
                    "model, as `left_ids` and `right_ids`."
                )
            _check_lengths(trace, plain + without_dims(model.unobserved_value_vars), structure)
            gamma = gamma_of(model, pairing)
            conditional = Conditional(trace, structure, linked, gamma, mode)
            self.conditionals[conditional.name] = conditional
            if conditional.scorer:
                self.row_sums.append(find_row_sums(trace, linked))
            if conditional.scorer and (bare := unweighted[pairing]):
                twin = Conditional(start_trace(model, pairing, point), structure, bare, gamma, mode)
                self.unweighted[conditional.name] = twin.scorer
            read |= trace.data_read
        data = [each for each in ancestors(self.terms) if isinstance(each, SharedVariable)]
        self.shapes = {each: np.shape(each.get_value(borrow=True)) for each in data}
        self.values = {each: each.get_value() for each in read}

    def used_by(self, terms: Iterable[TensorVariable]) -> set[str]:
        used = set(ancestors(list(terms)))
        return {value.name for value in self.continuous if value in used}

    def describes(self, model: Model) -> bool:
        """Whether the variables, and the data that shaped the code, are still the same."""
        return (
            list(map(id, _contents(model))) == list(map(id, self.contents))
            and all(np.shape(x.get_value(borrow=True)) == old for x, old in self.shapes.items())
            and all(np.array_equal(x.get_value(borrow=True), old) for x, old in self.values.items())
        )

    def digest(self) -> bytes:
        """It changes with the values of any pm.Data."""
        return sha256(pickle.dumps([each.get_value(borrow=True) for each in self.shapes])).digest()

    @cached_property
    def objective(self) -> Objective | None:
        """None if the model has no gradient."""
        return self._objective(self.terms)

    @cached_property
    def analysis(self) -> Objective | None:
        """The objective without the pairings' priors, so that any rows can be paired."""
        return self._objective(self.other_terms)

    def _objective(self, terms: Sequence[TensorVariable]) -> Objective | None:
        try:
            return Objective(terms, self.log_jacobian, self.row_sums, self.continuous, self.mode)
        except (NotImplementedError, NullTypeGradError):
            return None


def _unweighted(
    model: Model, pairing: TensorVariable, terms: list[TensorVariable]
) -> list[TensorVariable] | None:
    """None if the terms have no weights."""
    value = model.rvs_to_values[pairing]
    bare = [without_weights(each, value, model.continuous_value_vars) for each in terms]
    return None if bare == terms else list(rewrite_pregrad(clone_replace(bare)))


def _log_jacobians(model: Model) -> list[TensorVariable]:
    return model.replace_rvs_by_values(
        [
            transform.log_jac_det(model.rvs_to_values[variable], *variable.owner.inputs)
            for variable in model.free_RVs
            if (transform := model.rvs_to_transforms[variable]) is not None
        ]
    )


def _check_lengths(trace: Trace, terms: Sequence[TensorVariable], structure: Structure) -> None:
    need = f"it pairs {structure.n} rows"
    if (m := structure.scores.unmatched) >= 0:
        need = f"it needs {m}, one for each row of the second file"
    if m >= 0 and not structure.pool:
        need = (
            f"it needs {m + 1}: one for each of the second file's {m} rows, then one more for an "
            f"unmatched row. Pass `stand_in=True` to `Matching`, and index arrays of length {m}"
        )
    for node in toposort(terms):
        for axis, _, pairing in pairing_gathers(node):
            length = trace.shape(node.inputs[0])[axis] if pairing is trace.pairing else None
            if length not in (None, structure.columns):
                raise ValueError(
                    f"`{pairing.name}` indexes an array of length {length}, but {need}."
                )
