"""Learning a questionnaire's graph, and fitting a given one."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np
from narwhals.dependencies import is_dask_dataframe
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from pm_shuffle.cca.data.encoding import Declared
from pm_shuffle.cca.families.family import FAMILIES, GAUSSIAN
from pm_shuffle.cca.groups.fit import fit_groups
from pm_shuffle.cca.groups.within import WithinGroups, read_groups
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.pairs.fit import PairFit, fit_graph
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
    factors: Mapping[Any, Iterable[Any]] | ItemGraph,
    *,
    method: str = "posterior",
    family: str = "auto",
    max_edges: int | None = None,
    max_cross_loadings: int | None = None,
    min_effect: float = 0.1,
    forbidden: Iterable[Iterable[Any]] = (),
    anchors: Mapping[Any, Any] | None = None,
    continuous: Iterable[Any] = (),
    group: Any = None,
    levels: Declared = None,
    missing: Declared = None,
    weights: Any = None,
    sampling_weights: Any = None,
    random_seed: int | np.random.Generator | None = None,
    progressbar: bool = True,
) -> StructureFit:
    """Find the edges, cross-loadings and wording factor that a questionnaire needs, and fit it.

    Parameters
    ----------
    data : data frame or array
        A row of answers for each respondent. Any data frame is matched by
        column name. An array has a column for each item, and codes from 0 with −1 for no answer.
    factors : mapping or ItemGraph
        Each factor's name, and the names of its items. A graph's edges and loadings are required.
        At most 40 factors and 300 items.
    method : {"posterior", "pairwise", "latent", "single_shot"}
        "posterior" gives a probability for every edge and cross-loading, and keeps those above one
        half. The others are Silva's Algorithm 1, Algorithm 2 and single shot, which add only edges.
    family : {"auto", "frank", "gaussian"}
        The edges of the fitted model: Frank copulas, or correlations of normal residuals. "auto"
        keeps Frank edges where they fit as well, unless the given graph has Gaussian ones.
    max_edges, max_cross_loadings : int, optional
        Budgets for what is added. The second is the first by default, so ``max_edges=0`` gives a
        plain factor analysis. A wording factor needs a budget of one loading an item.
    min_effect : float
        The smallest residual correlation or standardised loading, in size, that is worth adding.
    forbidden : iterable of pairs, optional
        Two items that must get no edge, or a factor and an item that must not load on it.
    anchors : mapping, optional
        For some factors, the item that must have a positive loading. Any other factor points the
        way that most of its items do, or in a tie the way of its first.
    continuous : iterable, optional
        Items such as sliders, sums and test scores. With any, "auto" gives Gaussian edges.
    group : column name, optional
        Each group gets its own factor means, variances and correlations, and each item a
        probability of working differently. The graph is shared, and "auto" gives Gaussian edges.
        The first group, in sorted order or that of categories, sets the factors' scale.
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
    graph = _read_graph(factors, family, anchors, continuous, group)
    _check_settings(method, graph, data, group, min_effect)
    edges = _read_budget(max_edges, "max_edges", np.inf)
    budgets = edges, _read_budget(max_cross_loadings, "max_cross_loadings", edges)
    open_pairs, open_loadings = _open_places(graph, forbidden, *budgets)
    rng = np.random.default_rng(0 if random_seed is None else random_seed)
    with _progress(progressbar) as report:
        report("counting the pairs")
        plain = _fit_plain(data, graph, group, levels, missing, weights, sampling_weights)
        open_pairs &= plain.model.tables.testable
        problem = Problem(
            plain, plain.model.graph, open_pairs, open_loadings, *budgets, min_effect, rng, report
        )
        if edges or (budgets[1] and method == "posterior"):
            outcome = _SEARCHES[method](problem)
        else:
            outcome = _unchanged(plain, "max_edges=0 allows no edge")
        report(f"fitting {len(outcome.pairs)} edges")
        return _finish(problem, outcome, graph, family, method)


def fit_structure(
    data: Any,
    graph: ItemGraph | Mapping[Any, Iterable[Any]],
    *,
    family: str = "auto",
    anchors: Mapping[Any, Any] | None = None,
    continuous: Iterable[Any] = (),
    group: Any = None,
    levels: Declared = None,
    missing: Declared = None,
    weights: Any = None,
    sampling_weights: Any = None,
) -> StructureFit:
    """Fit a given graph with no search, as to confirm a learned one on new rows.

    The arguments and the result are those of `learn_structure`. By default the graph keeps its
    family, unless that is Frank's and Gaussian edges fit clearly better.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> answers = (rng.normal(size=(2000, 1)) + rng.normal(size=(2000, 5)) > 0).astype(int)
    >>> fit = fit_structure(answers, ItemGraph({"mood": list("abcde")}, edges=[("a", "b")]))
    >>> int(fit.fit_indices["df"]), bool(fit.fit_indices["cfi"] > 0.99)
    (4, True)
    """
    graph = _read_graph(graph, family, anchors, continuous, group)
    plain = _fit_plain(data, graph, group, levels, missing, weights, sampling_weights)
    closed = _open_places(graph, (), 0, 0)
    problem = Problem(plain, plain.model.graph, *closed, 0, 0, 0, np.random.default_rng(0), str)
    return _finish(problem, _unchanged(plain, "the graph was given"), graph, family, "given")


