"""Pictures of a learned graph. Names are drawn as they are, never as mathematics."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pm_shuffle.cca.item_graph import ItemGraph

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_POSITIVE, _NEGATIVE, _FAINT = "#b2182b", "#2166ac", "0.72"
_LONGEST_LABEL = 24
# The width of an average letter, for each point of its size.
_LETTER_INCHES = 0.008


def _axes(ax: "Axes | None", width: float, height: float) -> "Axes":
    # Importing pyplot takes a while, and most fits are never drawn.
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(width, height), layout="constrained")[1] if ax is None else ax


def _label(name: Any) -> str:
    """Shorten a long name in its middle, as questions often differ only in their last words."""
    text, half = str(name), _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL else f"{text[: half - 1]}…{text[-half:]}"


def _sizes(n_items: int) -> tuple[float, float]:
    """Return a figure's side in inches, and a size of type at which all names fit along it."""
    side = float(np.clip(n_items / 7, 6.5, 16))
    return side, min(9.0, 50 * side / n_items)


def _on_circle(angle: np.ndarray) -> np.ndarray:
    return np.stack([np.cos(angle), np.sin(angle)], axis=-1)


def plot_graph(
    graph: ItemGraph, effect: np.ndarray, crossed: np.ndarray, ax: "Axes | None"
) -> "Axes":
    """Draw items on a circle, arrows from their factors, edges as chords, and cross-loadings."""
    from matplotlib.lines import Line2D
    from matplotlib.patches import PathPatch
    from matplotlib.path import Path

    side, font = _sizes(len(graph.items))
    labels = [_label(item) for item in graph.items]
    # Lengths are in radii of the circle. The figure grows to make room for the names.
    inches = 0.29 * side
    rim = 1.1 + max(map(len, labels)) * font * _LETTER_INCHES / inches
    reach = max(len(_label(factor)) for factor in graph.factors) * 5 * _LETTER_INCHES / inches
    limit = rim + 0.5 + 2 * reach
    ax = _axes(ax, 2 * limit * inches, 2 * (rim + 0.6) * inches)
    place = np.arange(len(graph.items)) + graph.item_factor
    angle = np.pi / 2 - 2 * np.pi * (place + 1) / (place[-1] + 2)
    points = _on_circle(angle)
    for (first, second), size in zip(graph.edge_items, effect, strict=True):
        ends = points[first], points[second]
        bend = (ends[0] + ends[1]) / 2 * (0.85 - 0.4 * np.linalg.norm(ends[0] - ends[1]))
        chord = Path([ends[0], bend, ends[1]], [Path.MOVETO, Path.CURVE3, Path.CURVE3])
        color = _POSITIVE if size > 0 else _NEGATIVE
        ax.add_patch(PathPatch(chord, fill=False, color=color, lw=7 * abs(size), alpha=0.75))
    ax.scatter(points[:, 0], points[:, 1], s=3 * font, marker="s", color="0.2", zorder=3)

    for label, point, turn in zip(labels, points, np.degrees(angle), strict=True):
        left = point[0] < 0
        ax.text(
            1.05 * point[0],
            1.05 * point[1],
            label,
            rotation=turn + 180 * left,
            rotation_mode="anchor",
            ha="right" if left else "left",
            va="center",
            fontsize=font,
            **_AS_TEXT,
        )
    others = graph.loadings[:, len(graph.items) :]
    inner = [index for index in range(len(graph.factors)) if index not in graph.item_factor]
    arrow = {"arrowstyle": "-|>", "color": _FAINT, "shrinkA": 0, "shrinkB": 0}
    for index, factor in enumerate(graph.factors):
        own = angle[graph.item_factor == index]
        if len(own):
            arc = (rim + 0.2) * _on_circle(np.linspace(own[0], own[-1], 61))
            centre = _on_circle(own.mean()) * [rim + 0.4 + reach, rim + 0.4]
            for line in arc, np.array([arc[30], centre]):
                ax.plot(line[:, 0], line[:, 1], color=_FAINT, lw=1)
        else:  # a wording or general factor stands inside the circle
            centre = np.array([0, 0.25 * (inner.index(index) - (len(inner) - 1) / 2)])
        for item, size in zip(
            *(each[others[1] == index] for each in (others[0], crossed)), strict=True
        ):
            line, color = np.array([centre, points[item]]), _POSITIVE if size > 0 else _NEGATIVE
            ax.plot(
                line[:, 0], line[:, 1], "--", color=color, lw=4 * abs(size), alpha=0.5, zorder=1
            )
        for point in _on_circle(own):
            ax.annotate("", tuple(rim * point), tuple((rim + 0.2) * point), arrowprops=arrow)
        box = {"boxstyle": "round,pad=0.4", "facecolor": "0.95", "edgecolor": "0.4"}
        ax.text(
            centre[0], centre[1], _label(factor), ha="center", va="center", bbox=box, **_AS_TEXT
        )

    keys = [Line2D([], [], color=color, lw=7 * 0.3) for color in (_POSITIVE, _NEGATIVE)]
    keys += [Line2D([], [], color=_POSITIVE, lw=4 * 0.3, ls="--")] * bool(len(crossed))
    names = ["edge of +0.3", "edge of −0.3", "cross-loading of +0.3"][: len(keys)]
    ax.legend(keys, names, loc="lower right", frameon=False)
    ax.set(xlim=(-limit, limit), ylim=(-rim - 0.6, rim + 0.6), aspect="equal")
    ax.set_axis_off()
    return ax


