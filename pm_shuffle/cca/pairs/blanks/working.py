"""The working model, at which the likelihood of whole rows is expanded.

Its correlations are the graph's, plus a departure for each pair under a Laplace prior. Many rows
overrule the prior, so the graph need not be true. With few, the graph keeps the model steady.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag, cho_factor, cho_solve

from pm_shuffle.cca.pairs.blanks.information import WholeRows
from pm_shuffle.cca.pairs.fit import check_finite
from pm_shuffle.cca.pairs.model import PairModel

# The prior's scale, and the size below which it is rounded off.
_SCALE, _ROUNDING = 0.05, 0.02
_PINNED = 1e-6
# More rows a pair count as this many. Else the faint trace that a screening question leaves in the
# shape of the gated answers, which rests on normality alone, would outweigh the graph.
_ENOUGH_ROWS = 2000
_LEAST_EIGENVALUE = 0.02
_LONGEST_STEP = 0.3


@dataclass(frozen=True)
class WorkingModel:
    """A multivariate probit near a graph. Only the ``free`` pairs may depart from the graph."""

    rows: WholeRows
    model: PairModel
    free: np.ndarray
    thresholds: np.ndarray
    vector: np.ndarray
    departure: np.ndarray

    def implied(self) -> tuple[np.ndarray, sparse.csr_array]:
        """Return the graph's correlations and their Jacobian."""
        misfit, jacobian = self.model.misfit(self.vector)
        return misfit + self.model.statistics.correlation, jacobian

    def correlations(self) -> np.ndarray:
        """Return the correlation matrix, made positive definite."""
        matrix = self.rows.tables.square(self.implied()[0] + self.departure, diagonal=1.0)
        values, vectors = np.linalg.eigh(matrix)
        matrix = vectors * values.clip(_LEAST_EIGENVALUE) @ vectors.T
        return matrix / np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))

    def prior_variance(self) -> np.ndarray:
        """Return the variances of the normal priors that touch the Laplace prior here."""
        return np.where(self.free, _SCALE * np.hypot(self.departure, _ROUNDING), _PINNED)

    def direction(self, score: np.ndarray, information: np.ndarray) -> np.ndarray:
        """Return a scoring step in the finite thresholds, the seen departures and the vector."""
        (implied, jacobian), seen = self.implied(), self.rows.seen
        heat = min(1, _ENOUGH_ROWS / np.median(self.rows.tables.together[seen]))
        score, information = heat * score, heat * information
        prior, n_thresholds = self.model.penalty(self.vector), self.rows.finite.sum()
        assert prior is not None
        precision, pairs = 1 / self.prior_variance()[seen], slice(n_thresholds, len(score))
        # The score was taken where the correlations are positive definite.
        mended = self.correlations()[self.rows.tables.pairs] - implied - self.departure
        score = score + information[:, pairs] @ mended[seen]
        gradient = np.append(score, score[pairs] @ jacobian[seen] - prior[1])
        gradient[pairs] -= precision * self.departure[seen]

        matrix, own = block_diag(information, prior[2]), slice(len(score), None)
        matrix[own, : len(score)] = cross = jacobian[seen].T @ information[pairs]
        matrix[own, own] += cross[:, pairs] @ jacobian[seen]
        matrix[np.diag_indices(len(score))] += np.append(np.zeros(n_thresholds), precision)
        return check_finite(cho_solve(cho_factor(matrix, lower=True, overwrite_a=True), gradient))

    def moved(self, step: np.ndarray) -> "WorkingModel":
        """Take as much of a step as leaves the model valid."""
        step = step / max(1, np.abs(step).max() / _LONGEST_STEP)
        departure, finite = self.departure.copy(), self.rows.finite
        of_thresholds, of_departure, of_vector = np.split(step, [finite.sum(), self.rows.size])
        # Stay well inside the bounds, near which steps are tiny.
        while self.model.penalty(self.vector + 1.5 * of_vector) is None:
            of_vector, of_departure = of_vector / 2, of_departure / 2
        departure[self.rows.seen] += of_departure
        thresholds = moved_thresholds(self.thresholds, of_thresholds)
        vector = self.vector + of_vector
        return replace(self, thresholds=thresholds, vector=vector, departure=departure)


def moved_thresholds(thresholds: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Add a step to the finite thresholds, less of it at an item where a level would vanish."""
    finite, moves = np.isfinite(thresholds), np.zeros(thresholds.shape)
    moves[finite] = step
    gaps = np.where(finite[:, 1:], np.diff(np.where(finite, thresholds, 0)), np.inf)
    closing = (-np.diff(moves) / gaps).max(axis=1, initial=0, keepdims=True)
    return thresholds + moves / np.maximum(1, closing / 0.7)
