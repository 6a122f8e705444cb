"""The column that says which group each row belongs to."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pm_shuffle.cca.data.answers import Answers, as_table, match_columns, read_answers
from pm_shuffle.cca.data.encoding import NO_ANSWER, Encoding, plain_value, spelling_key
from pm_shuffle.cca.data.rows import Rows, add_counts


@dataclass(frozen=True)
class Grouping:
    """A column's name, and the labels of its groups. The first group sets the factors' scale."""

    column: Any
    labels: list[Any]

    def encode(self, table: pd.DataFrame, encoding: Encoding) -> np.ndarray:
        """Return the place of each row's group, or −1 for a row with no group and no answer."""
        known = {spelling_key(label): place for place, label in enumerate(self.labels)}
        positions, values = pd.factorize(_column(table, self.column))
        for position, value in enumerate(values):
            if spelling_key(value) not in [*known, None]:
                raise ValueError(
                    f"Row {table.index[positions == position].tolist()[0]!r} has the unknown group "
                    f"{plain_value(value)!r} in {self.column!r}. The fit has {self.labels}."
                )
        places = np.array([*(known.get(spelling_key(value), -1) for value in values), -1])
        places = places[positions]
        # An empty line of a spreadsheet needs no group.
        blank = read_answers(table[places < 0], encoding.items, encoding=encoding)
        for row in blank.index[(blank.codes != NO_ANSWER).any(axis=1)].tolist()[:1]:
            raise ValueError(
                f"Row {row!r} has answers but no group in {self.column!r}. Leave out such rows, "
                "or give them a group of their own."
            )
        return places


def check_column(data: Any, column: Any, items: list[Any]) -> None:
    """Refuse a ``group`` that cannot be a column beside the items."""
    if not isinstance(column, str | int):
        raise ValueError(f"group must be the name of a column, not a {type(column).__name__}.")
    if str(column).strip() in [str(item).strip() for item in items]:
        raise ValueError(f"group names {column!r}, which is an item.")
    if isinstance(data, np.ndarray | list):
        raise ValueError(f"The groups are in the column {column!r}, so pass a data frame.")


def split_rows(data: Any, rows: Rows, column: Any) -> tuple[Grouping, list[Rows]]:
    """Return the groups of the table from which ``rows`` were read, and the rows of each."""
    encoding = rows.encoding
    if isinstance(rows, Answers):
        table = as_table(data, encoding.items)[0]
        grouping = _find_groups(column, _column(table, column).value_counts())
        places = grouping.encode(table, encoding)
        return grouping, [rows.take(places == place) for place in range(len(grouping.labels))]

    import dask

    name = match_columns(data.columns, [column])[column]
    frame = data[list(dict.fromkeys([*rows.frame.columns, name]))]
    counts = dask.compute(*(part[name].value_counts() for part in frame.to_delayed()))
    grouping = _find_groups(column, add_counts(counts))

    def select(partition: pd.DataFrame, place: int) -> pd.DataFrame:
        return partition[grouping.encode(partition, encoding) == place]

    frames = (frame.map_partitions(select, at, meta=frame) for at in range(len(grouping.labels)))
    return grouping, [replace(rows, frame=each) for each in frames]


def _column(table: pd.DataFrame, name: Any) -> pd.Series:
    return table[match_columns(table.columns, [name])[name]]


def _find_groups(column: Any, count: pd.Series) -> Grouping:
    """Order the groups as categories are, or else by value. Each takes its commonest spelling."""
    is_categorical = isinstance(count.index, pd.CategoricalIndex)
    count = count.sort_index() if is_categorical else count
    spellings: dict[Any, Counter[Any]] = {}
    for value, size in count[count > 0].items():
        if (key := spelling_key(value)) is not None:
            spellings.setdefault(key, Counter())[plain_value(value)] += size
    keys = spellings if is_categorical else sorted(spellings, key=lambda x: (isinstance(x, str), x))
    labels = [max(spellings[key].items(), key=lambda x: (x[1], str(x[0])))[0] for key in keys]
    if len(labels) < 2:
        raise ValueError(f"group needs at least two groups, but {column!r} has only {labels}.")
    return Grouping(column, labels)