def plot_residuals(graph: ItemGraph, residuals: np.ndarray, ax: "Axes | None") -> "Axes":
    """Draw a heat map, with lines between the factors. Untestable pairs are grey."""
    side, font = _sizes(len(residuals))
    ax = _axes(ax, side + 1, side)
    limit = max(np.nanmax(np.abs(residuals)), 0.1)
    ax.set_facecolor(_FAINT)
    image = ax.imshow(
        residuals, cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest", aspect="auto"
    )
    ax.figure.colorbar(image, ax=ax, shrink=0.7, label="observed less implied correlation")
    for border in np.flatnonzero(np.diff(graph.item_factor)) + 0.5:
        ax.axhline(border, color="0.3", lw=0.6)
        ax.axvline(border, color="0.3", lw=0.6)
    ax.scatter(graph.edge_items, graph.edge_items[:, ::-1], s=font, color="black")
    labels = [_label(item) for item in graph.items]
    ax.set_xticks(range(len(labels)), labels, rotation=90, fontsize=font, **_AS_TEXT)
    ax.set_yticks(range(len(labels)), labels, fontsize=font, **_AS_TEXT)
    ax.set_title("Residuals (dots mark edges)")
    return ax


def plot_edge_probabilities(pairs: pd.DataFrame, top: int, ax: "Axes | None") -> "Axes":
    """Draw a bar for each of the most probable edges, dark if it is in the graph."""
    rows = pairs.dropna(subset="probability").nlargest(top, "probability")
    ax = _axes(ax, 6, 1.3 + 0.17 * len(rows))
    for kept, color, name in (True, _NEGATIVE, "in the graph"), (False, _FAINT, "left out"):
        places = np.flatnonzero(rows["kept"] == kept)
        if len(places):
            ax.barh(places, rows["probability"].iloc[places], color=color, label=name)
    ends = zip(rows["item_1"], rows["item_2"], strict=True)
    labels = [f"{_label(first)} ~~ {_label(second)}" for first, second in ends]
    ax.set_yticks(range(len(rows)), labels, fontsize=8, **_AS_TEXT)
    ax.axvline(0.5, color="0.3", lw=0.8, linestyle="--")
    ax.set(xlim=(0, 1), ylim=(len(rows) - 0.4, -0.6), xlabel="probability of an edge")
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    return ax
