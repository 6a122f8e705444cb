"""Reading a user's table of answers, and its weights, into arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pm_shuffle.backend.frames import to_pandas
from pm_shuffle.cca.data.encoding import (
    NO_ANSWER,
    Declared,
    Encoding,
    check_blanked_level,
    infer_encoding,
)
from pm_shuffle.cca.item_graph import ItemGraph

# Takes codes, each row's total weight, and the total of its respondents' squared weights.
Summand = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]

_CHUNK_ENTRIES = 4_000_000
# Among a few new rows, a level can be absent and an answer blank by chance.
_MANY_BLANKS = 5


@dataclass(frozen=True)
class Answers:
    """Rows of answers as codes from 0 to K − 1, and −1 for none, with what those stand for.

    ``weight`` is the total sampling weight of the respondents that a row stands for, and
    ``square`` the total of their squared weights.
    """

    codes: np.ndarray
    encoding: Encoding
    index: pd.Index
    weight: np.ndarray
    square: np.ndarray

    def take(self, rows: np.ndarray) -> "Answers":
        """Return some of the rows."""
        kept = self.index[rows], self.weight[rows], self.square[rows]
        return Answers(self.codes[rows], self.encoding, *kept)

    def total(self, summand: Summand, width: int) -> np.ndarray:
        """Sum a function over chunks of rows. It needs ``width`` numbers of memory a row."""
        size = max(_CHUNK_ENTRIES // width, 256)
        # An empty partition still gives zeros of the right shape.
        chunks = (slice(at, at + size) for at in range(0, max(len(self.codes), 1), size))
        terms = (summand(self.codes[rows], self.weight[rows], self.square[rows]) for rows in chunks)
        return reduce(np.add, terms)


def read_answers(
    data: Any,
    items: Sequence[Any],
    *,
    weights: Any = None,
    sampling_weights: Any = None,
    encoding: Encoding | None = None,
    is_new: bool = False,
    **declared: Any,
) -> Answers:
    """Read a table into memory, by the ``encoding`` of earlier data or else by `infer_encoding`.

    An array of numbers holds codes, with −1 or NaN for no answer, unless its levels are
    declared, or were other numbers in the earlier data. ``is_new`` rows had no part in the
    encoding.
    """
    table, is_array = as_table(data, items)
    columns = {item: table[name] for item, name in match_columns(table.columns, items).items()}
    holds_codes = is_array and all(map(pd.api.types.is_numeric_dtype, table.dtypes))
    continuous = encoding.continuous if encoding else declared.get("continuous", ())
    levels = declared.get("levels")
    holds_codes &= levels is None or (isinstance(levels, Mapping) and {*levels} <= {*continuous})
    reader = encoding.as_codes() if encoding and holds_codes else None
    if holds_codes and (reader or encoding is None):
        columns = columns | {
            item: x.mask(x == NO_ANSWER) for item, x in columns.items() if item not in continuous
        }
    if encoding is None:
        if not len(table):
            raise ValueError("The data have no rows.")
        counts = {item: column.value_counts(dropna=False) for item, column in columns.items()}
        encoding = infer_encoding(counts, holds_codes=holds_codes, **declared)
    elif is_new and not reader:
        for item, column in columns.items():
            if isinstance(encoding.levels[item][0], str):
                count = column.value_counts(dropna=False)
                check_blanked_level(item, encoding.levels[item], count, _MANY_BLANKS)
    codes = np.column_stack([(reader or encoding).encode_column(*each) for each in columns.items()])

    frequency = _read_weights(weights, table, codes, "weights")
    if (fractional := frequency != np.round(frequency)).any():
        raise ValueError(
            f"weights counts respondents, but row {table.index[fractional].tolist()[0]!r} has "
            f"{frequency[fractional][0]}. Pass survey weights as sampling_weights=."
        )
    sampling = _read_weights(sampling_weights, table, codes, "sampling_weights")
    return Answers(codes, encoding, table.index, frequency * sampling, frequency * sampling**2)


def declared_codes(
    data: Any, graph: ItemGraph, levels: Declared, missing: Declared
) -> dict[str, Any]:
    """Return ``levels``, ``missing`` and ``continuous``, filled in with what the graph carries."""
    # An array of numbers holds codes in place of levels that are words.
    measured = {item: scale for item, scale in graph.levels.items() if item in graph.continuous}
    scales = [scale for item, scale in graph.levels.items() if item not in measured]
    words = all(isinstance(level, str) for scale in scales for level in scale)
    is_coded = (
        scales
        and words
        and isinstance(data, np.ndarray | list)
        and np.asarray(data).dtype.kind in "iufb"
    )

    def filled(own: dict[Any, Any], given: Declared) -> Declared:
        if not own or not isinstance(given, Mapping | None):
            return given
        return own | dict(given or {})

    return {
        "levels": filled(measured if is_coded else graph.levels, levels),
        "missing": filled(graph.missing, missing),
        "continuous": graph.continuous,
    }


def as_table(data: Any, items: Sequence[Any]) -> tuple[pd.DataFrame, bool]:
    """Return the data with named columns, and whether they were an array."""
    # A pandas table may repeat a name among columns that are no items, which others refuse.
    table = data if isinstance(data, pd.DataFrame | pd.Series) else to_pandas(data)
    if isinstance(data, xr.DataArray) and data.ndim in (1, 2) and data.dims[-1] in data.coords:
        table = data.to_pandas()
    if isinstance(table, Mapping):
        table = pd.DataFrame(dict(table) if any(map(np.ndim, table.values())) else [dict(table)])
    if isinstance(table, pd.Series):
        table = table.to_frame().T
    if isinstance(table, pd.DataFrame):
        return table, isinstance(data, xr.DataArray)
    array = np.atleast_2d(data)
    if array.ndim != 2 or array.shape[1] != len(items):
        raise ValueError(
            f"The answers must be a data frame, or an array with a column for each of the "
            f"{len(items)} items, not a {type(data).__name__} of shape {np.shape(data)}."
        )
    return pd.DataFrame(array, columns=list(items)).infer_objects(), True


def match_columns(columns: Sequence[Any], items: Sequence[Any]) -> dict[Any, Any]:
    """Return the name of each item's column, allowing for spaces around a header and its case."""
    wanted = {str(item).strip() for item in items}
    exact: dict[str, list[Any]] = {}
    folded: dict[str, list[Any]] = {}
    for column in columns:
        name = str(column).strip()
        table, key = (exact, name) if name in wanted else (folded, name.casefold())
        table.setdefault(key, []).append(column)
    found = {
        item: exact.get(str(item).strip()) or folded.get(str(item).strip().casefold(), [])
        for item in items
    }
    if absent := [item for item in items if not found[item]]:
        close = get_close_matches(str(absent[0]).casefold(), folded, n=3)
        shown = [folded[name][0] for name in close] or list(columns)[:5]
        advice = " Check read_csv's sep= and skiprows=." if len(absent) == len(items) > 1 else ""
        raise ValueError(
            f"The data have no column for {', '.join(map(repr, absent[:10]))}. "
            f"Their columns include {shown}.{advice}"
        )
    for item, names in found.items():
        if len(names) > 1:
            raise ValueError(f"The data have more than one column for item {item!r}.")
    return {item: names[0] for item, names in found.items()}


