"""Factor scores for a table of answers, in memory or in a Dask DataFrame."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from narwhals.dependencies import is_dask_dataframe

from pm_shuffle.cca.data.answers import match_columns, read_answers
from pm_shuffle.cca.data.encoding import Encoding
from pm_shuffle.cca.embedding.scores import factor_scores
from pm_shuffle.cca.item_graph import ItemGraph


def embed(
    data: Any,
    graph: ItemGraph,
    encoding: Encoding,
    parameters: dict[str, np.ndarray],
    family: str,
    method: str,
) -> Any:
    """Return the mean and standard deviation of each row's factors."""
    score = partial(_score, graph, encoding, parameters, family, method)
    if not is_dask_dataframe(data):
        return score(data)
    frame = data[list(match_columns(data.columns, graph.items).values())]
    # Scoring no rows gives the columns, and refuses bad settings before any work is sent out.
    return frame.map_partitions(score, meta=score(frame._meta))


def _score(
    graph: ItemGraph,
    encoding: Encoding,
    parameters: dict[str, np.ndarray],
    family: str,
    method: str,
    data: Any,
) -> pd.DataFrame:
    columns = [*graph.factors, *(f"{factor}_sd" for factor in graph.factors)]
    if len(set(columns)) < len(columns):
        raise ValueError(f"The scores' columns {columns} repeat a name. Rename that factor.")
    answers = read_answers(data, graph.items, encoding=encoding, is_new=True)
    mean, sd, used = factor_scores(answers.codes, graph, family=family, method=method, **parameters)
    scores = pd.DataFrame(np.hstack([mean, sd]), answers.index, columns)
    scores.attrs["method"] = used
    return scores
