"""Which variables PyMC gives to its own gradient samplers.

A user's step may draw its variables from a law that the model's `logp` knows nothing of, so no one
else may move them. PyMC does not show a step its fellows. But it offers the variables that are left
to every step class in turn, and those offers can be noted.
"""

from pymc import NUTS, Model
from pymc.step_methods import STEP_METHODS
from pytensor.tensor import TensorVariable

from pm_shuffle.backend.compat import competence

_round = 0  # of offers; `pm.sample` makes one a call


def note_offer(variable: TensorVariable, has_grad: bool) -> None:
    global _round
    _round += getattr(variable.tag, "offer", (None,))[0] == _round
    variable.tag.offer = _round, has_grad


def forget_offers(model: Model) -> None:
    for variable in model.free_RVs:
        vars(variable.tag).pop("offer", None)


def gradient_sampled(model: Model, asker: type) -> set[str]:
    """The names of the values that the last round of offers gave to NUTS."""
    offers = {x: x.tag.offer for x in model.free_RVs if hasattr(x.tag, "offer")}
    last = max((number for number, _ in offers.values()), default=0)
    rivals = [method for method in STEP_METHODS if not issubclass(asker, method)]
    return {
        model.rvs_to_values[x].name
        for x, (number, has_grad) in offers.items()
        if number == last and max(rivals, key=lambda m: competence(m, x, has_grad)) is NUTS
    }
