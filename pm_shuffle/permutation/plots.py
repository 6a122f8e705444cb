"""Plots of the links. Each takes an optional `ax`, and returns what it drew on."""

from typing import Any

import numpy as np
import pandas as pd

from pm_shuffle.permutation.core.assignment import entry_rows
from pm_shuffle.permutation.em.result import MCEMResult
from pm_shuffle.permutation.inputs import numbers
from pm_shuffle.permutation.results.links import match_probabilities, mismatch_probabilities
from pm_shuffle.permutation.results.traces import as_groups, pairing_draws

_PIXELS, _MOST_POINTS, _MOST_LINES, _MOST_PANELS = 200, 5000, 10, 6


def _axes(ax: Any, count: int = 1, width: float = 5.2) -> Any:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt  # slow to import, and most programs never plot

    return plt.subplots(1, count, figsize=(width * count, 4), layout="constrained")[1]


def plot_links(result: Any, var_name: str | None = None, *, ax: Any = None) -> Any:
    """Two panels: the table of link probabilities, and how sure each row is of its best partner.

    Past 200 rows, a cell of the table sums a square of pairs. `ax` is a pair of axes.
    """
    table, (left, right) = match_probabilities(result, var_name), _axes(ax, 2)
    (n, m), side = table.shape, -(-max(table.shape) // _PIXELS)
    height, width = -(-n // side), -(-m // side)
    cells = entry_rows(table) // side * width + table.indices // side
    image = np.bincount(cells, table.data, height * width).reshape(height, width)
    extent = (-0.5, width * side - 0.5, height * side - 0.5, -0.5)
    shown = left.imshow(
        np.ma.masked_equal(image, 0), "viridis_r", "log", aspect="auto", extent=extent,
        interpolation="nearest", vmax=side, vmin=image[image > 0].min(initial=side / 100),
    )  # fmt: skip
    label = "link probability" if side == 1 else f"expected links in {side} × {side} pairs"
    left.figure.colorbar(shown, ax=left, label=label)
    left.set(xlabel="covariate row", ylabel="outcome row")
    left.locator_params(nbins=4, integer=True)
    best = np.sort(table.max(axis=1).toarray().ravel())[::-1]
    places = np.linspace(0, n - 1, min(n, _MOST_POINTS)).astype(int)
    right.stairs(best[places], np.append(places, n), fill=True)
    right.set(xlabel="rows, surest first", ylabel="probability of the best partner", ylim=(0, 1.02))
    right.locator_params(axis="x", nbins=4, integer=True)
    return np.array([left, right])


def plot_mismatch(
    result: Any, residuals: Any, var_name: str | None = None, *, ax: Any = None
) -> Any:
    """Each row's mismatch probability against its residual in the file as it was linked."""
    chances, residuals = mismatch_probabilities(result, var_name), numbers(residuals, "residuals")
    if residuals.shape != chances.shape:
        raise ValueError(f"`residuals` must have shape {chances.shape}, not {residuals.shape}.")
    ax = _axes(ax)
    if len(chances) <= _MOST_POINTS:
        ax.scatter(residuals, chances, s=12, alpha=0.5, linewidths=0)
    else:
        cells = ax.hexbin(residuals, chances, gridsize=70, bins="log", mincnt=1, cmap="viridis_r")
        ax.figure.colorbar(cells, ax=ax, label="rows")
    ax.set(xlabel="residual as linked", ylabel="mismatch probability", ylim=(-0.03, 1.03))
    return ax


def plot_mismatch_count(
    result: Any, var_name: str | None = None, *, prior: Any = None, ax: Any = None
) -> Any:
    """The prior and posterior of the number of displaced (or unmatched) rows.

    `prior` is the result of `pm.sample_prior_predictive`, or the probabilities from
    `mismatch_distribution`. By default it is the trace's own prior group, if it has one.
    """
    draws, groups, ax = pairing_draws(result, var_name), as_groups(result), _axes(ax)
    counts = groups.get("sample_stats", {}).get(f"{draws.name}_mismatches")
    if counts is None:
        counts = np.concatenate([draws.astray(batch).sum(axis=1) for batch in draws.batches()])
    laws: dict[str, np.ndarray] = {"posterior": np.bincount(np.ravel(counts))}
    if isinstance(prior, np.ndarray):
        laws["prior"] = prior
    elif prior is not None or "prior" in groups:
        drawn = (groups if prior is None else prior)["prior"][draws.name].values
        laws["prior"] = np.bincount(draws.astray(drawn).sum(axis=-1).ravel())
    for label, law in laws.items():
        law = law / law.sum()
        first, last = np.searchsorted(law.cumsum(), [1e-4, 1 - 1e-4])
        width = -(-(last + 1 - first) // 30)
        edges = np.arange(first, last + width + 1, width)
        heights = np.histogram(np.arange(len(law)), edges - 0.5, weights=law)[0] / width
        ax.stairs(heights, edges - 0.5, fill=True, alpha=0.6, label=label)
    ax.set(
        xlabel="displaced rows" if draws.unmatched < 0 else "rows without a partner",
        ylabel="probability",
    )
    ax.locator_params(axis="x", nbins=6, integer=True)
    ax.legend()
    return ax


def plot_history(fit: MCEMResult, *, ax: Any = None) -> Any:
    """Two panels: the ten parameters that moved most, and MCEM's step and Monte Carlo error."""
    (left, right), history = _axes(ax, 2), fit.history
    errors = fit.summary()["standard_error"].rename({x: f"{x}_" for x in history.columns[:3]})
    errors = errors.reindex(history.columns[3:])
    scaled = bool((errors > 0).any())
    paths = (history - history.iloc[-1])[errors.index] / (errors.where(errors > 0) if scaled else 1)
    names = paths.abs().max().nlargest(_MOST_LINES).index
    lines = left.plot(history.index, paths[names], marker=".")
    # Given as arguments, names may start with an underscore; and a dollar sign is not TeX.
    for text in left.legend(lines, list(names), fontsize="small", ncols=2).get_texts():
        text.set_parse_math(False)
    left.set_ylabel("distance from the estimate" + ", in standard errors" * scaled)
    right.plot(history.index, history["step"], marker=".", label="largest step")
    right.plot(history.index, history["monte_carlo_error"], marker=".", label="Monte Carlo error")
    right.set(ylabel="standard errors", ylim=(0, None))
    right.legend()
    for each in (left, right):
        each.set_xlabel("iteration")
        each.locator_params(axis="x", integer=True)
    return np.array([left, right])


def plot_sensitivity(table: pd.DataFrame, names: Any = None, *, ax: Any = None) -> Any:
    """A panel for each parameter: its estimate and 95% interval against the mismatch rate.

    `table` is the result of `AdjustedFit.sensitivity`. `names` are among its columns, and by
    default the first six. `ax` has an axes for each.
    """
    known = list(table["estimate"])
    names = known[:_MOST_PANELS] if names is None else np.atleast_1d(names).tolist()
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"`names` has {unknown}, but the table has {known}.")
    axes, table = np.ravel(_axes(ax, len(names), 3.0)), table.sort_index()
    for name, each in zip(names, axes, strict=True):
        each.fill_between(table.index, table["low", name], table["high", name], alpha=0.3)
        each.plot(table.index, table["estimate", name], marker=".")
        each.set_xlabel("mismatch rate")
        each.set_title(name, parse_math=False)
    return axes
