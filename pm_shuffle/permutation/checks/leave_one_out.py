"""Each row's density given the parameters and the other rows, with the pairing summed out.

If M[i, j] is the weight of the other rows' pairings that leave column j to row i, and w the
prior's weights, that density is Σ w M L / Σ w M over the row's columns.
"""

import math

import numpy as np

from pm_shuffle.backend.jit import jit
from pm_shuffle.permutation.core import pair_table
from pm_shuffle.permutation.core.kernels import scale
from pm_shuffle.permutation.core.likelihood import Likelihood, log_densities
from pm_shuffle.permutation.core.scores import Scores
from pm_shuffle.permutation.moves.stand_ins import with_unmatched
from pm_shuffle.permutation.structures import FalseLinks, Structure
from pm_shuffle.permutation.sums import messages
from pm_shuffle.permutation.sums.subsets import log_minors

MOST_EXACT = 10  # rows in a component; larger ones take belief propagation
SETTLED = 2e-3  # it stops once no row's best partner changes more in probability


@jit
def _exact(
    rows: np.ndarray,
    columns: np.ndarray,
    squares: np.ndarray,
    scores: Scores,
    gamma: np.ndarray,
    likelihood: Likelihood,
    found: np.ndarray,
) -> None:
    size = rows.shape[1]
    prior, weights = np.empty((size, size)), np.empty((size, size))
    for part in range(len(rows)):
        for r, row in enumerate(rows[part]):
            allowed = np.flatnonzero((squares[part, r] > -np.inf) & (row >= 0))
            for k in range(size):
                prior[r, k] = weights[r, k] = scale(
                    gamma[scores.level[max(row, 0)]], squares[part, r, k]
                )
            same = np.full(len(allowed), row)
            weights[r][allowed] += log_densities(likelihood, same, columns[part][allowed])
        total, minors = log_minors(weights)
        for r, row in enumerate(rows[part]):
            without = -np.inf
            for k in range(size):
                without = np.logaddexp(without, prior[r, k] + minors[r, k])
            if row >= 0:
                found[row] = total - without


@jit
def _from_messages(
    indptr: np.ndarray, prior: np.ndarray, density: np.ndarray, sent: np.ndarray
) -> np.ndarray:
    found = np.empty(len(indptr) - 1)
    for row in range(len(found)):
        first, end = indptr[row], indptr[row + 1]
        top_prior, top = prior[first:end].max(), density[first:end].max()
        above = below = weight = 0.0
        for t in range(first, end):
            if t == first or prior[t] != prior[t - 1]:
                weight = math.exp(max(prior[t] - top_prior, -200.0))
            below += weight * sent[t]
            above += weight * sent[t] * math.exp(max(density[t] - top, -400.0))
        found[row] = top + math.log(above / below)
    return found


class LeaveOneOut:
    def __init__(self, structure: Structure) -> None:
        if structure.pool and (count := structure.pool.size.sum()) > pair_table.MOST_PAIRS:
            raise ValueError(
                "The pointwise log-likelihood weighs each row with every stand-in, and is limited "
                f"to {pair_table.MOST_PAIRS:,} such pairs; this prior has {count:,}. Use a sample "
                "of the rows or, for FalseLinks, give it blocks."
            )
        self.structure = structure
        self.squares = [] if isinstance(structure, FalseLinks) else [*structure.squares(MOST_EXACT)]
        self.all_exact = structure.part_sizes.max() <= MOST_EXACT
        self.bids: np.ndarray | None = None  # kept, since the next draw's are close

    def __call__(self, likelihood: Likelihood, gamma: np.ndarray) -> np.ndarray:
        structure = self.structure
        if structure.pool is None:
            return self._over_links(likelihood, gamma)
        alone = structure.pool.mean_density(likelihood)
        if not isinstance(structure, FalseLinks):
            return self._over_links(with_unmatched(likelihood, alone), gamma)
        own = log_densities(likelihood, structure.identity, structure.identity)
        rates = structure.rates(gamma)
        with np.errstate(divide="ignore"):
            return np.logaddexp(np.log1p(-rates) + own, np.log(rates) + alone)

    def _over_links(self, likelihood: Likelihood, gamma: np.ndarray) -> np.ndarray:
        found = np.empty(self.structure.n) if self.all_exact else self._propagate(likelihood, gamma)
        for squares in self.squares:
            _exact(*squares, self.structure.scores, gamma, likelihood, found)
        return found

    def _propagate(self, likelihood: Likelihood, gamma: np.ndarray) -> np.ndarray:
        scores = self.structure.scores
        table = pair_table.pair_table(scores, gamma, "The pointwise log-likelihood")
        density = log_densities(likelihood, table.rows, table.columns)
        weights, none = messages.row_weights(table.indptr, table.prior + density, -np.inf)
        # Nobody competes for the unmatched column, so each row gets a copy of its own.
        own = table.columns == scores.unmatched
        columns = np.where(own, table.columns + table.rows, table.columns)
        if self.bids is None:
            self.bids = weights.copy()
        width, free = self.structure.columns + self.structure.n, float(scores.unmatched >= 0)
        sent, _ = messages.propagate(
            table.indptr, columns, weights, none, width, free, self.bids, 300, SETTLED
        )
        return _from_messages(table.indptr, table.prior, density, sent)
