"""The user's analysis of any weighted set of pairs, and each row's influence on it."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from pm_shuffle.permutation.core.likelihood import Likelihood, log_densities
from pm_shuffle.permutation.graph.program import COLUMN
from pm_shuffle.permutation.graph.scorer import Point
from pm_shuffle.permutation.model import optimise
from pm_shuffle.permutation.model.compiled import CompiledModel
from pm_shuffle.permutation.model.objective import Slice, weights_name
from pm_shuffle.permutation.structures import FalseLinks

STEP = 0.05  # of a difference, in standard errors
_MOST_UNITS = 20_000  # sums of rows, whose spread gives a covariance to within 1%


class Pairs(NamedTuple):
    """Layers of pairs. In each, every row has one column and a weight, which may be negative."""

    columns: np.ndarray
    weights: np.ndarray


class Estimate(NamedTuple):
    u: np.ndarray
    influence: np.ndarray  # of each independent unit of the file, and then of the priors
    clean: np.ndarray  # the covariance with right links and a true model

    @property
    def covariance(self) -> np.ndarray:
        return self.influence.T @ self.influence


class Analysis:
    """Parameters are a vector `u`: the distance from the naive fit, in its standard errors.

    The variables that only set the mismatch rate, and those in `held`, stay as in `start`.
    """

    def __init__(self, compiled: CompiledModel, start: Point, held: Collection[str] = ()) -> None:
        [conditional] = compiled.conditionals.values()
        assert conditional.scorer is not None
        assert compiled.analysis is not None
        self.compiled, self.scorer = compiled, conditional.scorer
        self.name, self.structure = conditional.name, conditional.structure
        self.is_weighted = self.name in compiled.unweighted
        self.rate_names = rate_names(compiled)
        names = {value.name for value in compiled.continuous} - self.rate_names - set(held)
        self.slice = compiled.analysis.over(names, start, jacobian=True)
        # Links that are known to be false are still in the file.
        has_places = isinstance(self.structure, FalseLinks)
        linked = self.structure.identity if has_places else self.structure.reference
        self.start, self.layout = {**start, self.name: linked}, self.slice.layout
        self.origin, self.basis, self.is_peak = optimise.climb(
            self.slice.at(self.start), self.layout.pack(start)
        )
        self.size = self.layout.size
        self.tilt = np.zeros(self.size)  # a linear term, for what a maximum leaves out
        self.as_linked = Pairs(linked[None], np.ones((1, self.structure.n)))

    def point(self, u: np.ndarray) -> dict[str, np.ndarray]:
        return self.start | self.layout.unpack(self.origin + self.basis @ u)

    def objective(self, pairs: Pairs) -> optimise.Smooth:
        layers = [each for each in zip(*pairs, strict=True) if each[1].any()]
        layers = layers or [(self.start[self.name], pairs.weights[0])]
        key, count = weights_name(self.name), len(layers)
        return self.along(self.slice, *({self.name: x, key: count * w} for x, w in layers))

    def along(self, objective: Slice, *points: Point) -> optimise.Smooth:
        """The mean of an objective over some points, as a function of `u`."""

        def function(u: np.ndarray) -> tuple[float, np.ndarray]:
            mean = objective.at(*(self.start | dict(each) for each in points))
            value, gradient = mean(self.origin + self.basis @ u)
            return value + self.tilt @ u, gradient @ self.basis + self.tilt

        return function

    def likelihood(self, u: np.ndarray) -> Likelihood:
        """The next call overwrites it."""
        return self.scorer(self.point(u))[0]

    def densities(self, u: np.ndarray, columns: np.ndarray) -> np.ndarray:
        likelihood, rows = self.likelihood(u), self.structure.identity
        found = (log_densities(likelihood, rows, each) for each in columns)
        return np.fromiter(found, (float, len(rows)), len(columns))

    def row_gradients(self, u: np.ndarray, pairs: Pairs, axes: np.ndarray) -> Iterator[np.ndarray]:
        """Each pair's derivative along each column of `axes` in turn."""
        rows = self.structure.identity
        for axis in STEP * axes.T:
            change, below = self.densities(u + axis, pairs.columns), self.likelihood(u - axis)
            with np.errstate(invalid="ignore"):
                for layer, columns in zip(change, pairs.columns, strict=True):  # to spare memory
                    layer -= log_densities(below, rows, columns)
            change[pairs.weights == 0] = 0
            change /= 2 * STEP
            yield change

    def estimate(self, u: np.ndarray, gradients: np.ndarray, jacobian: np.ndarray) -> Estimate:
        """The sandwich, from the units' gradients. Priors and unlinked data are taken as true."""
        priors = self.objective(self.as_linked._replace(weights=0 * self.as_linked.weights))
        bend = -differences(lambda u: priors(u)[1], 0 * u, np.eye(self.size))
        values, vectors = np.linalg.eigh((bend + bend.T) / 2)
        parts = [gradients - gradients.mean(axis=0), (vectors * np.sqrt(values.clip(0))).T]
        inverse = np.linalg.inv(-jacobian)
        return Estimate(u, np.concatenate(parts) @ inverse.T, (inverse + inverse.T) / 2)

    def weighs_rows(self) -> bool:
        """Whether the weights reach all that the pairing affects, as the pairs' densities tell."""
        u, rng = np.zeros(self.size), np.random.default_rng(0)
        weights = rng.random(self.as_linked.weights.shape)
        heavy, light = (
            self.objective(self.as_linked._replace(weights=k * weights)) for k in (2, 1)
        )
        terms = weights * self.densities(u, self.as_linked.columns)
        return bool(abs(heavy(u)[0] - light(u)[0] - terms.sum()) < 1e-5 * (1 + abs(terms).sum()))

    def entries(self, names: Collection[str]) -> np.ndarray:
        """Which entries belong to some variables."""
        return np.array([self.layout.name_of(k) in names for k in range(self.size)])

    def bounded(self) -> np.ndarray:
        """The entries of transformed variables, such as scales."""
        return ~self.entries(self.compiled.scales.graphs)

    def predictors(self) -> np.ndarray:
        chosen = self.entries(predictor_names(self.compiled))
        return chosen if chosen.any() else ~chosen


def predictor_names(compiled: CompiledModel) -> set[str]:
    """The variables that act only through the linked covariates, as slopes do."""
    [scorer] = (each.scorer for each in compiled.conditionals.values() if each.scorer)
    by_column, others = (
        compiled.used_by(x.variable for x in scorer.features if (x.table == COLUMN) == wanted)
        for wanted in (True, False)
    )
    return by_column - others or by_column | others


def differences(
    function: Callable[[np.ndarray], np.ndarray], u: np.ndarray, axes: np.ndarray
) -> np.ndarray:
    """The Jacobian, by differences along the columns of `axes`."""
    along = [(function(u + each) - function(u - each)) / (2 * STEP) for each in STEP * axes.T]
    return np.linalg.solve(axes.T, np.array(along)).T


def unit_numbers(clusters: np.ndarray) -> np.ndarray:
    """The rows' clusters, joined at random if there are more than a covariance needs."""
    numbers = np.unique(clusters, return_inverse=True)[1]
    units = np.random.default_rng(0).permutation(numbers.max() + 1) % _MOST_UNITS
    return units.astype(np.int16)[numbers]


def rate_names(compiled: CompiledModel) -> set[str]:
    """The variables of the pairing's prior, with their own priors' variables."""
    names = set(compiled.in_pairing_priors)
    uses = [compiled.used_by([term]) for term in compiled.other_terms]
    while more := {name for each in uses if each & names for name in each} - names:
        names |= more
    return names
