"""The mismatch rate: its prior, and how far the outcomes may move it.

Real files have some right links that look just like wrong ones. So the share that looks wrong is
the true rate plus a spurious share, and the outcomes bound the rate mostly from above.
"""

from typing import Any

import numpy as np
from scipy import interpolate, optimize, special

from pm_shuffle.permutation.model import optimise
from pm_shuffle.permutation.model_free.analysis import Analysis, differences
from pm_shuffle.permutation.model_free.copula import SHARES, Apparent
from pm_shuffle.permutation.model_free.partners import chances

MOST_REDRAWN = 0.9  # beyond this share, the moment equation is all noise
_REACH, _NODES, _GRID = 8.0, 65, 4000  # prior standard deviations, and points along them
_SPURIOUS = 0.22  # its scale, without a signal
_MISFIT = 0.4  # its growth with the misfit
_FAINT, _USUAL_SHARE = (0.46, 0.56), 0.2  # correlations of the right links, at this share of wrong
_GROSS = 3.0  # a fall in log likelihood


class Rate:
    """Each row's rate, and the prior of their mean along a line through the rate's variables."""

    def __init__(self, analysis: Analysis) -> None:
        assert analysis.compiled.analysis is not None
        self.analysis = analysis
        own = analysis.compiled.analysis.over(analysis.rate_names, analysis.start, jacobian=True)
        self.layout, self.prior = own.layout, own.at(analysis.point(np.zeros(analysis.size)))
        self.is_random = self.layout.size > 0
        self.x, self.root, is_peak = optimise.climb(self.prior, self.layout.pack(analysis.start))
        if not is_peak:
            raise ValueError(
                f"The prior of {sorted(self.layout.places)} must be proper, since outcomes alone "
                "do not identify a mismatch rate. Give it, say, pm.Beta('rate', 1, 4)."
            )
        self._draw_line()

    @property
    def is_invertible(self) -> bool:
        """Whether enough links are right for the moment equation."""
        return self.is_random or self.mean * self.redrawn < MOST_REDRAWN

    def _rates(self, x: np.ndarray) -> np.ndarray:
        point = self.analysis.start | self.layout.unpack(x)
        return self.analysis.structure.rates(self.analysis.scorer(point)[1])  # type: ignore[attr-defined]

    def _draw_line(self) -> None:
        self.rates = self._rates(self.x)
        self.unknown = (self.rates > 0) & (self.rates < 1)
        if not self.unknown.any():
            self.is_random, self.mean, self.redrawn = False, 0.0, 1.0
            return
        self.mean = self.rates[self.unknown].mean()
        redrawn = chances(self.analysis.structure, self.rates).redrawn
        self.redrawn = redrawn[self.unknown].mean() / self.mean  # for each wrong link
        if not self.is_random:
            return

        def mean(x: np.ndarray) -> np.ndarray:
            return self._rates(x)[self.unknown].mean(keepdims=True).clip(1e-12, 1 - 1e-12)

        rise = differences(lambda t: mean(self.x + self.root @ t), 0 * self.x, np.eye(len(self.x)))
        rise = rise[0] / np.linalg.norm(rise)
        self.along, self.across = self.root @ rise, self.root - np.outer(self.root @ rise, rise)
        nodes = np.linspace(-_REACH, _REACH, _NODES)
        points = self.x + np.outer(nodes, self.along)
        found = [(max(self.prior(x)[0], -1e100), special.logit(mean(x)[0])) for x in points]
        self.steps = np.linspace(-_REACH, _REACH, _GRID)
        self.logs, odds = interpolate.PchipInterpolator(nodes, found)(self.steps).T
        self.means = special.expit(odds)

    def with_mean(self, mean: float) -> np.ndarray:
        """The rates with all their odds scaled alike."""
        odds, counts = np.unique(special.logit(self.rates[self.unknown]), return_counts=True)
        if not len(odds) or mean == 0:
            return np.where(self.unknown, 0.0, self.rates)
        shift = optimize.brentq(
            lambda shift: np.average(special.expit(odds + shift), weights=counts) - mean, -80, 80
        )
        return special.expit(special.logit(self.rates) + shift)

    def learn_differences(self, log_ratios: np.ndarray) -> None:
        """Let the outcomes say which rows have the higher rates, given each link's evidence."""
        centre, rows = self.x, self.unknown

        def odds(t: np.ndarray) -> np.ndarray:
            return special.logit(self._rates(centre + self.root @ t)[rows].clip(1e-12, 1 - 1e-12))

        slopes, first = differences(odds, 0 * centre, np.eye(len(centre))), odds(0 * centre)

        def function(t: np.ndarray) -> tuple[float, np.ndarray]:
            (value, gradient), own = self.prior(centre + self.root @ t), first + slopes @ t
            value += (np.logaddexp(log_ratios[rows], own) - np.logaddexp(0, own)).sum()
            excess = special.expit(own - log_ratios[rows]) - special.expit(own)
            return value, gradient @ self.root + excess @ slopes

        t, root, _ = optimise.climb(function, 0 * centre)
        # The mean rate is judged apart, so the line must still reach as far as its prior does.
        self.x, prior_root, self.root = centre + self.root @ t, self.root, self.root @ root
        self._draw_line()
        across, stretch = (
            self.across,
            1 / np.linalg.norm(optimise.coordinates(prior_root, self.along)),
        )
        self.root = self.root * stretch
        self._draw_line()
        self.across = across

    def apparently(self, values: np.ndarray) -> np.ndarray:
        """From values along SHARES to values along `means`."""
        return np.interp(self.means * self.redrawn, SHARES, values)

    def bounded_by(self, apparent: Apparent, misfit: float = 0.0) -> np.ndarray:
        """The posterior of `means`, with the spurious share summed out.

        The fainter the signal, the more the outcomes count only against rates above theirs. Binary
        ones have just the link function's shape to go by, so only a gross gap counts.
        """
        best_above = np.maximum.accumulate(apparent.logs[::-1])[::-1] - apparent.logs.max()
        bound = np.exp(np.minimum(best_above + _GROSS * apparent.is_binary, 0))
        faint, both = self.faintness(apparent), (bound, _joint(apparent, misfit).sum(axis=1))
        return np.dot([faint, 1 - faint], [self.posterior(self.apparently(each)) for each in both])

    def faintness(self, apparent: Apparent) -> float:
        """From 0, where the ranks tell wrong links from right ones, to 1."""
        correlation = np.interp(_USUAL_SHARE, SHARES, apparent.correlations)
        return 1.0 if apparent.is_binary else float(np.interp(correlation, _FAINT, [1, 0]))

    def draw_spurious(
        self, apparent: Apparent, misfit: float, means: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """For each true rate, a draw of how much higher it looks."""
        true = np.searchsorted(SHARES, means * self.redrawn).clip(max=len(SHARES) - 1)
        sums = _joint(apparent, misfit).cumsum(axis=1)[true]
        seen = (sums < rng.random((len(means), 1)) * sums[:, -1:]).sum(axis=1)
        return (SHARES[seen] - SHARES[true]).clip(0) / self.redrawn

    def posterior(self, likelihood: np.ndarray) -> np.ndarray:
        logs = self.logs + np.log(likelihood + 1e-300)
        return special.softmax(np.where(self.means * self.redrawn < MOST_REDRAWN, logs, -np.inf))

    def quantiles(self, posterior: np.ndarray, levels: Any) -> tuple[np.ndarray, np.ndarray]:
        """Of the mean rate, and of the step along the line."""
        steps = np.interp(levels, posterior.cumsum() - posterior / 2, self.steps)
        return np.interp(steps, self.steps, self.means), steps


def _joint(apparent: Apparent, misfit: float) -> np.ndarray:
    """For each true share, the chance of each apparent one times its likelihood.

    The spurious share is half-normal. It is larger where right and wrong links overlap more, and
    where the outcome model finds a `misfit` share of links wrong beyond the copula's.
    """
    scale = _SPURIOUS * (1 - apparent.correlations**2) ** 2 + _MISFIT * misfit
    spurious = SHARES - SHARES[:, None]
    chance = np.exp(-((spurious / scale) ** 2) / 2) * (spurious >= 0)
    return chance / chance.sum(axis=1)[:, None] * np.exp(apparent.logs - apparent.logs.max())


def has_rate(analysis: Analysis) -> bool:
    return hasattr(analysis.structure, "rates")
