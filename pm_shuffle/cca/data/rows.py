"""Rows of answers that are visited a chunk at a time, in memory or in a Dask DataFrame."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pandas as pd

from pm_shuffle.cca.data.answers import Answers, match_columns, read_answers
from pm_shuffle.cca.data.encoding import Encoding, infer_encoding

# Takes codes, each row's total weight, and the total of its respondents' squared weights.
Summand = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]

_CHUNK_ENTRIES = 4_000_000


class Rows(Protocol):
    """Answers over which a function can be summed."""

    @property
    def encoding(self) -> Encoding:
        """What the codes stand for."""

    def total(self, summand: Summand, width: int) -> np.ndarray:
        """Sum a function over chunks of rows. It needs ``width`` numbers of memory a row."""


@dataclass(frozen=True)
class MemoryRows:
    """Answers that are held in memory."""

    answers: Answers

    @property
    def encoding(self) -> Encoding:
        """What the codes stand for."""
        return self.answers.encoding

    def total(self, summand: Summand, width: int) -> np.ndarray:
        """Sum a function over chunks of rows. It needs ``width`` numbers of memory a row."""
        answers, size = self.answers, max(_CHUNK_ENTRIES // width, 256)
        result: Any = 0.0
        # An empty partition still gives zeros of the right shape.
        for start in range(0, max(len(answers.codes), 1), size):
            chunk = slice(start, start + size)
            codes = answers.codes[chunk]
            ones = np.ones(len(codes))
            frequency = ones if answers.frequency is None else answers.frequency[chunk]
            sampling = ones if answers.sampling is None else answers.sampling[chunk]
            result += summand(codes, frequency * sampling, frequency * sampling**2)
        return result


@dataclass(frozen=True)
class DaskRows:
    """Answers in a Dask DataFrame. Only sums leave the partitions."""

    frame: Any
    encoding: Encoding
    weights: dict[str, str | None]

    def total(self, summand: Summand, width: int) -> np.ndarray:
        """Sum a function over chunks of rows. It needs ``width`` numbers of memory a row."""
        import dask

        terms = [
            dask.delayed(_partition_total)(partition, self.encoding, self.weights, summand, width)
            for partition in self.frame.to_delayed()
        ]
        while len(terms) > 1:
            terms = [dask.delayed(sum)(terms[at : at + 4]) for at in range(0, len(terms), 4)]
        return terms[0].compute()


def _partition_total(
    partition: pd.DataFrame,
    encoding: Encoding,
    weights: dict[str, Any],
    summand: Summand,
    width: int,
) -> np.ndarray:
    answers = read_answers(partition, list(encoding.levels), encoding=encoding, **weights)
    return MemoryRows(answers).total(summand, width)


def is_dask(data: Any) -> bool:
    """Tell whether the data are a Dask DataFrame, without importing Dask."""
    return hasattr(data, "__dask_graph__") and hasattr(data, "columns")


def read_rows(
    data: Any,
    items: Sequence[Any],
    *,
    weights: Any = None,
    sampling_weights: Any = None,
    **declared: Any,
) -> Rows:
    """Read what `read_answers` reads, with its arguments, or a Dask DataFrame."""
    named = {"weights": weights, "sampling_weights": sampling_weights}
    if not is_dask(data):
        return MemoryRows(read_answers(data, items, **named, **declared))

    import dask

    for argument, value in named.items():
        if not isinstance(value, str | None):
            raise ValueError(f"With a Dask DataFrame, {argument} must be the name of a column.")
    columns = match_columns(data.columns, [*items, *filter(None, named.values())])
    frame = data[list(dict.fromkeys(columns.values()))]
    wanted = {item: columns[item] for item in items}
    parts = dask.compute(*[dask.delayed(_count)(part, wanted) for part in frame.to_delayed()])
    counts = {
        item: pd.concat([part[item] for part in parts])
        .groupby(level=0, sort=False, observed=False)
        .sum()
        for item in items
    }
    return DaskRows(frame, infer_encoding(counts, **declared), named)


def _count(partition: pd.DataFrame, columns: dict[Any, Any]) -> dict[Any, pd.Series]:
    return {item: partition[name].value_counts() for item, name in columns.items()}
