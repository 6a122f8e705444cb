"""From a Hamming prior's arguments to its structure and gamma, and what they imply."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pymc import draw
from pytensor.graph import Constant, Variable
from pytensor.tensor import TensorVariable
from scipy import signal

from pm_shuffle.backend.frames import to_pandas
from pm_shuffle.permutation import inputs
from pm_shuffle.permutation.graph.ops import apply_kernel
from pm_shuffle.permutation.priors.labels import block_places, labels_of, same_rows
from pm_shuffle.permutation.structures import Hamming
from pm_shuffle.permutation.sums import hamming, weighted_hamming


class Rates(NamedTuple):
    block: np.ndarray
    value: TensorVariable
    entry: np.ndarray  # each row's place in `value`
    by_row: bool
    never: np.ndarray  # the rows with a fixed rate of 0
    marks: dict[str, np.ndarray]


def read_rates(
    n: Any, value: Any, argument: str, blocks: Any, rows: pd.Index | None, **marks: Any
) -> Rates:
    """Match a rate or a gamma, and the arguments that mark rows, with the blocks and rows."""
    block, labels = _blocks(n, blocks, marks)
    n = len(block)
    keyed, coded = isinstance(value, Mapping), isinstance(value, Variable)
    value = pd.Series(dict(value)) if keyed else value
    # A column of Polars or Arrow has no labels, so they are read before it is converted.
    keys, value = labels_of(value, argument), inputs.parameter(value, argument)
    length = _length(value, argument)
    by_row = length == n > len(labels) and not keyed
    entry = np.arange(n) if by_row else _entries(keys, length, labels, n, argument, coded)[block]

    never = np.zeros(n, bool)
    masks = {k: never if x is None else inputs.marked_rows(x, n, k) for k, x in marks.items()}
    own = {key: labels_of(x, key) for key, x in {"blocks": blocks, **marks}.items()}
    others = {"dims": rows}
    if by_row:
        (own if isinstance(value, Constant) else others)[argument] = keys
    same_rows(own, others)
    if argument == "mismatch_rate" and isinstance(value, Constant):
        _check_rates(value.data, "row" if by_row else "block")
        never = value.data.ravel()[entry] == 0
    return Rates(block, value, entry, by_row, never, masks)


def hamming_prior(
    n: Any, mismatch_rate: Any, gamma: Any, blocks: Any, safe: Any, rows: pd.Index | None = None
) -> tuple[Hamming, TensorVariable]:
    """The structure, and gamma for each of its levels. `rows` are the model's labels."""
    if (mismatch_rate is None) == (gamma is None):
        raise ValueError("Give exactly one of `mismatch_rate` and `gamma`.")
    argument = "gamma" if mismatch_rate is None else "mismatch_rate"
    given = gamma if mismatch_rate is None else mismatch_rate
    block, value, entry, by_row, never, marks = read_rates(
        n, given, argument, blocks, rows, safe=safe
    )
    n = len(block)
    # A row that cannot move is a block of its own.
    block = np.where(marks["safe"] | never, n + np.arange(n), block)
    block = np.unique(block, return_inverse=True)[1]
    sizes = np.bincount(block)
    if by_row:
        if argument == "mismatch_rate":
            value = _gamma_by_row(value, block, sizes)
        return Hamming(block, None), with_length(value, n)

    key = np.where(sizes[block] > 1, entry * (n + 1) + sizes[block], 0)
    _, first, level = np.unique(key, return_index=True, return_inverse=True)
    structure = Hamming(block, level)
    if isinstance(value, Constant):
        value = pt.constant(value.data.ravel()[entry[first]])
    else:
        value = with_length(value.ravel()[entry[first]], len(first))
    if argument == "mismatch_rate":
        value = apply_kernel(hamming.gamma_for_rate, value, structure.level_sizes, elementwise=True)
    return structure, value


def _blocks(n: Any, blocks: Any, marks: Mapping[str, Any]) -> tuple[np.ndarray, pd.Index]:
    if blocks is None:
        masks = [x for x in marks.values() if np.asarray(to_pandas(x)).dtype == bool]
        if n is None and not masks:
            raise ValueError("Give `n`, the number of rows, or `blocks`.")
        n = len(masks[0]) if n is None else inputs.whole_number(n, "n", 1)
        return np.zeros(n, int), pd.RangeIndex(1)
    block, labels = inputs.block_codes(blocks)
    if n is not None and inputs.whole_number(n, "n", 1) != len(block):
        raise ValueError(f"`blocks` has {len(block)} labels, but `n` is {n}.")
    return block, labels


def _length(value: TensorVariable, argument: str) -> int:
    shape = value.type.shape
    if None in shape:
        shape = tuple(draw(value.shape, mode="FAST_COMPILE").tolist())
    if len(shape) > 1:
        raise ValueError(f"`{argument}` must be one number or a vector; its shape is {shape}.")
    return shape[0] if shape else 1


