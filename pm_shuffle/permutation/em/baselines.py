"""The plain EM loops that ours is compared with."""

from collections.abc import Iterator

import numpy as np

from pm_shuffle.permutation.core import pair_table
from pm_shuffle.permutation.em.expectation import Chain
from pm_shuffle.permutation.em.iterations import Iteration
from pm_shuffle.permutation.model import optimise

_DRAWS = 20  # in each E-step


def plain(chain: Chain, x: np.ndarray, method: str) -> Iterator[Iteration]:
    """Plain EM steps, which stop when ten of them go nowhere. "joint" maximises the pairing too."""
    [(name, conditional)] = chain.conditionals.items()
    assert conditional.scorer is not None
    prior, path, root = conditional.structure.scores, [x], None
    while True:
        chain.point |= chain.parameters.layout.unpack(x)
        chain.forget_draws()
        likelihood, gamma = conditional.scorer(chain.point)
        gamma *= method == "talk"
        pairing, sweeper = chain.point[name], chain.sweepers[name]
        if method != "uniform":
            table = pair_table.pair_table(prior, gamma, f'`method="{method}"`')
            weights = pair_table.posterior_weights(table, likelihood)
            pairing = pair_table.best_pairing(table, weights, prior.unmatched)
        count = 1 if method == "joint" else _DRAWS
        for t in range(-count // 2 * (method != "joint"), count):
            if method != "joint":
                pairing = sweeper.sweep(pairing, gamma, likelihood, chain.rng, t < 0).pairing
            if t >= 0:
                chain.stores[name].append(pairing)
        chain.point[name] = pairing

        objective = chain.stored_objective(count)
        root = optimise.whiten(chain.objective(), x, root)[0]
        x = optimise.maximise(objective, x, root, 20, 1e-6)
        path.append(x)
        steps = optimise.coordinates(root, np.diff(path[-11:], axis=0).T)
        error = 0.0 if method == "joint" else float(steps.std(axis=1).max())
        drift = abs(steps[:, -1] if method == "joint" else steps.mean(axis=1)).max()
        converged = bool(drift <= 1e-3 + error / 2) and (method == "joint" or len(path) > 10)
        yield Iteration(x, count, float(abs(steps[:, -1]).max()), error, converged, root * np.nan)
