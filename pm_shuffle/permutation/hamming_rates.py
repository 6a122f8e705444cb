"""From a Hamming prior's arguments to its structure and gamma, and what they imply."""

from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pymc import draw
from pytensor.graph import Constant
from pytensor.tensor import TensorVariable

from pm_shuffle.permutation import inputs
from pm_shuffle.permutation.arrays import hamming
from pm_shuffle.permutation.arrays.structures import Hamming
from pm_shuffle.permutation.graph.ops import apply_kernel


def hamming_prior(
    n: Any, mismatch_rate: Any, gamma: Any, blocks: Any, safe: Any
) -> tuple[Hamming, TensorVariable]:
    """The structure, and gamma for each of its levels."""
    if (mismatch_rate is None) == (gamma is None):
        raise ValueError("Give exactly one of `mismatch_rate` and `gamma`.")
    block, labels = _blocks(n, blocks, safe)
    n = len(block)
    argument = "gamma" if mismatch_rate is None else "mismatch_rate"
    value = gamma if mismatch_rate is None else mismatch_rate
    value = inputs.parameter(inputs.by_label(value, labels, argument), argument)
    length = _length(value, argument, n, len(labels))
    by_row = length == n and n > len(labels)
    entry = np.arange(n) if by_row else block if length > 1 else np.zeros(n, int)

    still = np.zeros(n, bool) if safe is None else inputs.safe_rows(safe, n)
    if argument == "mismatch_rate" and isinstance(value, Constant):
        _check_rates(value.data, "row" if by_row else "block")
        still |= value.data.ravel()[entry] == 0
    # A row that cannot move is a block of its own.
    block = np.unique(np.where(still, len(labels) + np.arange(n), block), return_inverse=True)[1]
    sizes = np.bincount(block)
    if by_row:
        if argument == "mismatch_rate":
            value = _gamma_by_row(value, block, sizes)
        return Hamming(block, None), _with_length(value, n)

    key = np.where(sizes[block] > 1, entry * (n + 1) + sizes[block], 0)
    _, first, level = np.unique(key, return_index=True, return_inverse=True)
    structure = Hamming(block, level)
    if isinstance(value, Constant):
        value = pt.constant(value.data.ravel()[entry[first]])
    else:
        value = _with_length(value.ravel()[entry[first]], len(first))
    if argument == "mismatch_rate":
        value = apply_kernel(hamming.gamma_for_rate, value, structure.level_sizes, elementwise=True)
    return structure, value


def _blocks(n: Any, blocks: Any, safe: Any) -> tuple[np.ndarray, pd.Index]:
    if blocks is None:
        if n is None and (safe is None or np.asarray(safe).dtype != bool):
            raise ValueError("Give `n`, the number of rows, or `blocks`.")
        n = len(safe) if n is None else inputs.whole_number(n, "n", 1)
        return np.zeros(n, int), pd.RangeIndex(1)
    block, labels = inputs.block_codes(blocks)
    if n is not None and inputs.whole_number(n, "n", 1) != len(block):
        raise ValueError(f"`blocks` has {len(block)} labels, but `n` is {n}.")
    return block, labels


def _length(value: TensorVariable, argument: str, n: int, blocks: int) -> int:
    shape = value.type.shape
    if None in shape:
        shape = tuple(draw(value.shape, mode="FAST_COMPILE").tolist())
    if shape not in ((), (1,), (blocks,), (n,)):
        raise ValueError(
            f"`{argument}` must be one number, one for each block ({blocks}) or one for each "
            f"row ({n}); its shape is {shape}."
        )
    return shape[0] if shape else 1


def _with_length(value: TensorVariable, length: int) -> TensorVariable:
    return value if value.type.shape == (length,) else pt.specify_shape(value, length)


def _check_rates(rates: np.ndarray, unit: str) -> None:
    valid = (rates < 1) & (rates >= 0 if rates.size > 1 else rates > 0)
    if not valid.all():
        bad = np.argmin(valid)
        where = f" at {unit} {bad}" if rates.size > 1 else ""
        raise ValueError(
            f"`mismatch_rate` must be a share between 0 and 1, and is {rates.flat[bad]:g}{where}."
        )


def _gamma_by_row(rate: TensorVariable, block: np.ndarray, sizes: np.ndarray) -> TensorVariable:
    """The block's gamma at its mean rate, shifted by each row's log odds: exact for equal rates."""
    constant = isinstance(rate, Constant)
    rate = pt.where(sizes[block] > 1, rate, 0.5)
    # A sampler's logistic transform can round to either end.
    rate = pt.where((rate < 0) | (rate > 1), np.nan, pt.clip(rate, 1e-30, 1 - 1e-12))
    mean = pt.zeros(len(sizes), dtype="float64")[block].inc(rate) / sizes
    shared = apply_kernel(hamming.gamma_for_rate, mean, sizes, elementwise=True)
    gamma = (shared + pt.log(mean / (1 - mean)))[block] - pt.log(rate / (1 - rate))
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
    if len(first) * len(second) < 10**7:
        return np.convolve(first, second)
    size = len(first) + len(second) - 1
    return np.fft.irfft(np.fft.rfft(first, size) * np.fft.rfft(second, size), size).clip(0)