def _entries(
    keys: pd.Index | None, length: int, blocks: pd.Index, n: int, argument: str, coded: bool
) -> np.ndarray:
    """Each block's entry. If `coded`, whole numbers may stand for coords, as is usual in PyMC."""
    count = len(blocks)
    if keys is not None and length == count == 1:
        keys = None if blocks.equals(pd.RangeIndex(1)) else keys
    if keys is not None and not set(keys) & set(blocks):
        if coded and blocks.dtype.kind in "iu" and 0 <= blocks.min() <= blocks.max() < length:
            return blocks.to_numpy()
        keys = None if keys.equals(pd.RangeIndex(length)) else keys
    if keys is not None and (length == count or not keys.equals(pd.RangeIndex(length))):
        return block_places(keys, blocks, argument)
    if length not in (1, count):
        raise ValueError(
            f"`{argument}` must be one number, one for each block ({count}) or one for each "
            f"row ({n}); its shape is {(length,)}."
        )
    return np.arange(count) % length


def with_length(value: TensorVariable, length: int) -> TensorVariable:
    return value if value.type.shape == (length,) else pt.specify_shape(value, length)


def _check_rates(rates: np.ndarray, unit: str) -> None:
    valid = (rates < 1) & (rates >= 0)
    if not valid.all():
        bad = np.argmin(valid)
        where = f" at {unit} {bad}" if rates.size > 1 else ""
        raise ValueError(
            f"`mismatch_rate` must be a share between 0 and 1, and is {rates.flat[bad]:g}{where}."
        )


def _gamma_by_row(rate: TensorVariable, block: np.ndarray, sizes: np.ndarray) -> TensorVariable:
    """Each row's log odds of staying, shifted so that its block expects the sum of its rates."""
    constant = isinstance(rate, Constant)
    rate = pt.where(sizes[block] > 1, rate, 0.5)
    # A sampler's logistic transform can round to either end.
    rate = pt.where((rate < 0) | (rate > 1), np.nan, pt.clip(rate, 1e-12, 1 - 1e-9))
    members, starts = np.argsort(block, kind="stable"), np.append(0, sizes.cumsum())
    parts = apply_kernel(weighted_hamming.shift_for_rates, rate, members, starts, elementwise=True)
    shift = pt.zeros(len(sizes), dtype="float64")[block].inc(parts)
    gamma = shift[block] - pt.log(rate / (1 - rate))
    return pt.constant(gamma.eval(mode="FAST_COMPILE")) if constant else gamma


def gamma_for_tail(n: int, mismatches: int, probability: float = 0.05) -> float:
    """A gamma under which `mismatches` or more displaced rows have at most this probability.

    Wang, Ben-David and Slawski show that gamma = (1 + δ) log n gives
    P(k or more displaced) ≤ exp(−k δ log n). The bound is loose, and suits a handful of
    mismatches; for a share of the file, pass `mismatch_rate` to the prior.

    Examples
    --------
    >>> round(gamma_for_tail(1000, 10, 0.05), 2)
    7.21
    """
    n, mismatches = inputs.whole_number(n, "n", 3), inputs.whole_number(mismatches, "mismatches", 2)
    if mismatches >= n:
        raise ValueError(f"`mismatches` must be below n = {n}; got {mismatches}.")
    if not 0 < probability < 1:
        raise ValueError(f"`probability` must be between 0 and 1; got {probability}.")
    return float(np.log(n) - np.log(probability) / mismatches)


def mismatch_distribution(
    n: int | None = None,
    *,
    mismatch_rate: Any = None,
    gamma: Any = None,
    blocks: Any = None,
    safe: Any = None,
) -> np.ndarray:
    """The prior probability of 0, 1, ..., n displaced rows under `HammingPermutation`.

    It takes that prior's arguments, with one fixed rate or gamma, or one for each block.

    Examples
    --------
    >>> mismatch_distribution(3, gamma=0.0).round(3).tolist()
    [0.167, 0.0, 0.5, 0.333]
    """
    structure, by_level = hamming_prior(n, mismatch_rate, gamma, blocks, safe)
    if structure.by_row or not isinstance(by_level, Constant):
        raise ValueError(
            "The exact law needs a fixed `mismatch_rate` or `gamma` for each block. Otherwise, "
            "count the mismatches in pm.sample_prior_predictive()."
        )
    laws: list[np.ndarray] = []
    for size, count, own_gamma in zip(*structure.normaliser.arrays, by_level.data, strict=True):
        laws += [hamming.count_probabilities(size, own_gamma)] * count * int(size > 1)
    while len(laws) > 1:
        pairs = map(_convolve, laws[::2], laws[1::2])
        laws = [*pairs, *laws[len(laws) // 2 * 2 :]]
    law = laws[0] if laws else np.ones(1)
    return np.pad(law, (0, structure.n + 1 - len(law)))


def _convolve(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Directly while that is cheap, which keeps tiny probabilities exact."""
    method = "direct" if len(first) * len(second) < 10**7 else "fft"
    return signal.convolve(first, second, method=method).clip(0)
