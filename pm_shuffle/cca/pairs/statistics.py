"""Thresholds and polychoric correlations, with each row's influence on them."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import block_diag
from scipy.special import ndtr, ndtri

from pm_shuffle.backend.jit import jit
from pm_shuffle.cca.data.answers import declared_codes
from pm_shuffle.cca.data.rows import read_rows
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.laws import pair_grids
from pm_shuffle.cca.laws.pair_grids import SMALLEST_CELL, cells, corners, make_links, pair_cdfs
from pm_shuffle.cca.pairs.level_order import check_level_order
from pm_shuffle.cca.pairs.tables import PairTables, check_graph_size

_NONE = partial(np.empty, 0)


@dataclass(frozen=True)
class PairStatistics:
    """What the pair tables say on the scale of standard normal responses.

    Each correlation maximises its table's log likelihood plus ½ log(1 − ρ²), which keeps it
    inside (−1, 1) when a cell is empty. An estimate's error is, to first order, the weighted
    sum over rows of its influence.

    Attributes
    ----------
    thresholds : ndarray, shape (items, K − 1)
        Padded with ``inf``.
    correlation, variance : ndarray, shape (pairs,)
        A pair that cannot be tested has the variance ``inf``.
    information : ndarray, shape (pairs,)
        The curvature of each pair's objective.
    influence : ndarray, shape (pairs, K + 1, K + 1)
        By the row's two answers, where the last index is "no answer".
    threshold_influence : ndarray, shape (items, K − 1, K + 1)
    unseen_variance : ndarray, shape (pairs,)
        The part of ``variance`` that is due to empty cells, which no row can show.
    expected_influence : ndarray, shape (pairs, K, K)
        Summed against a model's cell probabilities, gives the correlation that the model
        would show, less the one observed.
    """

    tables: PairTables
    thresholds: np.ndarray
    correlation: np.ndarray
    variance: np.ndarray
    information: np.ndarray
    expected_influence: np.ndarray
    influence: np.ndarray = field(default_factory=_NONE)
    threshold_influence: np.ndarray = field(default_factory=_NONE)
    unseen_variance: np.ndarray = field(default_factory=_NONE)

    @classmethod
    def read(cls, data: Any, graph: ItemGraph, **options: Any) -> "PairStatistics":
        """Estimate from `read_tables`."""
        return cls.estimate(read_tables(data, graph, **options)).allowing_for_blanks(graph)

    @classmethod
    def estimate(cls, tables: PairTables) -> "PairStatistics":
        """Estimate thresholds from the margins, then each pair's correlation."""
        thresholds, on_threshold = _estimate_thresholds(tables)
        return cls._around(
            tables, thresholds, on_threshold, _estimate_correlations(tables, thresholds)
        )

    def conventional(self) -> "PairStatistics":
        """Return the statistics with Muthén's (1984) variances, on which fit indices rest.

        They take the curvature from the rows' squared scores, and are too small on real answers.
        """
        estimates = self.thresholds, self.threshold_influence, self.correlation
        return self._around(self.tables, *estimates, from_scores=True)

    @classmethod
    def _around(
        cls,
        tables: PairTables,
        thresholds: np.ndarray,
        on_threshold: np.ndarray,
        correlation: np.ndarray,
        from_scores: bool = False,
    ) -> "PairStatistics":
        normal = NormalPairs(tables, thresholds, correlation)
        grids, mass, n_joint = normal.grids, normal.mass, tables.joint.sum((1, 2), keepdims=True)
        is_fine = tables.rows.encoding.is_continuous[np.array(tables.pairs)].any(axis=0)
        if from_scores:
            # That convention is for ordinal items. In a fine table it only adds noise.
            n_joint = np.where(is_fine[:, None, None], n_joint, tables.joint / mass)
        information = (n_joint * mass * normal.cell_slopes**2).sum(axis=(1, 2)) + _bend(correlation)
        score = normal.cell_slopes / information[:, None, None]

        # An answer also moves its item's thresholds, and through them the correlation.
        first, second = tables.pairs
        weights = corners(n_joint * score)
        by_first = (weights * grids[:, pair_grids.CUT_1]).sum(axis=2)[:, 1:-1]
        by_second = (weights * grids[:, pair_grids.CUT_2]).sum(axis=1)[:, 1:-1]
        via_first = np.einsum("pk,pky->py", by_first, on_threshold[first])[:, :, None]
        via_second = np.einsum("pk,pky->py", by_second, on_threshold[second])[:, None, :]
        influence = np.pad(score, [(0, 0), (0, 1), (0, 1)]) - via_first - via_second
        n_answers = tables.margins.sum(axis=1)[:, None, None]
        expected = n_joint * score - n_answers[first] * via_first[:, :-1]
        expected -= n_answers[second] * via_second[:, :, :-1]
        influence[~tables.testable] = expected[~tables.testable] = 0

        unseen = (n_joint * mass * (tables.joint == 0) * influence[:, :-1, :-1] ** 2).sum((1, 2))
        # A fine table has empty cells all over, and its rows show their influence well enough.
        unseen[is_fine] = 0
        variance = (tables.squares * influence**2).sum(axis=(1, 2)) + unseen
        variance[~tables.testable] = np.inf
        influences = expected, influence, on_threshold, unseen
        return cls(tables, thresholds, correlation, variance, information, *influences)

    def allowing_for_blanks(self, graph: ItemGraph) -> "PairStatistics":
        """Return statistics that are right whenever blanks are missing at random."""
        # They start from a fit, which is made of these statistics.
        from pm_shuffle.cca.pairs.blanks.estimate import allow_for_blanks

        return allow_for_blanks(self, graph)

    def composite(self) -> "PairStatistics":
        """Return the statistics with the variances by which a composite likelihood weights them."""
        return replace(self, variance=np.where(self.tables.testable, 1 / self.information, np.inf))

    def variance_against(self, null: np.ndarray) -> np.ndarray:
        """Return variances under which each pair's z² against ``null`` is its likelihood ratio.

        A correlation that is too large by chance also looks too precise. With few rows, tests
        that use the plain variance reject far too often.
        """
        # The ratio is 0 / 0 at no distance, so stay a tenth of a standard error away.
        gap = null - self.correlation
        least = 0.1 * np.minimum(self.information**-0.5, 1 - np.abs(self.correlation))
        best, at_null, below, above = (
            NormalPairs(self.tables, self.thresholds, rho).loglik() + np.log1p(-(rho**2)) / 2
            for rho in (self.correlation, null, self.correlation - least, self.correlation + least)
        )
        far = np.abs(gap) > least
        curvature = (2 * best - below - above) / least**2
        secant = np.where(far, 2 * (best - at_null) / np.where(far, gap, 1) ** 2, curvature)
        return self.variance * np.clip(curvature / np.maximum(secant, 1e-12), 0.5, 100)

    def sandwich(self, projection: Any, bread: np.ndarray) -> np.ndarray:
        """Return the covariance of the finite thresholds, then of some estimates.

        Those are ``bread @ projection @ correlation``, where ``projection``, dense or sparse,
        has a column for each pair. This takes one more pass over the rows.
        """
        tables = self.tables
        item, level = np.nonzero(np.isfinite(self.thresholds))
        on_threshold = self.threshold_influence[item, level]
        summand = partial(_outer_products, self.influence, on_threshold, item, projection)
        result = tables.rows.total(summand, len(self.correlation)) * tables.weight_scale**2

        # Empty cells and empty levels have an influence that no row shows.
        scaled = projection * np.sqrt(self.unseen_variance)
        result[len(item) :, len(item) :] += scaled @ scaled.T
        unseen = on_threshold[:, :-1] * np.sqrt(tables.smoothed_margins - tables.margins)[item]
        result[: len(item), : len(item)] += (unseen @ unseen.T) * (item[:, None] == item)
        bread = block_diag(np.eye(len(item)), bread)
        return bread @ result @ bread.T


