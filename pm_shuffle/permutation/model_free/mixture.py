"""The likelihood's estimate, with each link either right or redrawn in its block.

In a large block a redrawn link says nothing of the parameters: its density is held as it is.
Fitting that too would match the shape of the outcomes' margin, which real data do not honour.
In a small block it may point to the true partner, unless that is outside the file. How often it is
outside is learned, so that it does not matter whether the prior said so.
"""

from functools import reduce

import numpy as np
from scipy.special import expit, logit, softmax

from pm_shuffle.permutation.core.likelihood import log_means
from pm_shuffle.permutation.model import optimise
from pm_shuffle.permutation.model_free.analysis import Analysis, Estimate, Pairs, differences
from pm_shuffle.permutation.model_free.partners import SMALL_BLOCK, Partners, chances

_PAIRS, _LEAST_LAYERS, _MOST_LAYERS = 1e5, 32, 64
_MOST_PAIRS = 8e7
_LEAST_KEPT, _FIRST_OUTSIDE, _OUTSIDE = 0.1, 0.5, np.linspace(0.002, 0.998, 30)
_MOST_ROUNDS, _SETTLED = 25, 0.03  # in standard errors


def mixture_partners(
    analysis: Analysis, rng: np.random.Generator
) -> tuple[Partners, Partners | None]:
    """From each row's block, and from the whole file if some blocks are small."""
    n = analysis.structure.n
    count = int(min(np.clip(_PAIRS / n, _LEAST_LAYERS, _MOST_LAYERS), max(_MOST_PAIRS / n, 4)))
    own = Partners(analysis, count, rng, near=True)
    pooled = Partners(analysis, count, rng, near=True, pooled=True) if own.is_small.any() else None
    return own, pooled


