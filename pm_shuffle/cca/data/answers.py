"""Reading a user's table of answers, and its weights, into arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd

from pm_shuffle.cca.data.encoding import NO_ANSWER, Declared, Encoding, infer_encoding


@dataclass(frozen=True)
class Answers:
    """A table of answers as codes.

    Attributes
    ----------
    codes : ndarray of int8, shape (rows, items)
        0 to K − 1, and −1 for no answer.
    encoding : Encoding
        What the codes stand for.
    index : pandas.Index
        The rows' labels.
    frequency : ndarray or None
        How many respondents each row stands for.
    sampling : ndarray or None
        Each respondent's sampling weight, on the user's scale.
    """

    codes: np.ndarray
    encoding: Encoding
    index: pd.Index
    frequency: np.ndarray | None = None
    sampling: np.ndarray | None = None


def read_answers(
    data: Any,
    items: Sequence[Any],
    *,
    levels: Declared = None,
    missing: Declared = None,
    weights: Any = None,
    sampling_weights: Any = None,
    encoding: Encoding | None = None,
    scale_size: int | None = None,
) -> Answers:
    """Read a table of answers.

    Parameters
    ----------
    data : DataFrame, Series, dict or array
        A DataFrame is matched by column name, and a Series or a dict of single values is
        one row. An array has a column for each item, in order; unless ``levels`` is given,
        it holds the codes 0 to K − 1, with −1 or NaN for no answer.
    items : sequence
        The items' names.
    levels, missing : list or mapping, optional
        Levels from low to high, and values that mean no answer: one list for all items,
        or a list for each of some items.
    weights, sampling_weights : column name or array, optional
        Frequency weights, which count respondents, and sampling weights, whose scale is free.
    encoding : Encoding, optional
        The encoding of earlier data, to apply to these rows. It replaces ``levels`` and
        ``missing``.
    scale_size : int, optional
        The number of levels of the longest scale, if the model's parameters fix it.
    """
    labelled = isinstance(data, pd.DataFrame | pd.Series | dict)
    table = _as_table(data) if labelled else _array_as_table(data, items)
    columns = {item: table[name] for item, name in match_columns(table.columns, items).items()}
    holds_codes = not labelled and levels is None and _is_numeric(table)
    if holds_codes:
        columns = {item: column.mask(column == NO_ANSWER) for item, column in columns.items()}

    if encoding is None:
        if not len(table):
            raise ValueError("The data have no rows.")
        counts = {item: column.value_counts() for item, column in columns.items()}
        origin = 0 if holds_codes else None
        encoding = infer_encoding(counts, levels, missing, scale_size=scale_size, origin=origin)
    reader = encoding
    if holds_codes:
        ranges = {item: list(range(len(scale))) for item, scale in encoding.levels.items()}
        reader = Encoding(ranges, encoding.missing)
    codes = np.empty((len(table), len(items)), dtype=np.int8)
    for position, (item, column) in enumerate(columns.items()):
        codes[:, position] = reader.encode_column(item, column)

    frequency = _read_weights(weights, table, codes, "weights")
    if frequency is not None and (fractional := frequency != np.round(frequency)).any():
        raise ValueError(
            f"weights counts respondents, but row {table.index[fractional].tolist()[0]!r} has "
            f"{frequency[fractional][0]}. Pass survey weights as sampling_weights=."
        )
    sampling = _read_weights(sampling_weights, table, codes, "sampling_weights")
    return Answers(codes, encoding, table.index, frequency, sampling)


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


def _as_table(data: pd.DataFrame | pd.Series | dict[Any, Any]) -> pd.DataFrame:
    if isinstance(data, pd.Series):
        return data.to_frame().T
    if isinstance(data, dict):
        return pd.DataFrame(data if any(map(np.ndim, data.values())) else [data])
    return data


def _array_as_table(data: Any, items: Sequence[Any]) -> pd.DataFrame:
    array = np.atleast_2d(data)
    if array.ndim != 2 or array.shape[1] != len(items):
        raise ValueError(
            f"The answers must be a DataFrame, or an array with a column for each of the "
            f"{len(items)} items, not a {type(data).__name__} of shape {np.shape(data)}."
        )
    return pd.DataFrame(array, columns=list(items)).infer_objects()


def _is_numeric(table: pd.DataFrame) -> bool:
    return all(map(pd.api.types.is_numeric_dtype, table.dtypes))


def _read_weights(
    weights: Any, table: pd.DataFrame, codes: np.ndarray, argument: str
) -> np.ndarray | None:
    if weights is None:
        return None
    if isinstance(weights, str):
        weights = table[match_columns(table.columns, [weights])[weights]]
    if np.shape(weights) != (len(table),):
        raise ValueError(
            f"{argument} must have one entry for each of the {len(table)} rows, "
            f"not the shape {np.shape(weights)}."
        )
    given = pd.Series(weights)
    # A Series with the same labels in another order is aligned, as pandas would do.
    same_rows = table.index.is_unique and table.index.isin(given.index).all()
    if isinstance(weights, pd.Series) and same_rows:
        given = given.reindex(table.index)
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
