"""What `PairwiseCCA` keeps of the data."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import pytensor

from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.pairs.identification import unidentified_edges
from pm_shuffle.cca.pairs.statistics import PairStatistics

_NUMBERS = count()


@dataclass(eq=False, repr=False)
class PairEvidence:
    """The arrays of one likelihood, whose size does not depend on the rows, and those rows.

    ``stream`` is the random stream of the variable that counted them. A copy of its model
    has another.
    """

    codes: np.ndarray
    n_cutpoints: int
    arrays: tuple[np.ndarray, ...]
    stream: Any = None

    @cached_property
    def variables(self) -> list[Any]:
        """The arrays as shared variables, which stay out of the compiled code and its cache."""
        # Older versions of nutpie want a different name for each.
        return [pytensor.shared(array, f"pairs_{next(_NUMBERS)}") for array in self.arrays]

    def __repr__(self) -> str:
        # Draws do not depend on the evidence, and their compiled code is cached by this text.
        return "PairEvidence"


def warn_of_idle_edges(statistics: PairStatistics, graph: ItemGraph) -> None:
    """Name the edges about which the data say nothing."""
    tables = statistics.tables
    testable = dict(zip(graph.edges, tables.testable[tables.edge_pairs(graph)], strict=True))
    for edge in unidentified_edges(statistics, graph):
        cause = (
            "unidentified: pairs of items cannot tell it from the factors"
            if testable[edge]
            else "untestable: too few rows answer both items"
        )
        warnings.warn(f"Edge {edge!r} is {cause}. Its prior decides.", stacklevel=3)
