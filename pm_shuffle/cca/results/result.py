"""The result of a structure search."""

from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pm_shuffle.cca.data.encoding import Encoding
from pm_shuffle.cca.groups.law import GroupEstimates
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.laws.parameters import Parameters
from pm_shuffle.cca.pairs.indices import Test, indices
from pm_shuffle.cca.pairs.tables import pair_position
from pm_shuffle.cca.results import group_tables, measures, plots, storage
from pm_shuffle.cca.results.scoring import embed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

EDGE, UNREACHABLE = "edge", "edge out of reach"

_SHOWN_EDGES = 30


@dataclass(frozen=True, eq=False, repr=False)
class StructureFit:
    """A graph and its fit, as `learn_structure` and `fit_structure` return them.

    Attributes
    ----------
    graph : ItemGraph
        With its family, and the levels and missing codes that were declared. Ready for
        `fit_structure`, `cca_model` and the distributions.
    encoding : Encoding
        Each item's ``levels`` and ``missing`` values.
    method : str
    n_rows : float
        The number of respondents; with sampling weights, the effective number.
    stopped : str
        Why the search ended.
    converged : bool
        Whether the search's chains agreed, and the final fit reached its optimum.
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
    converged: bool
    notes: list[str]
    pairs: pd.DataFrame
    path: pd.DataFrame
    _estimates: Parameters
    _errors: Parameters
    _search_slope: np.ndarray
    _loading_errors: np.ndarray
    _loading_probability: np.ndarray | None
    _tests: tuple[Test, Test]
    _groups: GroupEstimates | None = None

    @property
    def family(self) -> str:
        """The family of the graph's edges."""
        return self.graph.family

    def _axis(self, name: str) -> pd.Index:
        return pd.Index(self.graph.coords[name], name=name, tupleize_cols=False)

    def _labelled(self, arrays: Parameters, sign: int = -1) -> dict[str, Any]:
        items, cutpoints = self._axis("item"), arrays.cutpoints
        own, crossed = np.split(arrays.slope.copy(), [len(items)])
        result = {"slope": pd.Series(own, items, name="slope")}
        if len(crossed):
            result["cross_slope"] = pd.Series(
                crossed, self._axis("cross_loading"), name="cross_slope"
            )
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
        """Sandwich errors of `params` and `loadings`, with the search's doubt about the graph."""
        errors = self._labelled(self._errors, sign=1)
        errors["loadings"] = self._by_factor(self._loading_errors)
        if groups := self._groups:
            errors["group_means"] = self._by_group(groups.errors.mean)
            errors["group_variances"] = self._by_group(groups.errors.variance)
        return errors

    def _by_group(self, values: np.ndarray) -> pd.DataFrame:
        assert self._groups is not None
        return group_tables.by_group(self._groups, self._axis("factor"), values)

    def _by_factor(self, values: np.ndarray) -> pd.DataFrame:
        matrix = np.zeros((len(self.graph.items), len(self.graph.factors)))
        matrix[*self.graph.loadings] = values
        return pd.DataFrame(matrix, self._axis("item"), self._axis("factor"))

    @property
    def loadings(self) -> pd.DataFrame:
        """The standardised loadings, items × factors."""
        slopes = self._by_factor(self._estimates.slope)
        variance = (slopes.to_numpy() @ self._estimates.corr * slopes).sum(axis=1)
        return slopes.div(np.sqrt(1 + variance), axis=0)

    @property
    def loading_probabilities(self) -> pd.DataFrame | None:
        """The probability of each cross-loading, if the method gives one. NaN where required."""
        if self._loading_probability is None:
            return None
        return pd.DataFrame(
            self._loading_probability, self._axis("item"), self._axis("factor"), copy=True
        )

    @property
    def cross_loadings(self) -> pd.DataFrame:
        """A row for each cross-loading, with its standardised size and its probability."""
        places, known = self.graph.loadings[:, len(self.graph.items) :], self._loading_probability
        table = pd.DataFrame(
            self.graph.cross_loadings, self._axis("cross_loading"), ["factor", "item"]
        )
        return table.assign(
            loading=self.loadings.to_numpy()[*places],
            loading_se=self._loading_errors[len(self.graph.items) :],
            probability=np.nan if known is None else known[*places],
        )

    @property
    def slope(self) -> pd.Series:
        """Each item's slope on its own factor, the first that the user gave it."""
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
    def group_means(self) -> pd.DataFrame | None:
        """The factors' means, groups × factors, in the first group's standard deviations."""
        return self._by_group(self._groups.estimates.mean) if self._groups else None

    @property
    def group_variances(self) -> pd.DataFrame | None:
        """The factors' variances, groups × factors, where the first group's are 1."""
        return self._by_group(self._groups.estimates.variance) if self._groups else None

    @property
    def group_corr(self) -> pd.DataFrame | None:
        """The factors' correlations in each group: ``group_corr.loc[label]`` is one matrix."""
        if not self._groups:
            return None
        return group_tables.correlations(self._groups, self._axis("factor"))

    @property
    def dif(self) -> pd.Series | None:
        """Each item's probability of working differently between groups."""
        if not self._groups:
            return None
        return pd.Series(self._groups.item_probability, self._axis("item"), name="dif", copy=True)

    @property
    def dif_effects(self) -> pd.DataFrame | None:
        """A row for each way in which the fit lets an item differ in a group.

        A ``shift`` adds to the item's response, and a ``slope`` to its slope. A ``spread`` is the
        logarithm of its residual's standard deviation.
        """
        return group_tables.effects(self._groups, self._axis("item")) if self._groups else None

    @property
    def search_slope(self) -> pd.Series:
        """The slopes at which the search itself ended, before the fit that all methods share."""
        return pd.Series(self._search_slope, self._axis("item"), copy=True)

    @property
    def edges(self) -> pd.DataFrame:
        """A row for each edge. Its ``effect`` is a residual correlation, in the user's coding."""
        rows = self.pairs.iloc[
            pair_position(len(self.graph.items), *np.sort(self.graph.edge_items).T)
        ]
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

    @property
    def fit_indices(self) -> pd.Series:
        """The scaled ``chisq``, ``df``, ``cfi``, ``tli`` and ``rmsea`` of WLSMV, and ``srmr``.

        As in lavaan, this ``srmr`` counts the diagonal's zeros among the residuals.
        """
        n_pairs = self.pairs["residual"].count()
        srmr = self.srmr * np.sqrt(n_pairs / (n_pairs + len(self.graph.items)))
        return pd.Series(indices(*self._tests, self.n_rows) | {"srmr": srmr}, dtype=float)

    @property
    def reliability(self) -> pd.Series:
        """Omega: each factor's share in the variance of the keyed sum of its items' responses."""
        loadings, corr = self.loadings.to_numpy(), self._estimates.corr
        implied = loadings @ corr @ loadings.T
        room = np.sqrt(1 - implied.diagonal())
        effects = self._matrix("effect").fillna(0).to_numpy() + np.eye(len(room))
        omega = measures.omega(self.graph, loadings, corr, implied + effects * np.outer(room, room))
        return pd.Series(omega, self._axis("factor"), name="omega")

    def compare(self, other: "StructureFit") -> pd.DataFrame:
        """Return the `fit_indices` of this fit and of another to the same answers.

        If one graph lies inside the other, its row also has the scaled difference test. That
        holds for graphs chosen beforehand, and flatters one that was learned from these rows.
        """
        if not isinstance(other, StructureFit):
            raise ValueError(f"other must be a StructureFit, not a {type(other).__name__}.")
        if {*self.graph.items} != {*other.graph.items} or not np.isclose(self.n_rows, other.n_rows):
            raise ValueError("The two fits must have the same items and the same rows.")
        mine, theirs = (fit._matrix("correlation") for fit in (self, other))
        if (abs(mine - theirs) / self._matrix("correlation_se")).mean(axis=None) > 0.3:
            raise ValueError("The two fits have different correlations, so their rows differ.")
        test = measures.difference_test(
            [self.graph, other.graph], [self._tests[0], other._tests[0]]
        )
        table = pd.DataFrame([self.fit_indices, other.fit_indices]).join(test)
        return table.set_axis(["this", "other"])

    def embed(self, data: Any, *, method: str = "auto") -> Any:
        """Return factor scores that use the edges, with their uncertainty.

        Parameters
        ----------
        data : data frame, Series, dict or array
            Rows of answers, matched by name and coded as the fitted data were. Blanks are fine.
            A fit with groups needs their column too, and scores all on the first group's scale.
        method : {"auto", "exact", "composite"}
            The posterior under the full likelihood, or the maximum of Silva's composite objective.
            "exact" is a normal approximation with Gaussian edges or more than three factors.
            "auto" is "exact" or, if Frank edges are too dense for it, that normal approximation.

        Returns
        -------
        DataFrame
            With the rows' index, a column for each factor, and then one named ``{factor}_sd``
            for each. A Dask DataFrame gives a lazy Dask DataFrame.
        """
        return embed(data, self.graph, self.encoding, self._estimates, self._groups, method)

    def summary(self) -> str:
        """Return the fit as text: items, factors, the largest edges, and notes."""
        graph, edges, own = self.graph, self.edges, slice(len(self.graph.items))
        items = pd.DataFrame(
            {
                "factor": self._axis("factor")[graph.item_factor],
                "slope": self.slope,
                "slope_se": self._errors.slope[own],
                "loading": self.loadings.to_numpy()[*graph.loadings[:, own]],
                "loading_se": self._loading_errors[own],
                "edges": graph.degree,
            }
        )
        edges = edges.sort_values("effect", key=abs, ascending=False).iloc[:, 2:]
        crossed = f" and {len(graph.cross_loadings)} cross-loadings" * bool(graph.cross_loadings)
        parts = [
            f"{len(edges)} {self.family.title()} edges{crossed} among {len(items)} items of "
            f"{len(graph.factors)} factors, from {self.n_rows:,.0f} rows\n"
            f"Method {self.method!r} stopped because {self.stopped}.\n"
            f"Residual correlations: root mean square {self.srmr:.3f}, "
            f"largest {self.pairs['residual'].abs().max():.3f}\n"
            + "χ² {chisq:.1f} on {df:.0f} df, CFI {cfi:.3f}, TLI {tli:.3f}, RMSEA {rmsea:.3f}, "
            "SRMR {srmr:.3f}".format(**self.fit_indices)
        ]
        factors = pd.concat([self.corr, self.reliability], axis=1)
        for table in items, factors, self.cross_loadings.iloc[:, 2:], edges.head(_SHOWN_EDGES):
            if len(table := table.dropna(axis=1, how="all")):
                parts.append(table.to_string(float_format="{:.3f}".format, index_names=False))
        if len(edges) > _SHOWN_EDGES:
            parts[-1] += f"\n… and {len(edges) - _SHOWN_EDGES} smaller edges"
        if self._groups:
            parts += group_tables.summary(self._groups, self._axis("factor"), self._axis("item"))
        if graph.reversed:
            parts.append("Edges see these items reversed: " + ", ".join(map(str, graph.reversed)))
        return "\n\n".join(parts + self.notes)

    def __repr__(self) -> str:
        return self.summary()

    def plot_graph(self, ax: "Axes | None" = None) -> "Axes":
        """Draw factors around a circle of items, edges as chords, and cross-loadings dashed."""
        return plots.plot_graph(
            self.graph,
            self.edges["effect"].to_numpy(),
            self.cross_loadings["loading"].to_numpy(),
            ax,
        )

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