@dataclass(frozen=True, kw_only=True)
class JointStatistics(PairStatistics):
    """Statistics of whole rows, with completed tables, and a covariance in place of influences.

    Each correlation is linear in the rows' scores. So it is unbiased and its variance holds at any
    distance, but among very few rows it can lie beyond ±1.

    Attributes
    ----------
    covariance : ndarray
        Of the finite thresholds, and then the testable pairs' correlations.
    """

    covariance: np.ndarray

    def composite(self) -> "JointStatistics":
        """Return the same statistics, whose variances are already a likelihood's."""
        return self

    def variance_against(self, null: np.ndarray) -> np.ndarray:
        """Return the plain variances."""
        return self.variance

    def conventional(self) -> PairStatistics:
        """Return the same statistics: whole rows have no other convention."""
        return self

    def sandwich(self, projection: Any, bread: np.ndarray) -> np.ndarray:
        """Return the covariance of the finite thresholds, then of some estimates."""
        own = np.eye(np.isfinite(self.thresholds).sum())
        both = block_diag(own, bread @ projection[:, np.flatnonzero(self.tables.testable)])
        return both @ self.covariance @ both.T


class NormalPairs:
    """Some pairs' tables under standard normal responses with the correlations ``rho``."""

    def __init__(
        self, tables: PairTables, thresholds: np.ndarray, rho: np.ndarray, pairs: Any = slice(None)
    ) -> None:
        none = np.zeros(len(thresholds))
        links = make_links(tables.pairs[0][pairs], tables.pairs[1][pairs], none, none)
        self.grids = pair_cdfs(links, np.zeros(len(links)), rho, none, thresholds)
        self.mass = np.maximum(cells(self.grids[:, pair_grids.VALUE]), 0) + SMALLEST_CELL
        self.cell_slopes = cells(self.grids[:, pair_grids.DEPENDENCE]) / self.mass
        self.counts = tables.joint[pairs]

    def loglik(self) -> np.ndarray:
        """Return each table's log likelihood."""
        return (self.counts * np.log(self.mass)).sum(axis=(1, 2))

    def expand(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the slope of `loglik` in ``rho``, and its expected information."""
        each = (self.mass * self.cell_slopes**2).sum(axis=(1, 2))
        return (self.counts * self.cell_slopes).sum(axis=(1, 2)), self.counts.sum((1, 2)) * each


def read_tables(data: Any, graph: ItemGraph, **options: Any) -> PairTables:
    """Count a table with the options of `read_rows`, and check its items."""
    check_graph_size(graph)
    options |= declared_codes(data, graph, options.get("levels"), options.get("missing"))
    tables = PairTables.count(read_rows(data, graph.items, **options))
    tables.check_items()
    check_level_order(tables, graph.item_factor)
    return tables


def level_shares(thresholds: np.ndarray) -> np.ndarray:
    """Return the share of each item's answers at each level."""
    return np.diff(ndtr(thresholds), prepend=0, append=1)


def ideal_statistics(tables: PairTables, thresholds: np.ndarray, rho: np.ndarray) -> PairStatistics:
    """Return the statistics of very many complete rows, with the ``information`` of one.

    They tell what correlation a Frank edge would show where no table was counted.
    """
    many = 1e9
    joint = many * NormalPairs(tables, thresholds, rho).mass
    margins = many * level_shares(thresholds)
    ideal = PairStatistics.estimate(replace(tables.completed(joint), margins=margins))
    return replace(ideal, information=ideal.information / many)


def _bend(rho: np.ndarray) -> np.ndarray:
    return (1 + rho**2) / (1 - rho**2) ** 2


def _estimate_thresholds(tables: PairTables) -> tuple[np.ndarray, np.ndarray]:
    running = tables.smoothed_margins.cumsum(axis=1)
    total = running[:, -1:]
    thresholds = ndtri(running[:, :-1] / total)
    levels = np.arange(running.shape[1])
    centred = (levels <= levels[:-1, None]) - ndtr(thresholds)[:, :, None]
    density = np.exp(-(thresholds**2) / 2) / np.sqrt(2 * np.pi)
    influence = centred / np.where(density > 0, density * total, np.inf)[:, :, None]
    return thresholds, np.pad(influence, [(0, 0), (0, 0), (0, 1)])


def _estimate_correlations(tables: PairTables, thresholds: np.ndarray) -> np.ndarray:
    """Find the root of each pair's score: secant steps, inside a bracket that shrinks."""
    rho, previous, previous_score = np.zeros((3, len(tables.counts)))
    low, high = np.full_like(rho, -1.0), np.full_like(rho, 1.0)
    active = np.flatnonzero(tables.testable)
    for iteration in range(100):
        at = rho[active]
        score, bend = NormalPairs(tables, thresholds, at, active).expand()
        score, bend = score - at / (1 - at**2), bend + _bend(at)
        if iteration:
            secant = (previous_score[active] - score) / (at - previous[active])
            bend = np.where(secant > 0, secant, bend)
        previous[active], previous_score[active] = at, score
        low[active] = np.where(score > 0, at, low[active])
        high[active] = np.where(score < 0, at, high[active])
        # A long step could land where the cells underflow and the score says nothing.
        room = np.where(score > 0, high[active] - at, at - low[active])
        step = np.sign(score) * np.minimum(np.abs(score) / bend, 0.7 * room)
        rho[active] = at + step
        active = active[np.abs(step) > 1e-10]
        if not len(active):
            break
    return rho


@jit
def _look_up(influence: np.ndarray, columns: np.ndarray) -> np.ndarray:
    n_items, n_rows = columns.shape
    values = np.empty((len(influence), n_rows))
    pair = 0
    for first in range(n_items):
        for second in range(first + 1, n_items):
            for row in range(n_rows):
                values[pair, row] = influence[pair, columns[first, row], columns[second, row]]
            pair += 1
    return values


def _outer_products(
    influence: np.ndarray,
    on_threshold: np.ndarray,
    item: np.ndarray,
    projection: Any,
    codes: np.ndarray,
    weight: np.ndarray,
    square: np.ndarray,
) -> np.ndarray:
    columns = np.ascontiguousarray(codes.T % influence.shape[1], dtype=np.uint8)
    of_thresholds = np.take_along_axis(on_threshold, columns[item], axis=1)
    values = np.vstack([of_thresholds, projection @ _look_up(influence, columns)])
    values *= np.sqrt(square)
    return values @ values.T
