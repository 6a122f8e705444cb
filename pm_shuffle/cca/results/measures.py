"""What a paper reports beside the estimates: reliability, and how two fits compare."""

import numpy as np
import pandas as pd
from scipy.stats import chi2

from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.pairs.indices import Test


def omega(
    graph: ItemGraph, loadings: np.ndarray, corr: np.ndarray, implied: np.ndarray
) -> np.ndarray:
    """Return each factor's share in the variance of the keyed sum of its items' responses.

    Those are its own items or, if it has none, all that load on it.
    """
    members = graph.item_factor[:, None] == np.arange(loadings.shape[1])
    keys = np.sign(loadings) * np.where(members.any(axis=0), members, 1)
    return (keys * (loadings @ corr)).sum(axis=0) ** 2 / (implied @ keys * keys).sum(axis=0)


def _free(graph: ItemGraph) -> set[object]:
    loadings = {(factor, item) for factor, items in graph.factors.items() for item in items}
    correlated = [factor for factor in graph.factors if factor not in graph.uncorrelated]
    corr = {("corr", one, other) for one in correlated for other in correlated}
    return {*loadings, *corr, *map(frozenset, graph.edges)}


def difference_test(graphs: list[ItemGraph], tests: list[Test]) -> pd.DataFrame:
    """Return Satorra and Bentler's scaled difference test, in the row of the smaller graph.

    It is blank unless one of the two graphs lies inside the other.
    """
    table = pd.DataFrame(np.nan, range(2), ["chisq_diff", "df_diff", "p_value"])
    for small, large in (0, 1), (1, 0):
        statistic, df, trace, _ = np.subtract(tests[small], tests[large])
        if _free(graphs[small]) < _free(graphs[large]) and df > 0 and trace > 0:
            scaled = max(statistic, 0) * df / trace
            table.iloc[small] = scaled, df, chi2.sf(scaled, df)
    return table
