"""The normal likelihood of edges and cross-loadings, with the other parameters integrated out."""

import numpy as np

from pm_shuffle.cca.pairs.model import PairModel
from pm_shuffle.cca.pairs.precision import Precision, as_dense


class Linearised:
    """A model made linear at ``vector``, in which ``crossed`` flags the optional loadings.

    The *effects* are those loadings, and then the residual correlations at some pairs. ``unit`` is
    what such a correlation of 1 adds to each pair, and ``heat`` scales the weights.

    Attributes
    ----------
    residual : ndarray, shape (pairs,)
        The observed less the implied correlations, at the vector.
    covariance : ndarray
        Of the other parameters, given the effects.
    log_mass : float
        The log marginal likelihood where all effects are zero.
    """

    def __init__(
        self,
        model: PairModel,
        vector: np.ndarray,
        crossed: np.ndarray,
        precision: Precision,
        unit: np.ndarray,
        heat: float,
    ) -> None:
        (misfit, jacobian), prior = model.misfit(vector), model.penalty(vector)
        assert prior is not None
        self.residual, self._vector, self._crossed = -misfit, vector, crossed
        self._precision, self._unit, self._heat, others = precision, unit, heat, ~crossed
        self._weighted = heat * as_dense(precision.times(jacobian))
        self._information = jacobian.T @ self._weighted + prior[2]

        away = vector * crossed
        bare = self.residual + jacobian @ away
        self._pulled = heat * precision.times(bare)
        self._score = jacobian.T @ self._pulled - prior[1] + prior[2] @ away
        self.covariance = np.linalg.inv(self._information[np.ix_(others, others)])
        self._mean = self.covariance @ self._score[others]
        squares = bare @ self._pulled + away @ prior[2] @ away - self._mean @ self._score[others]
        spread = np.linalg.slogdet(self.covariance)[1] + model.tables.testable.sum() * np.log(heat)
        self.log_mass = (spread - squares) / 2 - prior[0] + prior[1] @ away

    def lone_pairs(self, shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each pair's precision and score as one more effect, given the others' means.

        ``shift`` is what those add to the correlations.
        """
        others, away = ~self._crossed, self._vector * self._crossed
        weighted = self._weighted[:, others]
        response = weighted @ self.covariance
        diagonal = self._heat * self._precision.diagonal - (response * weighted).sum(axis=1)
        pull = (self._score - self._information @ away)[others] - shift @ weighted
        pulled = self._pulled - self._weighted @ away - self._heat * self._precision.times(shift)
        return self._unit**2 * diagonal, self._unit * (pulled - response @ pull)

    def _coupling(self, pairs: np.ndarray) -> np.ndarray:
        """The information between each effect and each entry of the vector."""
        return np.vstack(
            [self._information[self._crossed], self._weighted[pairs] * self._unit[pairs, None]]
        )

    def effects(self, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the effects' precision and score."""
        crossed, coupling, unit = self._crossed, self._coupling(pairs), self._unit[pairs]
        own = self._heat * self._precision.block(pairs) * np.outer(unit, unit)
        left, outer = coupling[:, crossed], coupling[:, ~crossed]
        precision = np.hstack([left, np.vstack([left[crossed.sum() :].T, own])])
        score = np.append(self._score[crossed], unit * self._pulled[pairs])
        return precision - outer @ self.covariance @ outer.T, score - outer @ self._mean

    def vectors(self, pairs: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """Return the vector's posterior mean for each row of effects."""
        crossed, vectors = self._crossed, np.tile(self._vector, (len(effects), 1))
        vectors[:, crossed] = effects[:, : crossed.sum()]
        moved = effects @ self._coupling(pairs)[:, ~crossed] @ self.covariance
        vectors[:, ~crossed] += self._mean - moved
        return vectors
