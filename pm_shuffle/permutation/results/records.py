"""Record ids: reading them, finding them in a file, and their fingerprint in a trace."""

from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from typing import Any

import numpy as np
import pandas as pd

from pm_shuffle.backend.frames import to_pandas

_BITS = 26  # in each half of a fingerprint, so that a float holds the whole


def read_ids(ids: Any, where: str) -> pd.Index:
    """Undo what reading does: an empty row makes integer ids floats, and commas leave spaces."""
    ids = to_pandas(ids)
    if not isinstance(ids, range) and np.ndim(ids) != 1:
        raise ValueError(f"{where} must be one column of ids, in the file's order.")
    values = np.asarray(ids) if hasattr(ids, "dtype") else list(ids)
    index = pd.Index(values, tupleize_cols=False).infer_objects()
    if index.hasnans:
        raise ValueError(f"{where} has no id at position {index.isna().argmax()}.")
    if index.inferred_type == "string":
        return index.str.strip()
    if index.dtype == object and any(text := [isinstance(each, str) for each in index]):
        raise ValueError(
            f"{where} mixes numbers and text, such as {index[text.index(False)]!r} and "
            f"{index[text.index(True)]!r}, so one record may have two ids. Read all ids as text: "
            "pd.read_csv(..., dtype=str)."
        )
    if index.dtype.kind == "f" and (index % 1 == 0).all():
        if abs(index).max() >= 2 ** (np.finfo(index.dtype).nmant + 1):
            raise ValueError(f"{where} was read as floats, and has lost digits. Read it as text.")
        return index.astype("int64")
    return index


def fingerprint(ids: pd.Index) -> int:
    """The high half tells which records these are, and the low half their order."""
    texts = list(map(str, ids))

    def digest(lines: list[str]) -> int:
        return int(sha256("\n".join(lines).encode()).hexdigest(), 16) % 2**_BITS

    return digest(sorted(texts)) << _BITS | digest(texts)


def _keys(file: pd.DataFrame) -> Iterator[tuple[Any, pd.Index]]:
    """The index and the columns that could be ids, by name."""
    columns = [(name, x) for name, x in file.items() if x.dtype.kind != "f"]
    for name, values in [(file.index.name, file.index), *columns]:
        with suppress(TypeError, ValueError):
            if values.is_unique:
                yield name, read_ids(values, "")


def id_columns(file: pd.DataFrame, expected: int) -> list[Any]:
    """The names of the columns that hold the ids of a fingerprint, in its order."""
    return [name for name, ids in _keys(file) if fingerprint(ids) == expected]


def check_order(file: pd.DataFrame, expected: int, argument: str) -> None:
    """Refuse a file that shows the ids of a fingerprint in another order."""
    counted = isinstance(file.index, pd.RangeIndex)
    found = [fingerprint(ids) for name, ids in _keys(file) if name is not None or not counted]
    if expected not in found and any(each >> _BITS == expected >> _BITS for each in found):
        raise ValueError(
            f"`{argument}` is not in the order of the ids that the model was built on. Use the "
            "`relink` method of its scores, which joins by id."
        )


def by_id(given: Any, ids: pd.Index, argument: str) -> pd.DataFrame:
    """A file's rows in the order of `ids`, which it has in its index or in a column."""
    file = pd.DataFrame(to_pandas(given))
    stem = str(ids.name).removesuffix("_l").removesuffix("_r")
    # An index without a name may be mere row numbers, so a column of ids comes first.
    indexed = isinstance(given, pd.DataFrame | pd.Series)
    indexed &= stem not in file.columns or file.index.dtype.kind != "i"
    places = {
        name: rows
        for name, key in _keys(file)
        if (indexed or name is not None) and key.is_unique
        if (rows := key.get_indexer(ids)).min() >= 0
    }
    if not places:
        raise ValueError(
            f"`{argument}` must have each record's id once, in its index or in a column. The ids "
            f"are {ids[:3].tolist()}, ... ({ids.dtype})."
        )
    named = [x for x in (file.index.name, ids.name, stem) if x is not None and x in places]
    rows, *others = [places[named[0]]] if named else places.values()
    if any((rows != each).any() for each in others):
        raise ValueError(
            f"The ids of `{argument}` could be any of {[x or 'its index' for x in places]}. Call "
            f"the right one {stem!r}."
        )
    return file.iloc[rows].set_axis(ids).reset_index(drop=ids.name in file.columns)
