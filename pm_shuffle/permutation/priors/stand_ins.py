"""From the arguments of `FalseLinks` to its structure, and the densities of stand-ins."""

from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph import Constant
from pytensor.tensor import TensorVariable

from pm_shuffle.permutation.core.assignment import name_rows
from pm_shuffle.permutation.graph.ops import fixed_tensor
from pm_shuffle.permutation.priors.hamming_rates import read_rates, with_length
from pm_shuffle.permutation.structures import FalseLinks


def false_links_prior(
    n: Any, mismatch_rate: Any, blocks: Any, safe: Any, wrong: Any, rows: pd.Index | None
) -> tuple[FalseLinks, TensorVariable]:
    """The structure, and gamma for each entry of the rate. `rows` are the model's labels."""
    if mismatch_rate is None:
        raise ValueError("Give `mismatch_rate`, the probability that a link is false.")
    read = read_rates(n, mismatch_rate, "mismatch_rate", blocks, rows, safe=safe, wrong=wrong)
    safe, wrong = read.marks["safe"], read.marks["wrong"]
    alone = np.bincount(read.block)[read.block] == 1
    if (safe & wrong).any():
        raise ValueError(f"`safe` and `wrong` both mark {name_rows(np.flatnonzero(safe & wrong))}.")
    if (alone & wrong).any():
        raise ValueError(
            f"`wrong` marks {name_rows(np.flatnonzero(alone & wrong))}, with no other row in the "
            "block to stand in. Drop such rows from the model, or pass wider `blocks`."
        )
    known = np.select([wrong, safe | alone | read.never], [np.inf, -np.inf], 0.0)
    used, level = np.unique(read.entry, return_inverse=True)
    rate = read.value.ravel()[used]
    # A sampler's logistic transform can round to either end.
    rate = pt.where((rate < 0) | (rate > 1), np.nan, pt.clip(rate, 1e-200, 1 - 1e-12))
    gamma = with_length(pt.log1p(-rate) - pt.log(rate), len(used))
    if isinstance(read.value, Constant):
        gamma = pt.constant(gamma.eval(mode="FAST_COMPILE"))
    return FalseLinks(read.block, level, known), gamma


def false_links_logp(
    structure: FalseLinks, links: TensorVariable, gamma: TensorVariable
) -> TensorVariable:
    """Of each row of a matrix of links."""
    scores, known = structure.scores, structure.known
    block, own = fixed_tensor(scores.block), fixed_tensor(structure.identity)
    inside, false = pt.clip(links, 0, structure.n - 1), pt.neq(links, own)
    allowed = pt.eq(inside, links) & pt.eq(block[inside], block)
    allowed &= pt.where(false, fixed_tensor(known > -np.inf), fixed_tensor(known < np.inf))
    choices = fixed_tensor(np.log(np.maximum(structure.pool.size - 1, 1)))
    by_row = gamma[fixed_tensor(scores.level)] if scores.level.any() else gamma[0]
    logp = -(false * (choices + fixed_tensor(known == 0) * by_row)).sum(axis=1)
    logp -= (fixed_tensor(np.bincount(scores.level, known == 0)) * pt.softplus(-gamma)).sum()
    return pt.where(allowed.all(axis=1), logp, -np.inf)
