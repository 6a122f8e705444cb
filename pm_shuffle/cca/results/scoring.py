"""Factor scores for a table of answers, in memory or in a Dask DataFrame."""

from typing import Any

import numpy as np
import pandas as pd
from narwhals.dependencies import is_dask_dataframe

from pm_shuffle.cca.data.answers import as_table, match_columns, read_answers
from pm_shuffle.cca.data.encoding import Encoding
from pm_shuffle.cca.data.groups import check_column
from pm_shuffle.cca.embedding.scores import factor_scores
from pm_shuffle.cca.groups.law import GroupEstimates
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.laws.parameters import Parameters


def embed(
    data: Any,
    graph: ItemGraph,
    encoding: Encoding,
    parameters: Parameters,
    groups: GroupEstimates | None,
    method: str,
) -> Any:
    """Return the mean and standard deviation of each row's factors."""
    columns = [*graph.factors, *(f"{factor}_sd" for factor in graph.factors)]
    if len(set(columns)) < len(columns):
        raise ValueError(f"The scores' columns {columns} repeat a name. Rename that factor.")

    needed = graph.items
    if groups:
        check_column(data, groups.grouping.column, graph.items)
        needed.append(groups.grouping.column)

    def score(table: Any) -> pd.DataFrame:
        answers = read_answers(table, graph.items, encoding=encoding, is_new=True)
        if groups:
            places = groups.grouping.encode(as_table(table, graph.items)[0], encoding)
            mean, sd, used = _by_group(answers.codes, places, graph, parameters, groups, method)
        else:
            mean, sd, used = factor_scores(answers.codes, graph, parameters, method)
        scores = pd.DataFrame(np.hstack([mean, sd]), answers.index, columns)
        scores.attrs["method"] = used
        return scores

    if not is_dask_dataframe(data):
        return score(data)

    from dask.dataframe.utils import make_meta

    frame = data[list(match_columns(data.columns, needed).values())]
    # Scoring no rows gives the columns, and refuses bad settings before any work is sent out.
    return frame.map_partitions(score, meta=score(make_meta(frame)))


def _by_group(
    codes: np.ndarray,
    places: np.ndarray,
    graph: ItemGraph,
    shared: Parameters,
    groups: GroupEstimates,
    method: str,
) -> tuple[np.ndarray, np.ndarray, str]:
    """Score each group under its own law. An empty row without a group gets NaN."""
    mean, sd = np.full((2, len(codes), len(graph.factors)), np.nan)
    for place in np.union1d(places[places >= 0], 0):
        rows, own = places == place, groups.parameters(place, graph, shared)
        standard, spread, used = factor_scores(codes[rows], graph, own, method)
        unit = np.sqrt(groups.estimates.variance[place])
        mean[rows], sd[rows] = groups.estimates.mean[place] + unit * standard, unit * spread
    return mean, sd, used
