"""A fit's χ² and its indices, scaled and shifted as for the WLSMV estimator.

The weighted squared residuals add up to a weighted sum of χ² variables. Its mean and variance are
the traces of A and 2A², where A is the residuals' covariance, and the scaled statistic has those of
a χ² instead (Asparouhov and Muthén's correction).
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pm_shuffle.cca.pairs.fit import PairFit, least_squares
from pm_shuffle.cca.pairs.model import PairModel
from pm_shuffle.cca.pairs.precision import DiagonalPrecision
from pm_shuffle.cca.pairs.statistics import PairStatistics

# Where the whole of A would cost more than this many products, pairs are pooled in buckets.
_BUDGET, _LEAST_BUCKETS, _MOST_BUCKETS = 2e9, 120, 1300


class Test(NamedTuple):
    """A sum of squared residuals, its degrees of freedom, and the traces of A and A²."""

    statistic: float
    df: float
    trace: float
    square: float

    @property
    def scaled(self) -> float:
        """The statistic with the mean and variance of a χ²."""
        return (
            max(self.df + np.sqrt(self.df / self.square) * (self.statistic - self.trace), 0)
            if self.df > 0
            else 0.0
        )


def _probes(statistics: PairStatistics) -> sparse.csr_array:
    """Return sums of the weighted correlations, with random signs, whose covariance shows A²."""
    pairs = np.flatnonzero(statistics.tables.testable)
    # This order ignores that of the items.
    pairs = pairs[np.argsort(np.abs(statistics.correlation[pairs]).round(9), stable=True)]
    affordable = np.clip(np.sqrt(_BUDGET / statistics.tables.n_rows), _LEAST_BUCKETS, _MOST_BUCKETS)
    size, rng = min(len(pairs), int(affordable)), np.random.default_rng(0)
    values = rng.choice([-1, 1], len(pairs)) / np.sqrt(statistics.variance[pairs])
    places = rng.permutation(len(pairs)) % size, pairs
    return sparse.csr_array((values, places), shape=(size, len(statistics.variance)))


def tests(start: PairFit, extra: float) -> tuple[Test, Test]:
    """Return the test of a graph, refitted with the conventional weights, and that of independence.

    ``extra`` adds to the graph's sum of squares.
    """
    model = PairModel(start.model.statistics.conventional(), start.model.graph)
    fit = least_squares(model, DiagonalPrecision(model.statistics.variance), start.vector, 1e-3)
    fit = replace(fit, probes=_probes(model.statistics))
    statistics, (misfit, jacobian), size = (
        model.statistics,
        model.misfit(fit.vector),
        len(fit.vector),
    )
    counts, joint = (fit.probes != 0).sum(axis=1), fit.joint_covariance(fit.probes.shape[0] + size)
    n_pairs, n_rows = counts.sum(), statistics.tables.n_rows

    def test(residual: np.ndarray, df: float, trace: float, covariance: np.ndarray) -> Test:
        # Pooling keeps the norm of a matrix without a trace, but for this factor.
        centred = covariance - np.diag(counts * trace / n_pairs)
        square = (centred**2).sum() / (1 + (1 - len(counts) / n_pairs) / len(counts))
        statistic = (residual**2 / statistics.variance).sum() * (n_rows - 1) / n_rows
        return Test(statistic, df, trace, square + trace**2 / n_pairs)

    left = np.hstack([np.eye(len(counts)), -(fit.probes @ jacobian).toarray()])
    absorbed = 2 * np.linalg.inv(fit.bread) - fit.precision.gram(jacobian)
    trace = n_pairs - (absorbed * joint[-size:, -size:]).sum()
    own = test(misfit, max(n_pairs - size, 0), trace, left @ joint @ left.T)
    baseline = test(statistics.correlation, n_pairs, n_pairs, joint[:-size, :-size])
    return own._replace(statistic=own.statistic + extra), baseline


def indices(model: Test, baseline: Test, n_rows: float) -> dict[str, float]:
    """Return χ², its degrees of freedom, CFI, TLI and RMSEA."""
    excess, worst = (np.maximum(each.scaled - each.df, 0) for each in (model, baseline))
    ratio = model.scaled / model.df if model.df else 1.0
    with np.errstate(divide="ignore", invalid="ignore"):
        tli = 1 - np.divide(ratio - 1, baseline.scaled / baseline.df - 1)
    return {
        "chisq": model.scaled,
        "df": model.df,
        "cfi": 1 - excess / np.maximum(excess, worst) if excess else 1.0,
        "tli": tli,
        "rmsea": np.sqrt(excess / max(model.df, 1) / (n_rows - 1)),
    }
