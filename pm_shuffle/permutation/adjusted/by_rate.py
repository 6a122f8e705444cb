"""The adjustment for priors with a mismatch rate: the moment equation beside the mixture."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import interpolate, special, stats
from scipy.linalg import block_diag

from pm_shuffle.permutation.adjusted.blend import Blended, blend, parts
from pm_shuffle.permutation.adjusted.draws import DRAWS, Answer, noise
from pm_shuffle.permutation.model_free import moments
from pm_shuffle.permutation.model_free.analysis import Analysis
from pm_shuffle.permutation.model_free.copula import SHARES, Apparent, apparent_shares
from pm_shuffle.permutation.model_free.mixture import Mixture, mixture_partners
from pm_shuffle.permutation.model_free.multilevel import Multilevel
from pm_shuffle.permutation.model_free.partners import Partners
from pm_shuffle.permutation.model_free.rates import MOST_REDRAWN, Rate

_SCAN = np.array([0.005, 0.05, 0.12, 0.2, 0.3, 0.45, 0.6, 0.75])  # shares of redrawn links
_LEVELS = np.array([0.005, 0.05, 0.2, 0.5, 0.8, 0.95, 0.995])  # of the rate's posterior
_MODEL_IS_TRUE = 0.7  # before the outcomes are seen
_TEMPER = 0.5  # the mixture is not quite a likelihood, and overstates what it knows of the rate
_HOPELESS = 3.0  # too few links look wrong, in standard deviations: that ends the scan
_SLIGHT = 0.005  # an excess of this share of the wrong links is no misfit, however large the file
_BOUNDED = "The outcomes bound the mismatch rate from above; below that, its prior counts."
_BINARY = (
    "Binary outcomes cannot tell a wrong link from a right one, so the rate's prior decides how "
    "far the estimates move. Take it from an audit, and look at `sensitivity`."
)


class _AtRate:
    """Both estimates at one rate. The likelihood may have none."""

    def __init__(self, route: "ByRate", mean: float) -> None:
        self.analysis, self.few, self.rates = route.analysis, route.few, route.rate.with_mean(mean)
        self.pairs = moments.moment_pairs(self.few, self.rates)
        self.mixture, self.sharp = route.likelihood_fit(mean)
        self.anchor = self.analysis.as_linked, np.zeros(self.analysis.size)
        if self.sharp is not None:
            self.anchor = self.mixture.pairs(self.sharp), self.sharp

    def free(self) -> np.ndarray:
        return moments.solve(self.analysis, self.pairs, *self.anchor)[0]

    def blended(self, p_value: float | None) -> Blended:
        free = moments.fit_moments(self.analysis, self.few, self.pairs, *self.anchor)
        if self.sharp is None:
            return Blended(free.u, free.covariance, np.zeros((len(free.u),) * 2), 0.0)
        if p_value is None:  # test whether more links look wrong than this rate allows
            excess = np.bincount(self.mixture.partners.units, self.mixture.excess(self.sharp))
            p_value = stats.norm.sf(
                excess.sum() / (np.linalg.norm(excess) + _SLIGHT * self.rates.sum() + 1e-9)
            )
        return blend(free, self.mixture.estimate(self.sharp), parts(self.analysis), p_value)

    def levels(self, scales: Collection[str], best: Blended) -> Multilevel:
        """The scales' likelihood under the estimate that weighs most."""
        if self.sharp is not None and best.model_share > 0.5:
            objective = self.mixture.objective(self.mixture.at_random(self.sharp))
            return Multilevel(self.analysis, scales, objective, self.sharp, self.mixture.noise_gain)
        gain = partial(moments.noise_gain, self.analysis, self.few, self.pairs)
        return Multilevel(self.analysis, scales, self.analysis.objective(self.pairs), best.u, gain)


class _Rates(NamedTuple):
    """What is known of the mean rate."""

    nodes: np.ndarray  # at which to fit; the middle one gives the estimate
    draws: np.ndarray
    apparent: np.ndarray  # the same, with the spurious share
    p_value: float | None


