"""Learning a questionnaire's residual graph."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

import numpy as np
from narwhals.dependencies import is_dask_dataframe
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from pm_shuffle.cca.data.encoding import Declared
from pm_shuffle.cca.families.family import GAUSSIAN
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.pairs.fit import fit_graph
from pm_shuffle.cca.pairs.statistics import PairStatistics
from pm_shuffle.cca.results.labelling import label_fit
from pm_shuffle.cca.results.result import StructureFit
from pm_shuffle.cca.search.final_fit import final_fit
from pm_shuffle.cca.search.posterior import posterior_search
from pm_shuffle.cca.search.problem import Outcome, Problem
from pm_shuffle.cca.silva.greedy import latent_search, pairwise_search, single_shot_search

_SEARCHES = {
    "posterior": posterior_search,
    "single_shot": single_shot_search,
    "pairwise": pairwise_search,
    "latent": latent_search,
}


def learn_structure(
    data: Any,
    factors: Mapping[Any, Iterable[Any]],
    *,
    method: str = "posterior",
    family: str = "frank",
    max_edges: int | None = None,
    min_effect: float = 0.1,
    levels: Declared = None,
    missing: Declared = None,
    weights: Any = None,
    sampling_weights: Any = None,
    random_seed: int | np.random.Generator | None = None,
    progressbar: bool = True,
) -> StructureFit:
    """Find which items share a cause beyond their factors, and fit the model.

    Parameters
    ----------
    data : data frame or array
        A row of binary or ordinal answers for each respondent. Any data frame is matched by
        column name. An array has a column for each item, and codes from 0 with −1 for no answer.
    factors : mapping
        Each factor's name, and the names of its items. At most 40 factors and 300 items.
    method : {"posterior", "pairwise", "latent", "single_shot"}
        "posterior" gives a probability for every edge and keeps those above one half. The
        others are Silva's Algorithm 1, Algorithm 2 and single-shot baseline.
    family : {"frank", "gaussian"}
        The edges of the fitted model: Frank copulas, or correlations of normal residuals.
    max_edges : int, optional
        A budget. 0 gives a plain factor analysis.
    min_effect : float
        The smallest residual correlation, in size, that is worth an edge.
    levels, missing : list or mapping, optional
        Levels from low to high, and values that mean no answer: one list for all items, or a
        list for each of some items.
    weights, sampling_weights : column name or array, optional
        Frequency weights, which count respondents, and sampling weights, whose scale is free.
    random_seed : int or Generator, optional
        For the "posterior" method. Without one, the same data always give the same answer.
    progressbar : bool
        Whether to show progress in a terminal or notebook.

    Returns
    -------
    StructureFit

    Examples
    --------
    >>> import pandas as pd
    >>> rng = np.random.default_rng(0)
    >>> responses = rng.normal(size=(3000, 1)) + rng.normal(size=(3000, 6))
    >>> responses[:, :2] += rng.normal(size=(3000, 1))
    >>> answers = pd.DataFrame(responses > 0, columns=list("abcdef"))
    >>> fit = learn_structure(answers, {"mood": list("abcdef")})
    >>> fit.graph.edges
    [('a', 'b')]
    >>> list(fit.embed(answers.head(1)))
    ['mood', 'mood_sd']
    """
    graph = ItemGraph(factors, family=family)
    _check_settings(method, max_edges, min_effect)
    if method == "latent" and is_dask_dataframe(data):
        raise ValueError("method='latent' needs the rows in memory, not a Dask DataFrame.")
    rng = np.random.default_rng(0 if random_seed is None else random_seed)
    with _progress(progressbar) as report:
        report("counting the pairs")
        options = {"weights": weights, "sampling_weights": sampling_weights}
        statistics = PairStatistics.read(data, graph, levels=levels, missing=missing, **options)
        report("fitting without edges")
        plain = fit_graph(statistics, graph.with_family(GAUSSIAN))
        problem = Problem(
            plain, np.inf if max_edges is None else max_edges, min_effect, rng, report
        )
        if max_edges == 0:
            outcome = Outcome(plain.vector, stopped="max_edges=0 allows no edge")
        else:
            outcome = _SEARCHES[method](problem)
        report(f"fitting {len(outcome.pairs)} edges")
        fit, doubts = label_fit(final_fit(problem, outcome, graph.edge_family), outcome, method)
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=2)
    return fit


def _check_settings(method: str, max_edges: Any, min_effect: Any) -> None:
    if method not in list(_SEARCHES):
        raise ValueError(f"method must be one of {list(_SEARCHES)}, not {method!r}.")
    if max_edges is not None and not (isinstance(max_edges, Integral) and int(max_edges) >= 0):
        raise ValueError(f"max_edges must be a whole number from 0, or None, not {max_edges!r}.")
    if not (isinstance(min_effect, Real) and 0 <= float(min_effect) < 1):
        raise ValueError(f"min_effect must be a correlation from 0 up to 1, not {min_effect!r}.")


@contextmanager
def _progress(wanted: bool) -> Iterator[Callable[[str], None]]:
    """Show a bar, and yield a function that sets its text. A log file gets none."""
    console = Console(stderr=True)
    shown = wanted and (console.is_terminal or console.is_jupyter)
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, transient=True, disable=not shown) as progress:
        task = progress.add_task("", total=None)
        yield lambda text: progress.update(task, description=text)
