"""Factor scores for a table of answers, in memory or in a Dask DataFrame."""

from typing import Any

import numpy as np
import pandas as pd
from narwhals.dependencies import is_dask_dataframe

from pm_shuffle.cca.data.answers import match_columns, read_answers
from pm_shuffle.cca.data.encoding import Encoding
from pm_shuffle.cca.embedding.scores import factor_scores
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.laws.parameters import Parameters


def embed(
    data: Any, graph: ItemGraph, encoding: Encoding, parameters: Parameters, method: str
) -> Any:
    """Return the mean and standard deviation of each row's factors."""
    columns = [*graph.factors, *(f"{factor}_sd" for factor in graph.factors)]
    if len(set(columns)) < len(columns):
        raise ValueError(f"The scores' columns {columns} repeat a name. Rename that factor.")

    def score(table: Any) -> pd.DataFrame:
        answers = read_answers(table, graph.items, encoding=encoding, is_new=True)
        mean, sd, used = factor_scores(answers.codes, graph, parameters, method)
        scores = pd.DataFrame(np.hstack([mean, sd]), answers.index, columns)
        scores.attrs["method"] = used
        return scores

    if not is_dask_dataframe(data):
        return score(data)

    from dask.dataframe.utils import make_meta

    frame = data[list(match_columns(data.columns, graph.items).values())]
    # Scoring no rows gives the columns, and refuses bad settings before any work is sent out.
    return frame.map_partitions(score, meta=score(make_meta(frame)))