class ByRate:
    def __init__(
        self, analysis: Analysis, rate: Rate, scales: Collection[str], rng: np.random.Generator
    ) -> None:
        self.analysis, self.rate, self.scales, self.rng = analysis, rate, scales, rng
        self.few = Partners(analysis, moments.layer_count(analysis), rng)
        self.many = mixture_partners(analysis, rng)
        self.solved = {0.0: np.zeros(analysis.size)}  # the likelihood's estimates, by rate
        self.naive = dict(analysis.start), analysis.tilt

    def likelihood_fit(self, mean: float) -> tuple[Mixture, np.ndarray | None]:
        model = Mixture(self.analysis, *self.many, self.rate.with_mean(mean))
        u = model.solve(self.solved[min(self.solved, key=lambda each: abs(each - mean))])
        if u is not None:
            self.solved[mean] = u
        return model, u

    def answer(self) -> Answer:
        found = self._learned() if self.rate.is_random else self.at_rate(self.rate.mean)
        return found._replace(at_rate=self.at_rate if self.rate.unknown.any() else None)

    def at_rate(self, mean: float) -> Answer:
        if mean * self.rate.redrawn >= MOST_REDRAWN:
            raise ValueError(
                f"At a rate of {mean:g} these blocks are as good as fully shuffled. The most that "
                f"can be adjusted for in this way is {MOST_REDRAWN / self.rate.redrawn:.2f}."
            )
        known = np.full(DRAWS, mean)
        return self._answer(_Rates(known[:1], known, known, None))

    def _answer(self, rates: _Rates) -> Answer:
        analysis, middle = self.analysis, float(np.median(rates.nodes))
        analysis.start, analysis.tilt = dict(self.naive[0]), self.naive[1]
        centre, converged, levels = _AtRate(self, middle), True, None
        if self.scales:
            levels = centre.levels(self.scales, centre.blended(rates.p_value))
            converged, centre = levels.fit(), _AtRate(self, middle)
        best = centre.blended(rates.p_value)
        u, draws = best.u + self._drift(rates, centre, best), {}
        if levels is None:
            u += noise(self.rng, best.covariance)
        else:
            root, follow = levels.spread()
            own, white = np.hsplit(
                noise(self.rng, block_diag(best.covariance, np.eye(len(root)))), [len(best.u)]
            )
            u += own + white @ follow.T
            draws = levels.layout.unpack_all(levels.layout.pack(analysis.start) + white @ root.T)
        draws |= analysis.layout.unpack_all(analysis.origin + u @ analysis.basis.T)
        return Answer(analysis.point(best.u), draws, best.model_share, converged)

    def _drift(self, rates: _Rates, centre: _AtRate, best: Blended) -> np.ndarray:
        """How far each draw of the rate moves the estimate.

        The likelihood drops whatever looks wrong, so it is judged at the apparent rate. The moment
        equation then puts back what belongs in the file.
        """
        nodes, middle = np.unique(rates.nodes), np.median(rates.nodes)
        if len(nodes) == 1:
            return np.zeros((DRAWS, len(best.u)))
        fits = [centre if each == middle else _AtRate(self, each) for each in nodes]
        free = [each.free() for each in fits]
        gaps = {
            x: u - f.sharp for x, u, f in zip(nodes, free, fits, strict=True) if f.sharp is not None
        }
        found = _interpolate(rates.draws, dict(zip(nodes, free, strict=True))) - best.u
        return found - _interpolate(rates.apparent, gaps) @ best.moved if gaps else found

    def _learned(self) -> Answer:
        rate, rng = self.rate, self.rng
        if rate.layout.size > 1 and (pooled := self.likelihood_fit(rate.mean))[1] is not None:
            rate.learn_differences(pooled[0].log_ratios(pooled[1]))
        apparent = apparent_shares(self.analysis, self.few, rate.rates, self.solved[0.0])
        own, fits, misfit = self._if_true(apparent)
        weight = _MODEL_IS_TRUE * fits / (_MODEL_IS_TRUE * fits + 1 - _MODEL_IS_TRUE)
        weight *= 1 - rate.faintness(apparent)
        other = (1 - weight) * rate.bounded_by(apparent, misfit)
        posterior = weight * own + other
        means, steps = rate.quantiles(posterior, rng.permutation(np.arange(DRAWS) + 0.5) / DRAWS)
        untrue = rng.random(DRAWS) < np.interp(steps, rate.steps, other / (posterior + 1e-300))
        spurious = (
            rate.draw_spurious(apparent, misfit, means, rng) * untrue * (not apparent.is_binary)
        )
        nodes, places = rate.quantiles(posterior, _LEVELS)
        p_value = None if rate.faintness(apparent) == 1 else fits / 2
        found = self._answer(_Rates(nodes, means, means + spurious, p_value))
        x = rate.x + np.outer(steps, rate.along) + noise(rng, np.eye(len(rate.x))) @ rate.across.T
        return found._replace(
            point={**found.point, **rate.layout.unpack(rate.x + np.median(places) * rate.along)},
            draws=found.draws | rate.layout.unpack_all(x),
            notes=(_BINARY if apparent.is_binary else _BOUNDED,),
        )

    def _if_true(self, apparent: Apparent) -> tuple[np.ndarray, float, float]:
        """The rate's posterior if the model is true; how far that is believable; and its excess.

        A true model finds no more wrong links than the copula does.
        """
        rate = self.rate
        if rate.faintness(apparent) == 1 or self.analysis.is_weighted:
            return np.zeros(len(rate.means)), 0.0, 0.0
        own = rate.posterior(self._model_likelihood())
        bound = rate.posterior(rate.apparently(special.softmax(apparent.logs)))
        fits = min(2 * own @ (1 - bound.cumsum() + bound / 2), 1)
        return own, fits, max((own - bound) @ rate.means * rate.redrawn, 0) * (1 - fits)

    def _model_likelihood(self) -> np.ndarray:
        """Of each rate if the model is true, from the links that look wrong beyond its share."""
        rate, excess = self.rate, {}

        def visit(share: float) -> None:
            model, u = self.likelihood_fit(share / rate.redrawn)
            if u is not None:
                excess[share] = model.excess(u).sum()

        for share in _SCAN:
            visit(share)
            chance = np.sqrt(rate.unknown.sum() * share * (1 - share))
            if len(excess) > 2 and excess.get(share, -np.inf) < -_HOPELESS * chance:
                break
        if len(excess) < 2:
            return np.ones(len(rate.means))
        shares = (rate.means * rate.redrawn).clip(SHARES[1] / 2, 0.99)
        for _ in range(2):  # the second pass has a node at the peak
            known = sorted(excess)
            curve = interpolate.PchipInterpolator(known, [excess[each] for each in known])
            slopes = curve(shares.clip(known[0], known[-1])) / (shares * (1 - shares))
            logs = _TEMPER * np.cumsum(slopes * np.gradient(rate.means * rate.redrawn))
            if known[0] < (peak := shares[logs.argmax()]) < known[-1] and len(known) == len(excess):
                visit(peak)
        return special.softmax(logs)


def _interpolate(places: np.ndarray, known: dict[float, np.ndarray]) -> np.ndarray:
    return np.column_stack(
        [np.interp(places, list(known), x) for x in np.transpose([*known.values()])]
    )
