"""Where the data barely identify a parameter, one run's convergence is not enough.

Such a likelihood has plateaus and several peaks, on any of which the steps die down. So a second
run, with other random numbers, must end at the same place.
"""

from collections.abc import Collection

import numpy as np

from pm_shuffle.permutation.em.expectation import Chain
from pm_shuffle.permutation.em.information import linear_share
from pm_shuffle.permutation.em.iterations import Iteration

_LINEAR = 0.3  # of a standard error; a logit is linear that far while its error is below 1
_MOSTLY_MISSING = 20.0  # complete over observed information
_LEAST_GAP, _CHANCE = 0.3, 4.0  # in standard errors, and in Monte Carlo errors


def weak_entries(chain: Chain, fit: Iteration, names: Collection[str]) -> dict[int, float]:
    """The entries of `names` that are in doubt, each with how far its standard error holds."""
    function, places, weak = chain.objective(), chain.parameters.layout.places, {}
    for k in (k for name in names for k in range(places[name].start, places[name].stop)):
        step = fit.root @ fit.root[k] / np.linalg.norm(fit.root[k])
        share = linear_share(function, fit.x, step, fit.root)
        fall = function(fit.x - share * step)[1] - function(fit.x + share * step)[1]
        if share < _LINEAR or fall @ step / (2 * share) > _MOSTLY_MISSING:
            weak[k] = min(share / _LINEAR, 1.0)
    return weak


def disputed_entries(weak: dict[int, float], first: Iteration, second: Iteration) -> list[int]:
    if not second.converged:
        return list(weak)
    errors = np.minimum(*(np.linalg.norm(each.root, axis=1) for each in (first, second)))
    allowed = errors * max(_LEAST_GAP, _CHANCE * np.hypot(first.error, second.error))
    return [k for k, share in weak.items() if abs(first.x[k] - second.x[k]) > share * allowed[k]]
