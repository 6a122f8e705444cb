"""What `PairwiseCCA` keeps of the data."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import pytensor

from pm_shuffle.cca.data.rows import MemoryRows, Rows, read_rows
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.pairs.identification import unidentified_edges
from pm_shuffle.cca.pairs.likelihood import calibrated_arrays, composite_arrays
from pm_shuffle.cca.pairs.statistics import PairStatistics
from pm_shuffle.cca.pairs.tables import PairTables, check_graph_size

_NUMBERS = count()


@dataclass(frozen=True, eq=False)
class PairData:
    """Answers, and their pair statistics."""

    rows: Rows

    @classmethod
    def read(cls, data: Any, graph: ItemGraph, **options: Any) -> "PairData":
        """Read a table with the options of `read_rows`."""
        check_graph_size(graph)
        return cls(read_rows(data, graph.items, **options))

    def with_sizes(self, sizes: np.ndarray) -> "PairData":
        """Give each item the number of levels that the model's cutpoints allow."""
        rows: Any = self.rows
        encoding = rows.encoding.with_sizes(sizes)
        if isinstance(rows, MemoryRows):
            return PairData(MemoryRows(replace(rows.answers, encoding=encoding)))
        return PairData(replace(rows, encoding=encoding))

    @property
    def codes(self) -> np.ndarray:
        """The rows that are in memory: none, for a Dask DataFrame."""
        if isinstance(self.rows, MemoryRows):
            return self.rows.answers.codes
        return np.empty((0, len(self.rows.encoding.levels)), dtype=np.int8)

    @cached_property
    def statistics(self) -> PairStatistics:
        """The thresholds and correlations, weighted as the composite likelihood weights them.

        Their variances serve only as weights here. The calibration has its own sandwich.
        """
        statistics = PairStatistics.estimate(PairTables.count(self.rows))
        variance = np.where(statistics.tables.testable, 1 / statistics.information, np.inf)
        return replace(statistics, variance=variance)

    def warn_of_idle_edges(self, graph: ItemGraph) -> None:
        """Name the edges about which these data say nothing."""
        tables = self.statistics.tables
        testable = dict(zip(graph.edges, tables.testable[tables.edge_pairs(graph)], strict=True))
        for edge in unidentified_edges(self.statistics, graph):
            cause = (
                "unidentified: pairs of items cannot tell it from the factors"
                if testable[edge]
                else "untestable: too few rows answer both items"
            )
            warnings.warn(f"Edge {edge!r} is {cause}. Its prior decides.", stacklevel=4)


@dataclass(frozen=True, eq=False, repr=False)
class PairEvidence:
    """The arrays of one likelihood, and the rows behind them."""

    codes: np.ndarray
    n_cutpoints: int
    arrays: tuple[np.ndarray, ...]

    @classmethod
    def prepare(
        cls, data: PairData, graph: ItemGraph, family: str, calibrated: bool
    ) -> "PairEvidence":
        """Reduce the data to arrays whose size does not depend on the number of rows."""
        if calibrated:
            arrays = calibrated_arrays(data.statistics, graph, family)
        else:
            arrays = composite_arrays(PairTables.count(data.rows, check=False), graph, family)
        return cls(data.codes, int(data.rows.encoding.n_categories.max()) - 1, arrays)

    @cached_property
    def variables(self) -> list[Any]:
        """The arrays as shared variables, which stay out of the compiled code and its cache."""
        # Older versions of nutpie want a different name for each.
        return [pytensor.shared(array, f"pairs_{next(_NUMBERS)}") for array in self.arrays]

    def __repr__(self) -> str:
        # Draws do not depend on the evidence, and their compiled code is cached by this text.
        return "PairEvidence"
