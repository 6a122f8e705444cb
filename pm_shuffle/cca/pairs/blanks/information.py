"""The rows' total score and information for the thresholds and all the correlations.

The outer product of the rows' scores is the information however the blanks arose, but it is noisy
where rows are few. So a row of high leverage counts instead with what normal responses would tell
under its blanks.
"""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag
from scipy.stats import norm

from pm_shuffle.cca.pairs.blanks.row_scores import row_scores
from pm_shuffle.cca.pairs.statistics import level_shares
from pm_shuffle.cca.pairs.tables import PairTables

# At this leverage, a row's score and the normal theory have an equal say.
_EVEN_LEVERAGE = 1 / 3
# A smaller say than this is none, which halves the cost of many rows.
_NO_SAY = 0.01
# Blanks can leave some direction without any information.
_RIDGE = 0.01
# Chunks of rows must be long enough to pay for the matrices that each returns.
_MAX_WIDTH = 2000


@dataclass(frozen=True)
class WholeRows:
    """The likelihood of whole rows, in the finite thresholds and then the `seen` correlations."""

    tables: PairTables

    @cached_property
    def seen(self) -> np.ndarray:
        """The pairs that some row answers together. The others are not in the likelihood."""
        return np.flatnonzero(self.tables.together)

    @cached_property
    def finite(self) -> np.ndarray:
        """Which thresholds exist, shape (items, K − 1)."""
        sizes = self.tables.rows.encoding.n_categories
        return np.arange(1, sizes.max()) < sizes[:, None]

    @property
    def size(self) -> int:
        """The number of parameters."""
        return int(self.finite.sum()) + len(self.seen)

    @cached_property
    def _entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The two items of each entry of a covariance matrix, diagonal first, and their places."""
        every = np.arange(len(self.finite))
        first, second = (np.append(every, side[self.seen]) for side in self.tables.pairs)
        place = np.full((len(every),) * 2, -1)
        place[first, second] = place[second, first] = np.arange(len(first))
        return first, second, place

    def score(self, thresholds: np.ndarray, corr: np.ndarray) -> np.ndarray:
        """Return the slope of the log likelihood, from one pass over the rows."""
        return self._total(thresholds, corr, None)

    def expand(self, thresholds: np.ndarray, corr: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return `score`, the information, and the variance that sampling weights add."""
        n_entries, n_answers = len(self._entries[0]), self.tables.margins.sum(axis=1)
        # A row's leverage is its share in each of the parameters that it bears on.
        shares = self.tables.square(0.5 / self.tables.together.clip(1))
        shares += np.diag(self.finite.sum(axis=1) / n_answers.clip(1))
        ends = np.cumsum([self.size, len(corr), n_entries, n_entries**2, self.size**2])
        score, *normal, outer, excess = np.split(self._total(thresholds, corr, shares), ends)
        information = self._normal_information(thresholds, corr, *normal)
        information += outer.reshape(information.shape)
        information[np.diag_indices(self.size)] += _RIDGE
        unseen = self._unseen_levels(thresholds)[1]
        information[: len(unseen), : len(unseen)] += unseen
        return score, information, excess.reshape(information.shape)

    def _total(
        self, thresholds: np.ndarray, corr: np.ndarray, shares: np.ndarray | None
    ) -> np.ndarray:
        places = self.finite.cumsum().reshape(self.finite.shape) - 1
        model = thresholds, corr, places, self._entries[2]
        summand = partial(_sums, model, self.tables.weight_scale, shares)
        total = self.tables.rows.total(summand, min(2 * self.size, _MAX_WIDTH))
        total[: self.finite.sum()] += self._unseen_levels(thresholds)[0]
        return total

    def _unseen_levels(self, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the score and information of the answers that empty levels count as."""
        counts = self.tables.smoothed_margins - self.tables.margins
        slopes = level_scores(thresholds)[1]
        outer = np.einsum("iy,iky,ily->ikl", counts, slopes, slopes)
        return np.einsum("iy,iky->ik", counts, slopes)[self.finite], by_item(outer, self.finite)

    def _normal_information(
        self,
        thresholds: np.ndarray,
        corr: np.ndarray,
        n_answers: np.ndarray,
        bends: np.ndarray,
        squares: np.ndarray,
    ) -> np.ndarray:
        """Return the information of normal responses whose inverse covariance in each row is A.

        Moving an item's thresholds shifts its response, stretches it, and does a little more. That
        rest tells about no other item.
        """
        (first, second, place), n_items = self._entries, len(corr)
        # The place −1 is a pair that no row has.
        squares = np.pad(squares.reshape(len(first), -1), (0, 1))
        of_entries = squares[place[first][:, first], place[second][:, second]]
        of_entries += squares[place[first][:, second], place[second][:, first]]
        normal = block_diag(np.append(bends, 0)[place], of_entries)

        shares, slopes = level_scores(thresholds)
        alone = np.einsum("iy,iky,ily->ikl", shares, slopes, slopes)
        of_shift, at = alone.sum(axis=(1, 2))[:, None], np.where(self.finite, thresholds, 0)
        shift = alone.sum(axis=2) / of_shift
        centred = at - (shift * at).sum(axis=1, keepdims=True)
        stretch = np.einsum("ikl,il->ik", alone, centred)
        of_stretch = np.maximum(2 * of_shift**2, (stretch * centred).sum(axis=1, keepdims=True))
        stretch /= of_stretch
        for part, amount in (shift, of_shift), (stretch, of_stretch):
            alone -= part[:, :, None] * (amount * part)[:, None]

        # What each parameter does to the means and the covariances. The diagonal counts in halves.
        own = np.nonzero(self.finite)[0] == np.arange(n_items)[:, None]
        scales, entries = sparse.csr_array(own * stretch[self.finite]), corr[first, second]
        entries[:n_items] /= 2
        blocks = [
            [sparse.csr_array(own * -shift[self.finite]), None],
            [
                (scales[first] + scales[second]) * -entries[:, None],
                sparse.eye_array(len(first), len(self.seen), k=-n_items),
            ],
        ]
        moves = sparse.block_array(blocks, format="csr").T
        information = moves @ (moves @ normal).T
        rest = by_item(alone * n_answers[:, None, None], self.finite)
        information[: len(rest), : len(rest)] += rest
        return information


def by_item(blocks: np.ndarray, finite: np.ndarray) -> np.ndarray:
    """Arrange a matrix for each item's thresholds as one among all the finite thresholds."""
    return block_diag(*(x[np.ix_(own, own)] for x, own in zip(blocks, finite, strict=True)))


def level_scores(thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each level's share, and the slopes of its logarithm: items × thresholds × levels."""
    shares = level_shares(thresholds)
    sides = -np.diff(np.eye(shares.shape[1]), axis=0)
    inverse = 1 / np.where(shares > 0, shares, np.inf)
    return shares, norm.pdf(thresholds)[:, :, None] * sides * inverse[:, None]


def _sums(
    model: tuple[np.ndarray, ...],
    scale: float,
    shares: np.ndarray | None,
    codes: np.ndarray,
    weight: np.ndarray,
    square: np.ndarray,
) -> np.ndarray:
    # A row of no weight may hold a pair that no other row has.
    used = weight > 0
    scores, bends = row_scores(np.ascontiguousarray(codes[used]), *model)
    weight, square = weight[used] * scale, square[used] * scale**2
    if shares is None:
        return weight @ scores
    answered = codes[used] >= 0
    leverage = (answered @ shares * answered).sum(axis=1)
    doubt = (leverage**2 / (leverage**2 + _EVEN_LEVERAGE**2) - _NO_SAY).clip(0)
    normal, outer = weight * doubt, _gram(scores, weight * (1 - doubt))
    spread = outer if np.allclose(weight, square) else _gram(scores, square * (1 - doubt))
    of_normal = normal @ answered, normal @ bends, _gram(bends, normal)
    return np.concatenate([weight @ scores, *of_normal, outer, spread - outer])


def _gram(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    values = values[weight > 0] * np.sqrt(weight[weight > 0])[:, None]
    return (values.T @ values).ravel()
