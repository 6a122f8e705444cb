"""Priors on the pairing of two files. `perm[i] = j` puts outcome row i with covariate row j."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pymc import Discrete, draw, modelcontext
from pymc.distributions.dist_math import check_parameters
from pytensor import shared
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, Variable
from pytensor.tensor import TensorVariable

from pm_shuffle.backend.compat import logprob_rule, support_point_rule
from pm_shuffle.permutation import inputs, structures
from pm_shuffle.permutation.graph.gathers import mark_pairing
from pm_shuffle.permutation.graph.ops import PairingRV, apply_kernel, level_vector, pairing_score
from pm_shuffle.permutation.priors.hamming_rates import hamming_prior
from pm_shuffle.permutation.priors.labels import coords_of, labels_of, same_rows
from pm_shuffle.permutation.priors.stand_ins import false_links_logp, false_links_prior
from pm_shuffle.permutation.results.linker import LinkScores
from pm_shuffle.permutation.results.records import fingerprint
from pm_shuffle.permutation.structures import Structure


class Pairing(Discrete):
    """What the priors share. Each one's `dist` builds a structure and passes it to `Pairing._dist`.

    They name this class because PyMC does not let a subclass inherit `rv_op`.
    """

    rv_type = PairingRV

    @classmethod
    def rv_op(cls, structure: Structure, gamma: Any, size: Any = None, rng: Any = None) -> Any:
        rng = shared(np.random.default_rng()) if rng is None else rng
        return PairingRV(structure).make_node(rng, size, gamma).default_output()

    def __new__(cls, name: str, *args: Any, **kwargs: Any) -> TensorVariable:
        # PyMC would truncate fractions, impute NaN and ignore a wrong length. The check runs in
        # `_dist`, before the variable joins the model.
        given = {key: kwargs.get(key) for key in ("observed", "initval", "dims")}
        return super().__new__(cls, name, *args, given=given, **kwargs)

    @classmethod
    def _dist(
        cls, structure: Structure, gamma: Any, given: dict | None = None, **kwargs: Any
    ) -> TensorVariable:
        if not isinstance(structure, structures.Hamming | structures.FalseLinks):
            gamma = inputs.parameter(gamma, "gamma")
            if gamma.type.shape not in ((), (1,)):
                raise ValueError(f"`gamma` must be one number; its shape is {gamma.type.shape}.")
            gamma = (
                pt.constant(gamma.data.ravel()) if isinstance(gamma, Constant) else gamma.ravel()
            )
        if inputs.is_random(gamma) and structure.why_inexact:
            raise ValueError(
                f"`gamma` cannot be random here, because this prior's normaliser is not exact: "
                f"{structure.why_inexact}. Fix `gamma`, or use a Hamming prior, hard blocks or a "
                "hard band of width up to 5."
            )
        _check_given(structure, kwargs.get("shape"), **(given or {}))
        return super().dist([structure, gamma], **kwargs)


def _row_labels(kwargs: dict[str, Any]) -> pd.Index | None:
    dims = kwargs.get("given", {}).get("dims")
    return coords_of(dims if dims is None or isinstance(dims, str) else dims[-1])


def _from_scores(scores: Any, build: Callable[[Any], Structure], rows: Any) -> Structure:
    """Build a structure from a table of scores, and keep the identity of its records."""
    if not isinstance(scores, LinkScores):
        same_rows({"scores": labels_of(scores, "scores")}, {"dims": rows})
        return build(inputs.score_table(scores))
    same_rows({"left_ids": scores.left_ids}, {"dims": rows})
    structure = build(inputs.score_table(scores.scores))
    structure.fingerprints = fingerprint(scores.left_ids), fingerprint(scores.right_ids)
    structure.in_own_order = scores.in_own_order
    return structure


def _check_given(
    structure: Structure, shape: Any, observed: Any = None, initval: Any = None, dims: Any = None
) -> None:
    for argument, value in (("observed", observed), ("initval", initval)):
        value = value.get_value() if isinstance(value, SharedVariable) else value
        symbolic = isinstance(value, Variable) and not isinstance(value, Constant)
        if value is not None and not symbolic and not isinstance(value, str):
            inputs.check_pairings(value, structure, argument)
    last_dim = dims if dims is None or isinstance(dims, str) else dims[-1]
    lengths = {"shape": shape[-1] if isinstance(shape, tuple | list) and shape else shape}
    if last_dim is not None:
        lengths = {"dims": modelcontext(None).dim_lengths.get(last_dim)} | lengths
    for argument, length in lengths.items():
        length = draw(length, mode="FAST_COMPILE") if isinstance(length, Variable) else length
        if np.size(length) and length is not None and np.ravel(length)[-1] != structure.n:
            raise ValueError(
                f"`{argument}` gives {np.ravel(length)[-1]} rows, but the prior has {structure.n}."
            )


def _scored_logp(structure: Structure, pairings: Any, gamma: Any, levels: int) -> TensorVariable:
    totals, allowed = pairing_score(pairings, structure.scores, levels)
    kernel, arrays, log_normaliser = structure.normaliser
    if kernel is not None:
        log_normaliser += apply_kernel(kernel, gamma, *arrays)[0]
    return pt.where(allowed, (totals * gamma).sum(axis=1) - log_normaliser, -np.inf)


@logprob_rule.register(PairingRV)
def _logp(op: PairingRV, values: Any, rng: Any, size: Any, gamma: Any, **kwargs: Any) -> Any:
    [value], structure = values, op.structure
    if value.ndim == 0:
        raise ValueError(f"A pairing is a vector of {structure.n} entries, not a scalar.")
    flat = value[None] if value.ndim == 1 else value.reshape((-1, value.shape[-1]))
    pairings = flat.astype("int32")
    levels = gamma.type.shape[-1]
    gamma = level_vector(gamma)
    mark_pairing(pairings, structure.columns)
    if isinstance(structure, structures.FalseLinks):
        logp = false_links_logp(structure, pairings, gamma)
    elif isinstance(structure, structures.StandInMatching):
        m = structure.columns
        partners = pt.where(
            (pairings < -m) | (pairings >= m), -1, pt.where(pairings < 0, m, pairings)
        )
        logp = _scored_logp(structure, partners.astype("int32"), gamma, levels)
        logp -= (pairings < 0).sum(axis=1) * np.log(m)
    else:
        logp = _scored_logp(structure, pairings, gamma, levels)
    return check_parameters(
        logp[0] if value.ndim == 1 else logp.reshape(value.shape[:-1], ndim=value.ndim - 1),
        pt.abs(gamma) < np.inf,
        msg="gamma is finite, 0 <= mismatch_rate < 1",
    )


@support_point_rule.register(PairingRV)
def _reference(op: PairingRV, rv: TensorVariable, *params: Any) -> TensorVariable:
    reference = pt.constant(op.structure.reference)
    return reference if rv.ndim == 1 else pt.broadcast_to(reference, rv.shape)


class Permutation(Pairing):
    """Any exponential-family prior on permutations: p(perm) ∝ exp(gamma Σ scores[i, perm[i]]).

    `logp` is normalised, and draws are exact, where allowed pairs connect at most 16 rows.
    Larger components lack their constant, and their draws come from a Markov chain.

    Parameters
    ----------
    scores : array or scipy.sparse matrix, n × n
        `-inf` forbids a pair, whatever the sign of `gamma`. A stored zero is a score.
    gamma : float or tensor
        It may be random where the normaliser is exact.
    outside : float
        The score of the pairs that a sparse matrix does not store.

    Examples
    --------
    >>> import numpy as np, pymc as pm
    >>> prior = Permutation.dist(np.array([[0.0, -np.inf], [1.0, 0.0]]))
    >>> pm.draw(prior).tolist()
    [0, 1]
    """

    @classmethod
    def dist(
        cls, scores: Any, *, gamma: Any = 1.0, outside: float = -np.inf, **kwargs: Any
    ) -> TensorVariable:
        def build(table: Any) -> Structure:
            if table.shape[0] != table.shape[1]:
                raise ValueError(
                    f"`scores` must be square, and has shape {table.shape}. For files of unequal "
                    "size, use Matching."
                )
            return structures.from_table(table, inputs.outside_score(outside))

        if isinstance(scores, pd.DataFrame):
            same_rows({"scores.index": scores.index}, {"scores.columns": scores.columns})
        return Pairing._dist(_from_scores(scores, build, _row_labels(kwargs)), gamma, **kwargs)


class HammingPermutation(Pairing):
    """Most rows are in their place: p(perm) ∝ exp(−gamma × displaced rows).

    This is the Mallows model with Hamming distance. `logp` is normalised and draws are exact,
    so `mismatch_rate` or `gamma` may depend on random variables.

    Parameters
    ----------
    n : int, optional
        The number of rows, unless `blocks` gives it.
    mismatch_rate : float, array or tensor
        The expected share of displaced rows among those that can move. Give one rate, one for
        each block (labelled by keys, an index or `dims`, or else in the sorted order of the labels)
        or one for each row. Each block's mean is exact, and a row's own is close. 0 means safe.
    gamma : float, array or tensor
        In place of `mismatch_rate`, with the same shapes.
    blocks : labels or DataFrame, optional
        Rows move only among those with the same label, or the same values in all columns.
    safe : booleans or row numbers, optional
        Rows known to be right.

    Examples
    --------
    >>> import pymc as pm
    >>> with pm.Model():
    ...     perm = HammingPermutation("perm", n=100, mismatch_rate=pm.Beta("rate", 1, 4))
    """

    @classmethod
    def dist(
        cls,
        n: int | None = None,
        *,
        mismatch_rate: Any = None,
        gamma: Any = None,
        blocks: Any = None,
        safe: Any = None,
        **kwargs: Any,
    ) -> TensorVariable:
        prior = hamming_prior(n, mismatch_rate, gamma, blocks, safe, _row_labels(kwargs))
        return Pairing._dist(*prior, **kwargs)


class FalseLinks(Pairing):
    """Some links are to people whose true partner is not in the file. Use it as a pairing.

    Rows are independent. Row i has the value i if its link is right. If it is false, its own
    covariates are unknown, and it takes those of a random other row of its block as a stand-in.
    `logp` is normalised and draws are exact, so `mismatch_rate` may be random.

    Parameters
    ----------
    n : int, optional
        The number of rows, unless `blocks` gives it.
    mismatch_rate : float, array or tensor
        The probability that a link is false: one, one for each block or one for each row, as in
        `HammingPermutation`. A row alone in its block has no stand-in, and counts as right.
    blocks : labels or DataFrame, optional
        A stand-in has the row's label, or the same values in all columns.
    safe, wrong : booleans or row numbers, optional
        Rows known to be right, and known to be false. They still stand in for others. They do not
        inform the rate, so put a random audit's counts in its prior.

    Examples
    --------
    >>> import pymc as pm
    >>> with pm.Model():
    ...     link = FalseLinks("link", n=100, mismatch_rate=pm.Beta("rate", 1, 4), wrong=[7])
    """

    @classmethod
    def dist(
        cls,
        n: int | None = None,
        *,
        mismatch_rate: Any,
        blocks: Any = None,
        safe: Any = None,
        wrong: Any = None,
        **kwargs: Any,
    ) -> TensorVariable:
        prior = false_links_prior(n, mismatch_rate, blocks, safe, wrong, _row_labels(kwargs))
        return Pairing._dist(*prior, **kwargs)


class BlockPermutation(Pairing):
    """Rows are shuffled inside blocks: a pair scores 1 inside one, and `outside` across two.

    By default the prior is uniform inside blocks, with a normalised `logp` and exact draws.
    A finite `outside` makes the blocks a preference, which is exact up to 16 rows in all.

    Parameters
    ----------
    blocks : labels or DataFrame
        One label for each row, in any order.
    gamma : float or tensor
    outside : float

    Examples
    --------
    >>> import pymc as pm
    >>> int(pm.draw(BlockPermutation.dist(["mon", "tue", "mon"]))[1])
    1
    """

    @classmethod
    def dist(
        cls, blocks: Any, *, gamma: Any = 1.0, outside: float = -np.inf, **kwargs: Any
    ) -> TensorVariable:
        block, _ = inputs.block_codes(blocks)
        same_rows({"blocks": labels_of(blocks, "blocks")}, {"dims": _row_labels(kwargs)})
        structure = structures.from_blocks(block, inputs.outside_score(outside))
        return Pairing._dist(structure, gamma, **kwargs)


class BandedPermutation(Pairing):
    """Rows stay near their place: a pair scores `scores[|i − j|]` up to `bandwidth` apart.

    `logp` is normalised, and draws are exact, for a hard band up to width 5, or up to 16 rows.

    Parameters
    ----------
    n, bandwidth : int
    scores : array of length bandwidth + 1, optional
        The score of each distance from 0. By default all are 1.
    gamma : float or tensor
        It may be random where the normaliser is exact.
    outside : float
        The score of pairs further apart.

    Examples
    --------
    >>> prior = BandedPermutation.dist(1000, 2, scores=[0.0, -1.0, -2.0])
    """

    @classmethod
    def dist(
        cls,
        n: int,
        bandwidth: int,
        *,
        scores: Any = None,
        gamma: Any = 1.0,
        outside: float = -np.inf,
        **kwargs: Any,
    ) -> TensorVariable:
        n, width = inputs.whole_number(n, "n", 1), inputs.whole_number(bandwidth, "bandwidth", 0)
        band = np.ones(min(width + 1, n)) if scores is None else inputs.numbers(scores, "scores")
        if scores is not None and band.shape != (width + 1,):
            raise ValueError(
                f"`scores` must have one entry for each distance from 0 to the bandwidth, "
                f"{width + 1} in all; its shape is {band.shape}."
            )
        same_rows({"scores": labels_of(scores, "scores")}, {"distance": pd.RangeIndex(len(band))})
        if len(bad := np.flatnonzero(~(band < np.inf))):
            raise ValueError(f"`scores` is {band[bad[0]]} at distance {bad[0]}; -inf forbids one.")
        structure = structures.from_band(n, band, inputs.outside_score(outside))
        return Pairing._dist(structure, gamma, **kwargs)


class Matching(Pairing):
    """Links between files of n and m rows, in which any record may have no partner.

    p(match) ∝ exp(Σ scores[i, match[i]]) over linked rows. To model outcomes, pass
    `stand_in=True` and index the second file's covariates as they are.
    `logp` is normalised, and draws are exact, where candidate pairs connect at most 16 records.

    Parameters
    ----------
    scores : array or scipy.sparse matrix, n × m, or LinkScores
        Natural-log odds of each link against leaving both records unmatched. `-inf`, or a
        pair that a sparse matrix does not store, is forbidden.
    stand_in : bool
        If true, an unmatched row takes the covariates of a random record j of the second file,
        and has the value j − m: a negative index. If false, it has the value m, and whatever
        `match` indexes needs one more entry. That entry must give the law of an outcome whose
        covariates are unknown, which is wider than that of a linked one.

    Examples
    --------
    >>> import numpy as np, pymc as pm
    >>> scores = np.array([[3.0, -1.0, 0.0], [2.0, -np.inf, 4.0]])
    >>> with pm.Model():
    ...     match = Matching("match", scores, stand_in=True)
    ...     mean = pm.Normal("slope") * np.array([1.0, 2.0, 3.0])
    ...     y = pm.Normal("y", mean[match], 1, observed=[0.9, 3.2])
    """

    @classmethod
    def dist(cls, scores: Any, *, stand_in: bool = False, **kwargs: Any) -> TensorVariable:
        if not isinstance(stand_in, bool | np.bool_):
            raise ValueError(f"`stand_in` must be True or False; got {stand_in!r}.")
        build = structures.StandInMatching if stand_in else structures.PartialMatching
        structure = _from_scores(scores, build, _row_labels(kwargs))
        return Pairing._dist(structure, 1.0, **kwargs)