def by_label(value: Any, labels: Sequence[Any], name: str, axis: int = 0) -> Any:
    """Return a Series or DataFrame in the order of ``labels``, or name one that does not match."""
    own, wanted = value.axes[axis], pd.Index(labels, tupleize_cols=False)
    if own.equals(wanted):
        return value
    faults = {
        "no entry for": wanted[~wanted.isin(own)],
        "more than one entry for": own[own.duplicated()],
    }
    for fault, named in faults.items():
        if len(named):
            spare = own[~own.isin(wanted)].tolist()[:5]
            raise ValueError(
                f"{name} has {fault} {named.tolist()[0]!r}"
                + (f", and the unknown labels {spare}" if spare else "")
                + ". It is matched by label; to match by position, pass .to_numpy()."
            )
    return value.take(own.to_flat_index().get_indexer(wanted), axis=axis)


def _read_weights(
    weights: Any, table: pd.DataFrame, codes: np.ndarray, argument: str
) -> np.ndarray:
    if weights is None:
        return np.ones(len(table))
    if isinstance(weights, str):
        weights = table[match_columns(table.columns, [weights])[weights]]
    if isinstance(weights, xr.DataArray) and weights.indexes:
        weights = weights.to_pandas()
    if isinstance(weights, pd.Series):
        weights = by_label(weights, table.index, argument)
    if np.shape(weights) != (len(table),):
        raise ValueError(
            f"{argument} must have one entry for each of the {len(table)} rows, "
            f"not the shape {np.shape(weights)}."
        )
    given = pd.Series(to_pandas(weights))
    values = pd.to_numeric(given, errors="coerce").to_numpy(dtype=float, na_value=np.nan)
    # An empty line of a spreadsheet has no answers, and needs no weight.
    values = np.where(np.isnan(values) & (codes == NO_ANSWER).all(axis=1), 0.0, values)
    bad = ~(np.isfinite(values) & (values >= 0))
    if bad.any():
        raise ValueError(
            f"{argument} must be finite and not negative, but row "
            f"{table.index[bad].tolist()[0]!r} has {given[bad].tolist()[0]!r}."
        )
    return values


def distinct_rows(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows of codes, and each row's place among them."""
    # Sorting rows as strings of bytes is several times faster than np.unique along an axis.
    keys = np.ascontiguousarray(codes, dtype=np.int8).view(f"V{codes.shape[1]}").ravel()
    distinct, which = np.unique(keys, return_inverse=True)
    return distinct.view(np.int8).reshape(-1, codes.shape[1]), which
