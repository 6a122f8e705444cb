"""Each prior's scores, with its normaliser and its forward draws."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csgraph
from scipy.special import expit, gammaln

from pm_shuffle.backend.jit import jit
from pm_shuffle.permutation.core import assignment
from pm_shuffle.permutation.core.kernels import new_stream
from pm_shuffle.permutation.core.scores import Scores, pair_scores
from pm_shuffle.permutation.moves.forward import prior_chain
from pm_shuffle.permutation.moves.stand_ins import FalseLinkSweeper, Pool, StandInSweeper
from pm_shuffle.permutation.moves.sweep import Sweeper, move_names
from pm_shuffle.permutation.sums import hamming, subsets, transfer, weighted_hamming

_MOST_ROWS_FOR_MODE = 20_000


class Normaliser(NamedTuple):
    """log Z = kernel(gamma, *arrays)[0] + offset, and its gradient is the second result."""

    kernel: Callable[..., tuple[np.ndarray, np.ndarray]] | None
    arrays: tuple[np.ndarray, ...] = ()
    offset: float = 0.0


class Squares(NamedTuple):
    """Blocks of one shape, as square score matrices. Rows numbered −1 are padding."""

    rows: np.ndarray
    columns: np.ndarray
    scores: np.ndarray


def make_scores(
    block: np.ndarray,
    *,
    inside: float,
    outside: float,
    table: sparse.csr_array | None = None,
    band: np.ndarray | None = None,
    level: np.ndarray | None = None,
    unmatched: int = -1,
) -> Scores:
    """`block` numbers the blocks from 0, and `band` is indexed by distance."""
    indptr, indices, values = np.empty(0), np.empty(0), np.empty(0)
    if table is not None:
        indptr, indices, values = table.indptr, table.indices, table.data
    elif band is not None:
        values = np.concatenate([band[:0:-1], band])
    return Scores(
        indptr.astype(np.int64),
        indices.astype(np.int32),
        values.astype(float),
        -1 if band is None else len(band) - 1,
        block.astype(np.int32),
        np.argsort(block, kind="stable").astype(np.int32),
        np.concatenate([[0], np.cumsum(np.bincount(block))]),
        float(inside),
        float(outside),
        np.zeros(len(block), np.int32) if level is None else level.astype(np.int32),
        int(unmatched),
    )


class Structure:
    """A prior's scores and one allowed pairing.

    Blocks of up to 16 rows are summed and drawn exactly. Subclasses know better ways.
    """

    # From a linker's table: the fingerprints of both files' ids, and whether the user ordered them.
    fingerprints: tuple[int, ...] = ()
    in_own_order = True
    pool: Pool | None = None  # the stand-ins, if rows without a partner take them

    def __init__(self, scores: Scores, reference: np.ndarray) -> None:
        self.scores, self.reference = scores, reference.astype(np.int32)
        self.n = len(reference)
        self.columns = self.n if scores.unmatched < 0 else scores.unmatched + 1
        self.no_partner = scores.unmatched  # what `partners` gives such a row; −1 in a permutation

    def __repr__(self) -> str:
        return f"{type(self).__name__}(n={self.n})"

    @cached_property
    def identity(self) -> np.ndarray:
        return np.arange(self.n, dtype=np.int32)

    def partners(self, pairing: np.ndarray) -> np.ndarray:
        """The pairing with `no_partner` in place of each stand-in."""
        return pairing

    def sweeper(self, moves: str | Sequence[str] = "informed") -> Sweeper:
        return Sweeper(self.scores, move_names(moves, self.scores))

    @cached_property
    def parts(self) -> tuple[np.ndarray, np.ndarray]:
        """Labels of the rows and columns, such that no allowed pair joins two labels."""
        hard = self.scores.outside == -np.inf
        rows = self.scores.block if hard else np.zeros(self.n, np.int32)
        columns = np.empty_like(rows)
        columns[self.reference] = rows
        return rows, columns

    @cached_property
    def part_sizes(self) -> np.ndarray:
        """The order of each part's square."""
        return np.bincount(self.parts[0])

    def squares(self, most_rows: int = subsets.MOST_ROWS) -> Iterator[Squares]:
        for rows, columns in self._small_parts(most_rows):
            yield Squares(rows, columns, self._cross(rows, columns))

    def _small_parts(self, most_rows: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The rows and columns of all the parts of each shape."""
        count = len(self.part_sizes)
        shapes = np.stack([np.bincount(x, minlength=count)[:count] for x in self.parts], axis=1)
        starts = np.cumsum(shapes, axis=0) - shapes
        orders = [np.argsort(labels, kind="stable") for labels in self.parts]
        for shape in np.unique(shapes[self.part_sizes <= most_rows], axis=0):
            first = starts[(shapes == shape).all(axis=1)]
            yield (
                orders[0][first[:, :1] + np.arange(shape[0])],
                orders[1][first[:, 1:] + np.arange(shape[1])],
            )

    def _cross(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        rows, columns = np.broadcast_arrays(rows[:, :, None], columns[:, None, :])
        return pair_scores(self.scores, rows.flatten(), columns.flatten()).reshape(rows.shape)

    @cached_property
    def _packed(self) -> tuple[np.ndarray, ...]:
        """The squares' rows, columns, scores and orders, each laid end to end."""
        squares = list(self.squares())
        return (
            np.concatenate([np.empty(0, int), *(s.rows.ravel() for s in squares)]),
            np.concatenate([np.empty(0, int), *(s.columns.ravel() for s in squares)]),
            np.concatenate([np.empty(0), *(s.scores.ravel() for s in squares)]),
            np.array([s.rows.shape[1] for s in squares for _ in s.rows], int),
        )

    @property
    def why_inexact(self) -> str | None:
        """Why the normaliser is unknown, if it is."""
        if (size := self.part_sizes.max()) <= subsets.MOST_ROWS:
            return None
        return (
            f"its allowed pairs connect {size} rows, and sums are exact up to {subsets.MOST_ROWS}"
        )

    @cached_property
    def normaliser(self) -> Normaliser:
        """Where it is inexact, it covers the small parts alone."""
        packed, sizes = self._packed[2:]
        return Normaliser(subsets.log_normaliser if len(sizes) else None, (packed, sizes))

    def draw(self, rng: np.random.Generator, gamma: np.ndarray, count: int) -> np.ndarray:
        drawn = np.empty((count, self.n), np.int32)
        if self.why_inexact:
            drawn[:] = prior_chain(self.scores, self.partners(self.reference), gamma, rng, count)
        rows, columns, packed, sizes = self._packed
        if len(sizes):
            places = subsets.draw(new_stream(rng), gamma[0], packed, sizes, count)
            drawn[:, rows[rows >= 0]] = columns[places[:, rows >= 0]]
        return drawn


class Hamming(Structure):
    """Gamma has an entry for each level: a set of whole blocks of one size, or else one row."""

    def __init__(self, block: np.ndarray, level: np.ndarray | None) -> None:
        self.by_row = level is None
        level = np.arange(len(block)) if level is None else level
        scores = make_scores(block, band=np.zeros(1), inside=-1, outside=-np.inf, level=level)
        super().__init__(scores, np.arange(len(block)))
        self.level_sizes = np.zeros(level.max() + 1, int)
        self.level_sizes[level] = self.part_sizes[block]

    why_inexact = None

    @cached_property
    def normaliser(self) -> Normaliser:
        if self.by_row:
            arrays = (self.scores.members, self.scores.starts)
            return Normaliser(weighted_hamming.log_normaliser, arrays)
        counts = np.bincount(self.scores.level) // self.level_sizes
        return Normaliser(hamming.log_normaliser, (self.level_sizes, counts))

    def rates(self, gamma: np.ndarray) -> np.ndarray:
        """Each row's prior probability of being displaced."""
        kernel, arrays, _ = self.normaliser
        assert kernel is not None
        displaced = -kernel(np.array(gamma, float), *arrays)[1]  # the mean count in each level
        return (displaced / np.bincount(self.scores.level))[self.scores.level]

    def draw(self, rng: np.random.Generator, gamma: np.ndarray, count: int) -> np.ndarray:
        scores = self.scores
        return weighted_hamming.draw(
            new_stream(rng), gamma[scores.level], scores.members, scores.starts, count
        )


class HardBlocks(Structure):
    def __init__(self, block: np.ndarray) -> None:
        super().__init__(make_scores(block, inside=0, outside=-np.inf), np.arange(len(block)))

    why_inexact = None

    @cached_property
    def normaliser(self) -> Normaliser:
        return Normaliser(None, offset=gammaln(self.part_sizes + 1).sum())

    def draw(self, rng: np.random.Generator, gamma: np.ndarray, count: int) -> np.ndarray:
        drawn = np.empty((count, self.n), np.int32)
        drawn[:, self.scores.members] = _shuffle_runs(
            rng.random((count, self.n)), self.scores.members, self.scores.starts
        )
        return drawn


@jit
def _shuffle_runs(uniforms: np.ndarray, members: np.ndarray, starts: np.ndarray) -> np.ndarray:
    shuffled = np.empty(uniforms.shape, np.int32)
    for t in range(len(uniforms)):
        for run in range(len(starts) - 1):
            for k in range(starts[run], starts[run + 1]):
                other = starts[run] + int(uniforms[t, k] * (k + 1 - starts[run]))
                shuffled[t, k] = shuffled[t, other]
                shuffled[t, other] = members[k]
    return shuffled


class NarrowBand(Structure):
    why_inexact = None

    @cached_property
    def normaliser(self) -> Normaliser:
        table = transfer.successors(self.scores.width)
        return Normaliser(transfer.log_normaliser, (self.scores.values, table, np.array([self.n])))

    def draw(self, rng: np.random.Generator, gamma: np.ndarray, count: int) -> np.ndarray:
        band, table, _ = self.normaliser.arrays
        return transfer.draw(new_stream(rng), gamma[0], band, table, self.n, count)


class PartialMatching(Structure):
    """The table gains a last column, with score 0, that every row may take."""

    def __init__(self, table: sparse.csr_array) -> None:
        n, m = table.shape
        table = assignment.keep_entries(table, table.data > -np.inf)
        self.parts = assignment.components(table)
        reference = assignment.good_partial(table)
        none = sparse.csr_array((np.zeros(n), np.zeros(n, np.int32), np.arange(n + 1)))
        table = sparse.hstack([table, none], format="csr")
        scores = make_scores(
            self.parts[0], table=table, inside=-np.inf, outside=-np.inf, unmatched=m
        )
        super().__init__(scores, np.where(reference < 0, m, reference))

    @cached_property
    def part_sizes(self) -> np.ndarray:
        return np.bincount(np.concatenate(self.parts))[: self.parts[0].max() + 1]

    def squares(self, most_rows: int = subsets.MOST_ROWS) -> Iterator[Squares]:
        """Each row gets a copy of the unmatched column, and padding rows take what is left."""
        for rows, columns in self._small_parts(most_rows):
            height, width = rows.shape[1], columns.shape[1]
            scores = np.zeros((len(rows), height + width, height + width))
            scores[:, :height, :width] = self._cross(rows, columns)
            scores[:, :height, width:] = np.where(np.eye(height), 0, -np.inf)
            yield Squares(
                np.pad(rows, [(0, 0), (0, width)], constant_values=-1),
                np.pad(columns, [(0, 0), (0, height)], constant_values=self.scores.unmatched),
                scores,
            )

    @cached_property
    def normaliser(self) -> Normaliser:
        orders = sum(gammaln((s.rows < 0).sum(axis=1) + 1).sum() for s in self.squares())
        return super().normaliser._replace(offset=-orders)


class StandInMatching(PartialMatching):
    """An unmatched row takes a random column j as a stand-in, and has the value j − m."""

    pool: Pool

    def __init__(self, table: sparse.csr_array) -> None:
        super().__init__(table)
        n, m = table.shape
        self.columns = m
        self.reference = np.where(self.reference < m, self.reference, self.identity % m - m)
        everyone = np.arange(m, dtype=np.int32)
        self.pool = Pool(everyone, np.zeros(m, int), np.zeros(n, int), np.full(n, m), False)

    def partners(self, pairing: np.ndarray) -> np.ndarray:
        return np.where(pairing < 0, self.no_partner, pairing)

    def sweeper(self, moves: str | Sequence[str] = "informed") -> Sweeper:
        return StandInSweeper(self.scores, move_names(moves, self.scores), self.pool)

    def draw(self, rng: np.random.Generator, gamma: np.ndarray, count: int) -> np.ndarray:
        drawn, m = super().draw(rng, gamma, count), self.columns
        return np.where(drawn < m, drawn, rng.integers(-m, 0, drawn.shape, dtype=np.int32))


class FalseLinks(Structure):
    """Each row keeps its own column, or else takes another of its block as a stand-in.

    Gamma is the log odds of a right link, by level. `known` is −inf for a row that is surely
    right, +inf for one that is surely false, and otherwise 0. `scores` gives blocks and levels
    alone: this is no prior on permutations.
    """

    pool: Pool
    why_inexact = None

    def __init__(self, block: np.ndarray, level: np.ndarray, known: np.ndarray) -> None:
        scores = make_scores(block, band=np.zeros(1), inside=-1, outside=-np.inf, level=level)
        first, size = scores.starts[block], np.diff(scores.starts)[block]
        following = scores.members[first + (np.argsort(scores.members) - first + 1) % size]
        super().__init__(scores, np.where(known > 0, following, np.arange(len(block))))
        self.known, self.no_partner = known, self.n
        self.pool = Pool(scores.members, scores.block, first, size, True)

    def rates(self, gamma: np.ndarray) -> np.ndarray:
        """Each row's prior probability of being false."""
        return expit(self.known - gamma[self.scores.level])

    def partners(self, pairing: np.ndarray) -> np.ndarray:
        return np.where(pairing == self.identity, pairing, self.no_partner)

    def sweeper(self, moves: str | Sequence[str] = "informed") -> Sweeper:
        if moves != "informed":
            raise ValueError(f'For FalseLinks, `moves` must be "informed"; got {moves}.')
        return FalseLinkSweeper(self.scores, self.pool, self.known)

    def draw(self, rng: np.random.Generator, gamma: np.ndarray, count: int) -> np.ndarray:
        false = rng.random((count, self.n)) < self.rates(gamma)
        return np.where(false, self.pool.draw(rng, self.identity, count), self.identity)


def from_blocks(block: np.ndarray, outside: float) -> Structure:
    if outside == -np.inf:
        return HardBlocks(block)
    return Structure(make_scores(block, inside=1, outside=outside), np.arange(len(block)))


def from_band(n: int, band: np.ndarray, outside: float) -> Structure:
    band = band[:n]
    scores = make_scores(np.zeros(n, int), band=band, inside=outside, outside=outside)
    reference: np.ndarray = np.arange(n)
    if band[0] == -np.inf:
        offsets = np.arange(1 - len(band), len(band))
        positions = sparse.diags_array(
            offsets + len(band), offsets=offsets, shape=(n, n), dtype=int
        )
        table = positions.tocsr()
        table.data = scores.values[table.data - 1]
        reference = from_table(table, outside).reference
    narrow = outside == -np.inf and scores.width <= transfer.MOST_WIDTH
    return (NarrowBand if narrow else Structure)(scores, reference)


def from_table(table: sparse.csr_array, outside: float) -> Structure:
    n = table.shape[0]
    if outside > -np.inf and table.nnz < n * n:
        scores = make_scores(np.zeros(n, int), table=table, inside=outside, outside=outside)
        return Structure(scores, _soft_reference(table, scores))
    table = assignment.keep_entries(table, table.data > -np.inf)
    if table.nnz == n * n:
        block, reference = np.zeros(n, int), linear_sum_assignment(-table.toarray())[1]
    else:
        reference = assignment.any_complete(table, "scores")
        # A pair is in some complete pairing only if it lies on a cycle of evictions.
        evictions = assignment.eviction_graph(table, reference)
        holders = evictions.indices.copy()
        block = csgraph.connected_components(evictions, connection="strong")[1]
        table = assignment.keep_entries(
            table, block[assignment.entry_rows(table)] == block[holders]
        )
        if n <= _MOST_ROWS_FOR_MODE:
            reference = assignment.best_complete(table)
        elif np.count_nonzero(assignment.entry_rows(table) == table.indices) == n:
            reference = np.arange(n)
    return Structure(make_scores(block, table=table, inside=-np.inf, outside=-np.inf), reference)


def _soft_reference(table: sparse.csr_array, scores: Scores) -> np.ndarray:
    """The best pairs of the table, then any others that it does not forbid."""
    n = table.shape[0]
    gains = sparse.csr_array((table.data - scores.outside, table.indices, table.indptr), (n, n))
    pairing = assignment.complete(assignment.good_partial(gains), scores.block, scores.block)
    everyone = np.arange(n)
    for row in np.flatnonzero(pair_scores(scores, everyone, pairing) == -np.inf):
        traded = pair_scores(scores, np.full(n, row), pairing)
        traded += pair_scores(scores, everyone, np.full(n, pairing[row], np.int32))
        if traded.max() == -np.inf:  # so much is forbidden that the table is as good as dense
            forbidden = assignment.keep_entries(table, table.data == -np.inf)
            return assignment.any_complete(sparse.csr_array(forbidden.toarray() == 0), "scores")
        other = traded.argmax()
        pairing[[row, other]] = pairing[[other, row]]
    return pairing
