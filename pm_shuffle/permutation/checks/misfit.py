"""Tell mismatch from misfit.

A row that is truly out of place owes nothing to its own covariates: among the displaced rows'
covariates, its own are as likely to suit it worst as best. An outlier of a wrong outcome model
still belongs to its own covariates, so they are seldom among the worst.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pymc import Model
from scipy import stats

from pm_shuffle.permutation.checks.posterior_points import ScoredDraws
from pm_shuffle.permutation.core.likelihood import Likelihood, log_densities
from pm_shuffle.permutation.structures import Hamming

_RIVALS, _MOST_ROWS, _DRAWS, _LEVEL = 40, 5000, 200, 0.01


@dataclass(frozen=True)
class MisfitCheck:
    """`z` is near standard normal if the displaced rows are mismatches, and large for misfit."""

    z: float
    p_value: float
    displaced: float  # the mean number of displaced rows
    ranks: np.ndarray  # the share of them in each tenth of the ranks, from best suited to worst

    @property
    def misfit(self) -> bool:
        return self.p_value < _LEVEL

    def __repr__(self) -> str:
        figures = f"{self.displaced:.0f} displaced rows; z = {self.z:.1f}, p = {self.p_value:.2g}"
        if self.misfit:
            return (
                f"Misfit ({figures}). The rows drawn as mismatches still resemble their own "
                "covariates. Try a likelihood with heavier tails or more dispersion, or blocks if "
                "mismatches join similar records."
            )
        return f"No sign of misfit ({figures}). The displaced rows behave as mismatches do."


def check_misfit(
    result: Any, model: Model | None = None, var_name: str | None = None, *, random_seed: Any = 0
) -> MisfitCheck:
    """Test whether the rows that a `HammingPermutation` displaces are mismatches or misfit.

    In each draw, each displaced row ranks its own covariates among those of other displaced rows
    of its block, by likelihood. For mismatches the ranks are uniform. The check reports misfit at
    the 1% level.

    Parameters
    ----------
    result : trace or MCEMResult
    model : pm.Model, optional
    var_name : str, optional
    random_seed : int or Generator

    Examples
    --------
    >>> check_misfit(idata, model).misfit  # doctest: +SKIP
    False
    """
    scored = ScoredDraws(result, model, var_name, "The misfit check")
    if not isinstance(scored.structure, Hamming):
        raise ValueError("The misfit check is for a HammingPermutation, whose rows have a place.")
    rng, block = np.random.default_rng(random_seed), scored.structure.scores.block
    statistics, counts, tenths = [], [], np.zeros(10)
    for pairing, likelihood, _ in scored.spread(_DRAWS):
        ranks = _own_ranks(pairing, likelihood, block, rng)
        # −log(1 − rank) has mean and variance 1, and listens most to the worst ranks.
        statistics.append(
            (1 + np.log1p(-ranks)).sum() / np.sqrt(len(ranks)) if len(ranks) else rng.normal()
        )
        counts.append(np.count_nonzero(scored.draws.astray(pairing)))
        tenths += np.histogram(ranks, 10, (0, 1))[0]
    # One draw's statistic has variance 1, of which the data explain what the draws do not.
    z = float(np.mean(statistics) / np.sqrt(max(1 - np.var(statistics), 0.3)))
    return MisfitCheck(
        z, float(stats.norm.sf(z)), float(np.mean(counts)), tenths / max(tenths.sum(), 1)
    )


def _own_ranks(
    pairing: np.ndarray, likelihood: Likelihood, block: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """For displaced rows, the share of rivals that suit them better, with ties broken at random."""
    pool = rng.permutation(np.flatnonzero(pairing != np.arange(len(pairing))).astype(np.int32))
    pool = pool[np.argsort(block[pool], kind="stable")]
    places = rng.permutation(len(pool))[:_MOST_ROWS]
    rows = pool[places]
    first, end = (np.searchsorted(block[pool], block[rows], side) for side in ("left", "right"))
    shifts, sizes = np.arange(1, _RIVALS + 1)[:, None], end - first
    rivals = pool[first + (places - first + shifts) % sizes]
    valid = (shifts < sizes) & (rivals != pairing[rows])
    own = log_densities(likelihood, rows, rows)
    other = log_densities(likelihood, np.tile(rows, _RIVALS), rivals.ravel()).reshape(rivals.shape)
    better, tied = (((other > own) & valid).sum(axis=0), ((other == own) & valid).sum(axis=0))
    ranks = (better + rng.random(len(rows)) * (tied + 1)) / (valid.sum(axis=0) + 1)
    return ranks[valid.any(axis=0)]
