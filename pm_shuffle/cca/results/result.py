"""The result of a structure search."""

from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pm_shuffle.cca.data.encoding import Encoding
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.laws.parameters import Parameters
from pm_shuffle.cca.results import plots, storage
from pm_shuffle.cca.results.scoring import embed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

EDGE, UNREACHABLE = "edge", "edge out of reach"

_SHOWN_EDGES = 30


@dataclass(frozen=True, eq=False, repr=False)
class StructureFit:
    """A learned graph and its fit, as `learn_structure` returns them.

    Each factor is turned so that its items' standardised loadings have a positive sum.

    Attributes
    ----------
    graph : ItemGraph
        Ready for `cca_model`, `PairwiseCCA` and `StructuredCCA`.
    encoding : Encoding
        Each item's ``levels`` and ``missing`` values.
    method : str
    n_rows : float
        The number of respondents; with sampling weights, the effective number.
    stopped : str
        Why the search ended.
    notes : list of str
        What deserves a second look, by name.
    pairs : DataFrame
        A row for every pair of items: its ``status``, the ``probability`` of an edge, an edge's
        ``effect``, the polychoric ``correlation`` and its ``residual``.
    path : DataFrame
        A row for each step. Its ``score`` is the edge's probability, or the gain in the
        composite score.

    Examples
    --------
    >>> import pm_shuffle as pms
    >>> rng = np.random.default_rng(0)
    >>> answers = (rng.normal(size=(2000, 1)) + rng.normal(size=(2000, 4)) > 0).astype(int)
    >>> fit = pms.learn_structure(answers, {"mood": list("abcd")}, max_edges=0)
    >>> bool((abs(fit.slope - 1) < 3 * fit.standard_errors["slope"]).all())
    True
    """

    graph: ItemGraph
    encoding: Encoding
    method: str
    n_rows: float
    stopped: str
    notes: list[str]
    pairs: pd.DataFrame
    path: pd.DataFrame
    _estimates: Parameters
    _errors: Parameters
    _search_slope: np.ndarray

    @property
    def family(self) -> str:
        """The family of the graph's edges."""
        return self.graph.family

    def _axis(self, name: str) -> pd.Index:
        return pd.Index(self.graph.coords[name], name=name, tupleize_cols=False)

    def _labelled(self, arrays: Parameters, sign: int = -1) -> dict[str, Any]:
        items, cutpoints = self._axis("item"), arrays.cutpoints
        result = {"slope": pd.Series(arrays.slope, items, name="slope", copy=True)}
        if cutpoints.shape[1] == 1:
            result["intercept"] = pd.Series(sign * cutpoints[:, 0], items, name="intercept")
        else:
            result["cutpoints"] = pd.DataFrame(cutpoints, items, copy=True)
        factors = self._axis("factor"), self._axis("other_factor")
        result["corr"] = pd.DataFrame(arrays.corr, *factors, copy=True)
        edges = self._axis("edge")
        result["dependence"] = pd.Series(arrays.dependence, edges, name="dependence", copy=True)
        return result

    @property
    def params(self) -> dict[str, Any]:
        """The estimates by name, as the keyword arguments of `PairwiseCCA`."""
        return self._labelled(self._estimates)

    @property
    def standard_errors(self) -> dict[str, Any]:
        """Sandwich standard errors of `params`. They take the graph as given."""
        return self._labelled(self._errors, sign=1)

    @property
    def slope(self) -> pd.Series:
        """Each item's slope on its factor."""
        return self.params["slope"]

    @property
    def intercept(self) -> pd.Series | None:
        """Each item's intercept, if all items are binary."""
        return self.params.get("intercept")

    @property
    def cutpoints(self) -> pd.DataFrame | None:
        """Each item's cutpoints, padded with ``inf``, unless all items are binary."""
        return self.params.get("cutpoints")

    @property
    def corr(self) -> pd.DataFrame:
        """The factors' correlations."""
        return self.params["corr"]

    @property
    def dependence(self) -> pd.Series:
        """Each edge's Frank parameter, or its residual correlation in the Gaussian family."""
        return self.params["dependence"]

    @property
    def search_slope(self) -> pd.Series:
        """The slopes at which the search itself ended, before the fit that all methods share."""
        return pd.Series(self._search_slope, self._axis("item"), copy=True)

    @property
    def edges(self) -> pd.DataFrame:
        """A row for each edge. Its ``effect`` is a residual correlation, in the user's coding."""
        rows = self.pairs[self.pairs["status"].isin([EDGE, UNREACHABLE])]
        table = rows[["item_1", "item_2", "effect", "effect_se", "probability"]]
        return table.set_axis(self._axis("edge")).assign(
            dependence=self._estimates.dependence,
            dependence_se=self._errors.dependence,
            reachable=(rows["status"] == EDGE).to_numpy(),
        )

    def _matrix(self, column: str) -> pd.DataFrame:
        items = self._axis("item")
        matrix, (first, second) = np.zeros((len(items),) * 2), np.triu_indices(len(items), 1)
        matrix[first, second] = matrix[second, first] = self.pairs[column]
        return pd.DataFrame(matrix, items, items)

    @property
    def residuals(self) -> pd.DataFrame:
        """The observed less the implied correlation of every two items; NaN if untestable."""
        return self._matrix("residual")

    @property
    def edge_probabilities(self) -> pd.DataFrame | None:
        """The probability of an edge between every two items, if the method gives one."""
        return self._matrix("probability") if self.pairs["probability"].notna().any() else None

    @property
    def srmr(self) -> float:
        """The root mean square of the pairs' `residuals`."""
        return float(np.sqrt((self.pairs["residual"] ** 2).mean()))

    def embed(self, data: Any, *, method: str = "auto") -> Any:
        """Return factor scores that use the edges, with their uncertainty.

        Parameters
        ----------
        data : data frame, Series, dict or array
            Rows of answers, matched by name and coded as the fitted data were. Blanks are fine.
        method : {"auto", "exact", "composite"}
            The posterior under the full likelihood, or the maximum of Silva's composite objective.
            "exact" is a normal approximation with Gaussian edges or more than three factors.
            "auto" is "exact" where the graph allows it.

        Returns
        -------
        DataFrame
            With the rows' index, a column for each factor, and then one named ``{factor}_sd``
            for each. A Dask DataFrame gives a lazy Dask DataFrame.
        """
        return embed(data, self.graph, self.encoding, self._estimates, method)

    def summary(self) -> str:
        """Return the fit as text: items, factors, the largest edges, and notes."""
        graph, edges, slope = self.graph, self.edges, self.slope
        items = pd.DataFrame(
            {
                "factor": self._axis("factor")[graph.item_factor],
                "slope": slope,
                "slope_se": self._errors.slope,
                "loading": slope / np.sqrt(1 + slope**2),
                "edges": graph.degree,
            }
        )
        edges = edges.sort_values("effect", key=abs, ascending=False).iloc[:, 2:]
        parts = [
            f"{len(edges)} {self.family.title()} edges among {len(items)} items of "
            f"{len(graph.factors)} factors, from {self.n_rows:,.0f} rows\n"
            f"Method {self.method!r} stopped because {self.stopped}.\n"
            f"Residual correlations: root mean square {self.srmr:.3f}, "
            f"largest {self.pairs['residual'].abs().max():.3f}"
        ]
        for table in items, self.corr, edges.head(_SHOWN_EDGES).dropna(axis=1, how="all"):
            if len(table):
                parts.append(table.to_string(float_format="{:.3f}".format, index_names=False))
        if len(edges) > _SHOWN_EDGES:
            parts[-1] += f"\n… and {len(edges) - _SHOWN_EDGES} smaller edges"
        if graph.reversed:
            parts.append("Edges see these items reversed: " + ", ".join(map(str, graph.reversed)))
        return "\n\n".join(parts + self.notes)

    def __repr__(self) -> str:
        return self.summary()

    def plot_graph(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the mixed graph: factors outside, their items on a circle, and edges as chords."""
        return plots.plot_graph(self.graph, self.edges["effect"].to_numpy(), ax)

    def plot_residuals(self, ax: "Axes | None" = None) -> "Axes":
        """Draw `residuals` as a heat map, with a dot at each edge."""
        return plots.plot_residuals(self.graph, self.residuals.to_numpy(), ax)

    def plot_edge_probabilities(self, ax: "Axes | None" = None, *, top: int = 40) -> "Axes":
        """Draw the probabilities of the ``top`` most probable edges."""
        if self.edge_probabilities is None:
            raise ValueError("Edge probabilities need method='posterior' and max_edges above 0.")
        kept = self.pairs["status"].isin([EDGE, UNREACHABLE])
        return plots.plot_edge_probabilities(self.pairs.assign(kept=kept), top, ax)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit to a JSON file, which holds no row of the data."""
        storage.write(vars(self), path)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "StructureFit":
        """Read a file that `save` wrote."""
        return cls(**storage.read(path))