class Mixture:
    def __init__(
        self, analysis: Analysis, partners: Partners, pooled: Partners | None, rates: np.ndarray
    ) -> None:
        self.analysis, self.partners, self.small = analysis, partners, partners.is_small
        self.redrawn, draw = chances(analysis.structure, rates)
        draws = partners.shares
        if np.ptp(draw):
            draws = draws * (draw + 1e-30).astype(np.float32)[partners.columns[1:]]
        self.inside = (
            draws[:SMALL_BLOCK] * (self.small / draws.sum(axis=0)) if pooled else draws[:0]
        )
        self.far = [(partners.columns[1:], draws)] * (not self.small.all())
        self.far += [(pooled.columns[1:], pooled.shares)] if pooled else []
        self.outside = _FIRST_OUTSIDE  # the share of a small block's redrawn links that leave it
        self.outside_evidence = 0.0  # its log likelihood, over that of next to none
        self.scale = 1.0

    def at_random(self, u: np.ndarray) -> np.ndarray:
        """Each row's log density with a partner from its large block, or else from the file."""
        likelihood = self.analysis.likelihood(u)
        found = [log_means(likelihood, *each) for each in self.far]
        return np.where(self.small, found[-1], found[0])

    @np.errstate(divide="ignore", invalid="ignore")
    def _terms(self, u: np.ndarray, at_random: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Log densities of the own link and the partners inside, and those with their priors.

        The latter end with a row for all the other partners.
        """
        densities = self.analysis.densities(u, self.partners.columns[: 1 + len(self.inside)])
        leaves = np.where(self.small, self.outside, 1.0) * self.redrawn
        priors = [1 - self.redrawn, *(self.inside * (self.redrawn - leaves)), leaves]
        return densities, np.vstack([densities, at_random]) + np.log(priors)

    @np.errstate(invalid="ignore")
    def weigh(self, u: np.ndarray, at_random: np.ndarray) -> tuple[Pairs, float]:
        """The pairs by their posterior probability, and the log likelihood less their own."""
        densities, terms = self._terms(u, at_random)
        top = terms.max(axis=0).clip(-1e300)
        terms = np.exp(terms - top)
        sums = terms.sum(axis=0)
        weights, total = terms[:-1] * (self.scale / (sums + 1e-300)), top + np.log(sums)
        weighted = np.where(weights > 0, weights * densities, 0).sum()
        return self.partners.pairs(weights[0], weights[1:]), self.scale * total.sum() - weighted

    def _adapt(self, u: np.ndarray, at_random: np.ndarray) -> float:
        """Fit `outside`, and return the share of the file that has a partner among the pairs."""
        if (doubtful := self.small & (self.redrawn > 0)).any():
            own, *inside, far = np.nan_to_num(softmax(self._terms(u, at_random)[1], 0))[:, doubtful]
            gains = np.array([sum(inside) / (1 - self.outside), far / self.outside])
            logs = [np.log(own + np.dot([1 - x, x], gains) + 1e-300).sum() for x in _OUTSIDE]
            self.outside = float(softmax(logs) @ _OUTSIDE)
            self.outside_evidence = max(logs) - logs[0]
        kept = 1 - np.nan_to_num(softmax(self._terms(u, at_random)[1], 0))[-1].mean()
        # The weights add up to a whole file, so that the priors count as they would there.
        self.scale = 1 / max(kept, _LEAST_KEPT)
        return kept

    def pairs(self, u: np.ndarray) -> Pairs:
        return self.weigh(u, self.at_random(u))[0]

    def objective(self, at_random: np.ndarray) -> optimise.Smooth:
        def function(u: np.ndarray) -> tuple[float, np.ndarray]:
            pairs, rest = self.weigh(u, at_random)
            value, gradient = self.analysis.objective(pairs)(u)
            return (value + rest if np.isfinite(rest) else -np.inf), gradient

        return function

    @np.errstate(all="ignore")
    def solve(self, u: np.ndarray) -> np.ndarray | None:
        """None if it does not settle, or gives up most of the links that should be right.

        With survey weights there is none either: a density raised to a weight is no law of a row.
        """
        if self.analysis.is_weighted:
            return None
        root = np.eye(len(u))
        for round_ in range(_MOST_ROUNDS):
            kept = self._adapt(u, at_random := self.at_random(u))
            if round_ % 4 == 0:
                pairs = self.weigh(u, at_random)[0]
                root = optimise.whiten(self.analysis.objective(pairs), u, root)[0]
            last, u = u, optimise.maximise(self.objective(at_random), u, root, 8, _SETTLED**2 / 4)
            if abs(optimise.coordinates(root, u - last)).max() < _SETTLED:
                return u if kept > _LEAST_KEPT else None
        return None

    @np.errstate(all="ignore")
    def log_ratios(self, u: np.ndarray) -> np.ndarray:
        """How much likelier each outcome is with its own link than with a redrawn one."""
        own, *others = self._terms(u, self.at_random(u))[1]
        return np.nan_to_num(own - reduce(np.logaddexp, others) + logit(self.redrawn)).clip(
            -300, 300
        )

    def excess(self, u: np.ndarray) -> np.ndarray:
        """Each link's posterior chance of having been redrawn, less its prior chance."""
        return expit(logit(self.redrawn) - self.log_ratios(u)) - self.redrawn

    def noise_gain(self, u: np.ndarray, axes: np.ndarray) -> float:
        """The gradient's variance along some axes, beyond its curvature: `scale` adds that."""
        pairs = self.pairs(u)
        terms = (pairs.weights * each for each in self.analysis.row_gradients(u, pairs, axes))
        return sum((each.sum(axis=0) ** 2).sum() for each in terms) * (1 - 1 / self.scale)

    def estimate(self, u: np.ndarray) -> Estimate:
        analysis, pairs = self.analysis, self.pairs(u)
        axes = optimise.whiten(analysis.objective(pairs), u)[0]
        jacobian = differences(lambda u: analysis.objective(self.pairs(u))(u)[1], u, axes)
        gradients = self.partners.gradients(analysis, u, pairs, axes)
        return analysis.estimate(u, np.linalg.solve(axes.T, gradients).T, jacobian)