def _read_graph(
    factors: Any,
    family: str,
    anchors: Mapping[Any, Any] | None,
    continuous: Iterable[Any],
    group: Any,
) -> ItemGraph:
    if family not in ["auto", *FAMILIES]:
        raise ValueError(f"family must be one of {('auto', *FAMILIES)}, not {family!r}.")
    graph = factors if isinstance(factors, ItemGraph) else ItemGraph(factors)
    anchors = graph.anchors | graph.replace(anchors=anchors).anchors
    graph = graph.replace(anchors=anchors).with_continuous(continuous)
    is_gaussian = family == "auto" and (graph.continuous or group is not None)
    return graph.with_family(GAUSSIAN) if is_gaussian else graph


def _fit_plain(
    data: Any,
    graph: ItemGraph,
    group: Any,
    levels: Declared,
    missing: Declared,
    weights: Any,
    sampling: Any,
) -> PairFit:
    """Fit the graph as given, and let it carry the levels and missing codes that were declared."""
    options = {"levels": levels, "missing": missing, "weights": weights}
    read = PairStatistics.read if group is None else partial(read_groups, column=group)
    statistics = read(data, graph, sampling_weights=sampling, **options)
    declared = statistics.tables.rows.encoding.declarations()
    return fit_graph(statistics, graph.replace(family=GAUSSIAN, reversed=(), **declared))


def _unchanged(plain: PairFit, reason: str) -> Outcome:
    vector, pairs = plain.vector[: plain.model.n_shared], plain.model.edge_pairs.tolist()
    return Outcome(vector, pairs, stopped=reason)


def _finish(
    problem: Problem, outcome: Outcome, given: ItemGraph, family: str, method: str
) -> StructureFit:
    chosen = FAMILIES.get(family, GAUSSIAN if given.edge_family is GAUSSIAN else None)
    turned = given.is_reversed if method == "given" else None
    final, groups = final_fit(problem, outcome, chosen, turned), None
    if isinstance(problem.plain.model.statistics, WithinGroups):
        problem.report("comparing the groups")
        groups = fit_groups(final.normal, problem.rng)
    fit, doubts = label_fit(final, groups, problem, outcome, method)
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=3)
    return fit


def _check_settings(method: str, graph: ItemGraph, data: Any, group: Any, min_effect: Any) -> None:
    if method not in list(_SEARCHES):
        raise ValueError(f"method must be one of {list(_SEARCHES)}, not {method!r}.")
    if method != "posterior" and (graph.edges or graph.cross_loadings or graph.uncorrelated):
        raise ValueError(
            f"method={method!r} starts from correlated factors, one an item, and no edges. "
            "Use method='posterior'."
        )
    if method == "latent" and is_dask_dataframe(data):
        raise ValueError("method='latent' needs the rows in memory, not a Dask DataFrame.")
    if method == "latent" and group is not None:
        raise ValueError("method='latent' takes no group. Use method='posterior'.")
    if not (isinstance(min_effect, Real) and 0 <= float(min_effect) < 1):
        raise ValueError(f"min_effect must be a correlation from 0 up to 1, not {min_effect!r}.")


def _read_budget(budget: Any, name: str, default: float) -> float:
    if budget is not None and not (isinstance(budget, Integral) and int(budget) >= 0):
        raise ValueError(f"{name} must be a whole number from 0, or None, not {budget!r}.")
    return default if budget is None else int(budget)


def _open_places(
    graph: ItemGraph, forbidden: Iterable[Iterable[Any]], max_edges: float, max_loadings: float
) -> tuple[np.ndarray, np.ndarray]:
    """Flag the pairs that may get an edge, and the items × factors that may get a loading."""
    items, factors = graph.items, list(graph.factors)
    pairs, loadings = np.ones((len(items),) * 2, bool), np.ones((len(items), len(factors)), bool)
    pairs[graph.edge_items, graph.edge_items[:, ::-1]] = loadings[*graph.loadings] = False
    required = ~pairs, ~loadings
    for given in forbidden:
        pair = () if isinstance(given, str) or not isinstance(given, Iterable) else tuple(given)
        ends = [(a, b) for a, b in ([pair, pair[::-1]] if len(pair) == 2 else []) if a in items]
        edges = [(items.index(a), items.index(b)) for a, b in ends if b in items and a != b]
        crosses = [(items.index(a), factors.index(b)) for a, b in ends if b in factors]
        if edges and crosses:
            raise ValueError(
                f"forbidden has {given!r}, where a name is both a factor and an item. Rename one."
            )
        if not edges and not crosses:
            raise ValueError(
                f"Each of forbidden must name two items, or a factor and an item, not {given!r}."
            )
        for place in edges or crosses:
            if required[bool(crosses)][place]:
                raise ValueError(f"forbidden has {given!r}, which the graph requires.")
            (pairs if edges else loadings)[place] = False
    return pairs[np.triu_indices(len(items), 1)] & (max_edges > 0), loadings & (max_loadings > 0)


@contextmanager
def _progress(wanted: bool) -> Iterator[Callable[[str], None]]:
    """Show a bar, and yield a function that sets its text. A log file gets none."""
    console = Console(stderr=True)
    shown = wanted and (console.is_terminal or console.is_jupyter)
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, transient=True, disable=not shown) as progress:
        task = progress.add_task("", total=None)
        yield lambda text: progress.update(task, description=text)
