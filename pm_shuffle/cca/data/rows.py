"""Rows of answers that are visited a chunk at a time, in memory or in a Dask DataFrame."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from narwhals.dependencies import is_dask_dataframe

from pm_shuffle.cca.data.answers import Answers, Summand, match_columns, read_answers
from pm_shuffle.cca.data.encoding import Encoding, infer_encoding


@dataclass(frozen=True)
class DaskAnswers:
    """Answers in a Dask DataFrame. Only sums leave the partitions."""

    frame: Any
    encoding: Encoding
    weights: dict[str, Any]

    @property
    def codes(self) -> np.ndarray:
        """The rows that are in memory: none."""
        return np.empty((0, len(self.encoding.levels)), dtype=np.int8)

    def total(self, summand: Summand, width: int) -> np.ndarray:
        """Sum a function over chunks of rows. It needs ``width`` numbers of memory a row."""
        import dask

        encoding, weights = self.encoding, self.weights

        def add_up(partition: pd.DataFrame) -> np.ndarray:
            answers = read_answers(partition, encoding.items, encoding=encoding, **weights)
            return answers.total(summand, width)

        terms = list(map(dask.delayed(add_up), self.frame.to_delayed()))
        while len(terms) > 1:
            terms = [dask.delayed(sum)(terms[at : at + 4]) for at in range(0, len(terms), 4)]
        return terms[0].compute()


Rows = Answers | DaskAnswers


def read_rows(data: Any, items: Sequence[Any], **options: Any) -> Rows:
    """Read as `read_answers` does, but leave a Dask DataFrame in its partitions."""
    if not is_dask_dataframe(data):
        return read_answers(data, items, **options)

    import dask

    weights = {name: options.pop(name, None) for name in ("weights", "sampling_weights")}
    for argument, value in weights.items():
        if not isinstance(value, str | None):
            raise ValueError(f"With a Dask DataFrame, {argument} must be the name of a column.")
    columns = match_columns(data.columns, [*items, *filter(None, weights.values())])
    frame = data[list(dict.fromkeys(columns.values()))]

    def count(partition: pd.DataFrame) -> list[pd.Series]:
        return [partition[columns[item]].value_counts(dropna=False) for item in items]

    parts = dask.compute(*map(dask.delayed(count), frame.to_delayed()))
    counts = dict(zip(items, map(add_counts, zip(*parts, strict=True)), strict=True))
    return DaskAnswers(frame, infer_encoding(counts, **options), weights)


def add_counts(counts: Sequence[pd.Series]) -> pd.Series:
    """Add up the partitions' ``value_counts`` of one column."""
    return pd.concat(counts).groupby(level=0, sort=False, observed=False, dropna=False).sum()
