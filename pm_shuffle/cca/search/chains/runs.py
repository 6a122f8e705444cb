"""Finished chains, weighed against each other by the posterior mass that they found."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pm_shuffle.cca.search.chains.chain import Chain, Round
from pm_shuffle.cca.search.chains.starts import Start

# Chains share a mode if no loading differs by more.
_SAME_MODE = 0.08
# A log mass has at least this error, and this much for each unit of variance in the graph.
_MASS_ERROR, _ERROR_BY_DOUBT = 2.0, 0.6
_HOPELESS, _LEAST_WEIGHT = 20.0, 0.05


class Run(NamedTuple):
    """A start, its chain, and the mean of its kept rounds."""

    start: Start
    chain: Chain
    mean: Round

    @property
    def probabilities(self) -> np.ndarray:
        """Those of the edges, and of the loadings."""
        return np.append(self.mean.probability, self.mean.loading_probability)

    def agrees(self, other: "Run") -> bool:
        """Tell whether two runs found one mode."""
        mine, theirs = self.mean.loadings, other.mean.loadings
        return mine.shape == theirs.shape and np.abs(mine - theirs).max() < _SAME_MODE


def mean_round(rounds: list[Round]) -> Round:
    """Average some rounds, and keep all their draws."""
    *fields, draws = zip(*rounds, strict=True)
    return Round._make([*(np.mean(each, axis=0) for each in fields), np.concatenate(draws)])


@dataclass(frozen=True)
class Runs:
    """Some runs, the greatest mass first."""

    ranked: tuple[Run, ...] = ()

    def plus(self, run: Run) -> "Runs":
        """Return these runs and another."""
        return Runs(tuple(sorted([*self.ranked, run], key=lambda run: -run.mean.log_mass)))

    @cached_property
    def gaps(self) -> np.ndarray:
        """Each run's distance from the greatest log mass."""
        return np.array([self.ranked[0].mean.log_mass - run.mean.log_mass for run in self.ranked])

    @cached_property
    def weights(self) -> np.ndarray:
        """Each run's weight, up to 1. Masses that differ by less than their error count alike."""
        doubt = np.median([run.probabilities @ (1 - run.probabilities) for run in self.ranked])
        return np.exp(-((self.gaps / max(_MASS_ERROR, _ERROR_BY_DOUBT * doubt) / 2) ** 2))

    @cached_property
    def central(self) -> Run:
        """The run nearest to all the others, by weight. The greatest mass would be mere luck."""
        n_factors = min(run.mean.loadings.shape[1] for run in self.ranked)
        loadings = np.array([run.mean.loadings[:, :n_factors].ravel() for run in self.ranked])
        cost = np.linalg.norm(loadings[:, None] - loadings, axis=2) @ self.weights
        return self.ranked[np.argmin(np.where(self.weights > 0.1, cost, np.inf))]

    @property
    def starts(self) -> list[Start]:
        """The starts that have not proved hopeless, the best first."""
        hopeful = self.ranked[: np.searchsorted(self.gaps, _HOPELESS)]
        return list({id(run.start): run.start for run in hopeful}.values())

    @property
    def alike(self) -> list[Run]:
        """The central run, and those of any weight that found its mode."""
        pairs = zip(self.ranked, self.weights, strict=True)
        return [run for run, weight in pairs if run.agrees(self.central) and weight > 0.02]

    @property
    def has_rival(self) -> bool:
        """Whether another mode fits about as well as the central one."""
        return self.weights @ [not run.agrees(self.central) for run in self.ranked] > 0.1

    @property
    def is_confirmed(self) -> bool:
        """Whether a second run found the best mode, or others as good, as the errors allow for."""
        best, *rest = self.ranked
        return any(run.agrees(best) for run in rest) or bool(self.weights[1:].sum() > 0.75)

    @property
    def is_alone(self) -> bool:
        """Whether every run but the hopeless found the best mode."""
        pairs = zip(self.ranked, self.gaps, strict=True)
        return all(run.agrees(self.ranked[0]) or gap > _HOPELESS for run, gap in pairs)

    def draws(self) -> tuple[np.ndarray, np.ndarray]:
        """Return all runs' draws in the central one's shape, and their weights."""
        n_draws, n_rows, n_factors = self.central.mean.draws.shape
        padded = [np.pad(run.mean.draws, [(0, 0), (0, 1), (0, 1)]) for run in self.ranked]
        draws = np.concatenate([each[:, :n_rows, :n_factors] for each in padded])
        # Where the model is false, a modest gap in mass does not rule a mode out.
        least = _LEAST_WEIGHT * self.central.chain.errors.is_rough * (self.gaps < _HOPELESS)
        return draws, np.repeat(np.maximum(self.weights, least), n_draws)
