"""Turn what users pass to the priors into arrays, or say what is wrong with it."""

from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.type import RandomType
from scipy import sparse

from pm_shuffle.backend.frames import to_pandas
from pm_shuffle.permutation.core.assignment import entry_rows, name_rows
from pm_shuffle.permutation.core.scores import pair_scores
from pm_shuffle.permutation.structures import FalseLinks, Structure

MOST_DENSE_PAIRS = 25_000_000


def fixed(value: Any, argument: str) -> Any:
    """Refuse a tensor that could change after the prior has been built on it."""
    if isinstance(value, Constant):
        return value.data
    if isinstance(value, Variable):
        raise ValueError(
            f"`{argument}` must be fixed numbers, not a tensor or pm.Data: the prior is built on "
            "it once. Only `gamma` and `mismatch_rate` can vary."
        )
    return to_pandas(value)


def numbers(value: Any, argument: str) -> np.ndarray:
    value = fixed(value, argument)
    try:
        if isinstance(value, pd.Series | pd.DataFrame):
            return value.to_numpy(float, na_value=np.nan)
        return np.ma.filled(np.ma.asarray(value, float), np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{argument}` must hold numbers: {error}") from None


def whole_number(value: Any, argument: str, least: int) -> int:
    number = numbers(value, argument)
    if number.ndim or not least <= number < 2**31 - 1 or number != int(number):
        raise ValueError(f"`{argument}` must be a whole number, {least} or more; got {value}.")
    return int(number)


def outside_score(value: Any) -> float:
    outside = numbers(value, "outside")
    if outside.ndim or not outside < np.inf:
        raise ValueError(f"`outside` must be one number, or -inf to forbid; got {value}.")
    return float(outside)


def score_table(scores: Any) -> sparse.csr_array:
    """A table with sorted columns, in which stored zeros stay stored."""
    scores = fixed(scores, "scores")
    shape = np.shape(scores)
    if len(shape) != 2 or 0 in shape:
        raise ValueError(f"`scores` must be a matrix with rows and columns; its shape is {shape}.")
    if sparse.issparse(scores):
        if scores.format in ("dia", "bsr") and scores.count_nonzero() < scores.nnz:
            raise ValueError(
                f"`scores` holds zeros, which in the {scores.format.upper()} format may be scores "
                "or padding. List the allowed pairs: coo_array((scores, (rows, columns)), shape)."
            )
        entries = sparse.coo_array(scores)
        table = sparse.csr_array((entries.data.astype(float), entries.coords), shape=shape)
        if table.nnz < entries.nnz:
            pairs = pd.DataFrame({"row": entries.row, "column": entries.col})
            row, column = pairs[pairs.duplicated()].iloc[0]
            raise ValueError(f"`scores` stores row {row}, column {column} more than once.")
        table.sort_indices()
    elif shape[0] * shape[1] > MOST_DENSE_PAIRS:
        raise ValueError(
            f"Dense `scores` are limited to {MOST_DENSE_PAIRS:,} pairs, and these have shape "
            f"{shape}. Pass the plausible pairs as a scipy.sparse matrix."
        )
    else:
        columns = np.tile(np.arange(shape[1], dtype=np.int32), shape[0])
        indptr = np.arange(shape[0] + 1, dtype=np.int32) * shape[1]
        table = sparse.csr_array((numbers(scores, "scores").ravel(), columns, indptr), shape=shape)
    if len(bad := np.flatnonzero(~(table.data < np.inf))):
        raise ValueError(
            f"`scores` is {table.data[bad[0]]} at row {entry_rows(table)[bad[0]]}, column "
            f"{table.indices[bad[0]]}. NaN and +inf are not scores; -inf forbids a pair."
        )
    return table


def block_codes(blocks: Any, argument: str = "blocks") -> tuple[np.ndarray, pd.Index]:
    """Number the blocks in the sorted order of their labels, and return the labels too."""
    given, blocks = blocks, fixed(blocks, argument)
    if isinstance(blocks, pd.Index):
        blocks = blocks.to_frame(index=False)
    elif isinstance(blocks, list | tuple) and len(blocks) and hasattr(blocks[0], "__array__"):
        # A list of columns, as `groupby` takes; a list of tuples is one label a row.
        blocks = dict(enumerate(map(np.asarray, blocks))) if np.ndim(blocks[0]) else blocks
    try:
        frame = pd.DataFrame(blocks).reset_index(drop=True)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{argument}` must give one label for each row: {error}") from None
    if frame.empty:
        raise ValueError(f"`{argument}` must give one label for each row, and is empty.")
    if len(missing := np.flatnonzero(frame.isna().any(axis=1))):
        raise ValueError(f"`{argument}` has no label for {name_rows(missing)}.")
    frame.columns = pd.RangeIndex(frame.shape[1])
    if not isinstance(given, pd.Series | pd.DataFrame | pd.Categorical | pd.Index):
        # Polars and Arrow list their categories as they first appear.
        frame = frame.apply(lambda x: x if getattr(x.dtype, "ordered", True) else np.asarray(x))
    for labels in (x.drop_duplicates() for _, x in frame.items() if x.dtype == object):
        if len(twins := labels[labels.map(str).duplicated()]):
            raise ValueError(f"`{argument}` has {twins.iloc[0]} as text and as a number. Use one.")
    groups = frame.groupby(list(frame.columns), observed=True, sort=True)
    return groups.ngroup().to_numpy(), groups.size().index


def marked_rows(given: Any, n: int, argument: str) -> np.ndarray:
    """A mask, from a mask (booleans, or a 0 or 1 for each row) or from row numbers."""
    marks = numbers(given, argument)
    if len(missing := np.flatnonzero(np.isnan(marks))):
        raise ValueError(f"`{argument}` is missing for {name_rows(missing)}.")
    if marks.shape == (n,) and np.isin(marks, (0, 1)).all():
        return marks == 1
    listing = np.asarray(given).dtype != bool and marks.ndim == 1 and len(set(marks)) == len(marks)
    if not listing or not np.isin(marks, np.arange(n)).all():
        raise ValueError(
            f"`{argument}` must be {n} booleans or distinct row numbers below {n}; "
            f"its shape is {marks.shape}."
        )
    return np.isin(np.arange(n), marks)


def parameter(value: Any, argument: str) -> TensorVariable:
    """A float64 tensor, which is a Constant if the value is known now."""
    if isinstance(value, Variable) and hasattr(value.type, "dims"):  # of pymc.dims
        value = value.values  # type: ignore[attr-defined]
    if isinstance(value, Variable) and not isinstance(value, Constant):
        return pt.as_tensor(value).astype("float64")
    array = numbers(value, argument)
    if len(bad := np.flatnonzero(~np.isfinite(array))):
        where = f" at row {bad[0]}" if array.ndim else ""
        raise ValueError(f"`{argument}` must be finite, and is {array.flat[bad[0]]}{where}.")
    return pt.constant(array, dtype="float64")


def is_random(value: TensorVariable) -> bool:
    return any(isinstance(ancestor.type, RandomType) for ancestor in ancestors([value]))


def check_pairings(values: Any, structure: Structure, argument: str) -> None:
    """Say why an array is not an allowed pairing, or a stack of them."""
    n, unmatched, scores = structure.n, structure.no_partner, structure.scores
    array = numbers(values, argument)
    if array.ndim == 0 or array.shape[-1] != n:
        raise ValueError(
            f"`{argument}` must have {n} entries a pairing; its shape is {array.shape}."
        )
    top = structure.columns - 1
    least = -structure.columns if structure.pool and scores.unmatched >= 0 else 0
    for number, pairing in enumerate(array.reshape(-1, n)):
        where = f"`{argument}`" + (f" (pairing {number})" if array.ndim > 1 else "")
        whole = (pairing >= least) & (pairing <= top) & (pairing == np.round(pairing))
        if not whole.all():
            row = np.argmin(whole)
            raise ValueError(
                f"{where} has {pairing[row]:g} at row {row}: entries are whole numbers, "
                f"{least} to {top}."
            )
        pairing = pairing.astype(np.int32)
        partners = structure.partners(pairing)
        shared = (np.bincount(partners)[partners] > 1) & (partners != unmatched)
        if shared.any():
            column = pairing[np.argmax(shared)]
            rows = name_rows(np.flatnonzero(pairing == column))
            raise ValueError(f"{where} is not one to one: {rows} all take column {column}.")
        if isinstance(structure, FalseLinks):
            forbidden = np.where(partners < n, structure.known > 0, structure.known < 0)
            forbidden |= scores.block[pairing] != scores.block
        else:
            forbidden = pair_scores(scores, np.arange(n), partners) == -np.inf
        if forbidden.any():
            row = forbidden.argmax()
            raise ValueError(
                f"{where} pairs row {row} with column {pairing[row]}, which is forbidden."
            )
