"""From a record linker's candidate pairs to scores, and from draws back to record ids."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import brentq

from pm_shuffle.permutation.arrays.assignment import entry_rows
from pm_shuffle.permutation.arrays.messages import matching_size
from pm_shuffle.permutation.inputs import whole_number
from pm_shuffle.permutation.results import best_of, link_counts
from pm_shuffle.permutation.traces import PairingDraws, pairing_draws

_TO_NATURAL_LOG = {"log2": np.log(2), "log": 1.0, "log10": np.log(10), "probability": 1.0}
_LARGEST_SHIFT = 60.0
# Of the links that the candidates allow. The last few would be forced at any cost.
_MOST_LINKED = 0.985


@dataclass(frozen=True, eq=False)
class LinkScores:
    """Scores with the ids of their records. `Matching` and `Permutation` accept it.

    Attributes
    ----------
    scores : scipy.sparse array
        Natural-log odds, with a row for each of `left_ids` and a column for each of `right_ids`.
    left_ids, right_ids : pandas.Index
        Put each file in this order before modelling it: `file.set_index("id").loc[ids]`.
    shift : float
        What `overlap` added to every score.
    """

    scores: sparse.csr_array
    left_ids: pd.Index
    right_ids: pd.Index
    shift: float = 0.0

    def _draws(self, result: Any, var_name: str | None) -> PairingDraws:
        draws = pairing_draws(result, var_name)
        if (draws.n, draws.m) != self.scores.shape:
            raise ValueError(
                f"`{draws.name}` pairs {draws.n} with {draws.m} records, but these scores have "
                f"shape {self.scores.shape}."
            )
        return draws

    def links(self, result: Any, var_name: str | None = None) -> pd.DataFrame:
        """Each pair that was drawn, by id, with its `probability` and whether it is `best`.

        `best` marks the links of `best_match`. `result` is a trace or an MCEM fit.
        """
        draws = self._draws(result, var_name)
        counts, used = link_counts(draws)
        rows, columns = entry_rows(counts), counts.indices
        table = pd.DataFrame(
            {
                self.left_ids.name: self.left_ids[rows],
                self.right_ids.name: self.right_ids[columns],
                "probability": counts.data / used,
                "best": best_of(draws, counts, used)[rows] == columns,
            }
        )
        return table.iloc[np.lexsort((-counts.data, rows))].reset_index(drop=True)

    def relink(
        self,
        result: Any,
        left: pd.DataFrame,
        right: pd.DataFrame,
        copies: int = 5,
        var_name: str | None = None,
    ) -> list[pd.DataFrame]:
        """As `pm_shuffle.relink`, for files in any order that are indexed by their record ids."""
        draws = self._draws(result, var_name)
        left, right = _by_id(left, self.left_ids, "left"), _by_id(right, self.right_ids, "right")
        return list(_joined(draws, left, right, copies))


def link_scores(
    pairs: pd.DataFrame,
    *,
    left: Hashable = "unique_id_l",
    right: Hashable = "unique_id_r",
    weight: Hashable = "match_weight",
    scale: str = "log2",
    overlap: float | None = None,
    left_ids: Any = None,
    right_ids: Any = None,
) -> LinkScores:
    """Turn a table of candidate pairs into scores. The defaults are Splink's.

    Parameters
    ----------
    pairs : pandas.DataFrame
        A row for each candidate pair. Other pairs are forbidden.
    left, right, weight : column names
        The ids in the outcome file and in the covariate file, and the pair's weight.
    scale : {"log2", "log", "log10", "probability"}
        The weights are odds of a match on this scale, or else probabilities.
    overlap : float, optional
        The share of the smaller file expected to have a partner among the candidates. It replaces
        the linker's prior: all scores shift together until that many links are expected, up to
        98.5% of those that the candidates allow.
    left_ids, right_ids : sequences, optional
        All the ids of each file in its own order, with those that have no candidate. By default,
        the sorted ids in `pairs`.

    Examples
    --------
    >>> import pandas as pd
    >>> pairs = pd.DataFrame({"unique_id_l": ["a", "a", "b"], "unique_id_r": [7, 8, 8]})
    >>> link_scores(pairs.assign(match_weight=[5.0, 1.0, 3.0])).scores.shape
    (2, 2)
    """
    if scale not in _TO_NATURAL_LOG:
        raise ValueError(f"`scale` must be one of {list(_TO_NATURAL_LOG)}; got {scale!r}.")
    if overlap is not None and not 0 < overlap <= 1:
        raise ValueError(f"`overlap` must be a share above 0 and at most 1; got {overlap}.")
    names = {"left": left, "right": right, "weight": weight}
    table = pd.DataFrame(pairs).dropna(how="all")
    table = pd.DataFrame({key: _column(table, name, key) for key, name in names.items()})
    if table.empty:
        raise ValueError("`pairs` has no rows.")
    for key, name in names.items():
        if table[key].isna().any():
            raise ValueError(f"`pairs` has no {name!r} in row {table[key].isna().idxmax()}.")
    if str(table["left"].iloc[-1]).strip().casefold() == "total":
        raise ValueError(f"Row {table.index[-1]} of `pairs` is a total, not a pair. Drop it.")
    rows, left_index = _number(table["left"], left_ids, left, "left_ids")
    columns, right_index = _number(table["right"], right_ids, right, "right_ids")
    found = pd.DataFrame(
        {"row": rows, "column": columns, "score": _log_odds(table["weight"], weight, scale)}
    )
    found = found.drop_duplicates()
    if (twice := found.duplicated(["row", "column"])).any():
        row, column = found.loc[twice.idxmax(), "row"], found.loc[twice.idxmax(), "column"]
        raise ValueError(
            f"`pairs` gives ({left_index[row]}, {right_index[column]}) two different weights."
        )
    shape = len(left_index), len(right_index)
    scores = sparse.csr_array((found["score"], (found["row"], found["column"])), shape)
    shift = 0.0 if overlap is None else _shift_for(scores, overlap)
    scores.data = scores.data + shift
    return LinkScores(scores, left_index, right_index, shift)


def _column(table: pd.DataFrame, name: Hashable, argument: str) -> pd.Series:
    def plain(label: Any) -> str:
        return str(label).strip().casefold()

    matches = [each for each in table.columns if each == name] or [
        each for each in table.columns if plain(each) == plain(name)
    ]
    if len(matches) != 1:
        raise ValueError(
            f"`pairs` needs one column named {name!r}, and its columns are {list(table.columns)}. "
            f"Name another with `{argument}=`, or check the separator and header it was read with."
        )
    return table[matches[0]]


def _number(
    ids: pd.Series, known: Any, name: Hashable, argument: str
) -> tuple[np.ndarray, pd.Index]:
    ids = _tidy(ids)
    if known is None:
        codes, index = pd.factorize(ids, sort=True)
        return codes, pd.Index(index, name=name)
    index = pd.Index(_tidy(pd.Series(known)), name=name)
    if index.has_duplicates:
        raise ValueError(f"`{argument}` has {index[index.duplicated()][0]} more than once.")
    codes = index.get_indexer(ids)
    if (codes < 0).any():
        raise ValueError(
            f"`pairs` has the id {ids.iloc[codes.argmin()]} ({ids.dtype}), which is not in "
            f"`{argument}` ({index.dtype})."
        )
    return codes, index


def _tidy(ids: pd.Series) -> pd.Series:
    """Undo what reading does: an empty row makes integer ids floats, and commas leave spaces."""
    if isinstance(ids.dtype, pd.CategoricalDtype):
        ids = ids.astype(ids.cat.categories.dtype)
    if ids.dtype.kind == "f" and (ids % 1 == 0).all():
        if ids.abs().max() >= 2**53:
            raise ValueError(
                "The ids were read as floats, and have lost digits. Read them as text."
            )
        return ids.astype("int64")
    return ids.str.strip() if pd.api.types.infer_dtype(ids) == "string" else ids


def _log_odds(weights: pd.Series, name: Hashable, scale: str) -> np.ndarray:
    values = pd.to_numeric(weights, errors="coerce").to_numpy(float, na_value=np.nan)
    valid = (values >= 0) & (values <= 1) if scale == "probability" else ~np.isnan(values)
    if not valid.all():
        bad, kind = valid.argmin(), "a probability" if scale == "probability" else "a number"
        raise ValueError(
            f"{name!r} is {weights.tolist()[bad]!r} in row {weights.index[bad]}: not {kind}."
        )
    if scale == "probability":  # a linker's 1 is a probability that rounded up
        with np.errstate(divide="ignore"):
            return np.log(values) - np.log1p(-np.minimum(values, 1 - 2.0**-53))
    if name == "match_probability":
        raise ValueError('`weight="match_probability"` needs `scale="probability"`.')
    return np.minimum(values * _TO_NATURAL_LOG[scale], 700.0)


def _shift_for(scores: sparse.csr_array, overlap: float) -> float:
    """The shift at which the expected links make up `overlap`, by belief propagation."""
    smaller, messages = min(scores.shape), np.ones(scores.nnz)
    arrays = scores.indptr.astype(np.int64), scores.indices.astype(np.int32)

    def size(shift: float) -> float:
        return matching_size(*arrays, scores.data + shift, scores.shape[1], messages)

    most = size(_LARGEST_SHIFT)
    target = min(overlap * smaller, _MOST_LINKED * most)
    if target <= size(-_LARGEST_SHIFT):
        return -_LARGEST_SHIFT
    return brentq(lambda shift: size(shift) - target, -_LARGEST_SHIFT, _LARGEST_SHIFT, xtol=0.01)


def _by_id(file: pd.DataFrame, ids: pd.Index, argument: str) -> pd.DataFrame:
    if file.index.has_duplicates:
        raise ValueError(f"`{argument}` has the id {file.index[file.index.duplicated()][0]} twice.")
    if len(absent := ids[~ids.isin(file.index)]):
        raise ValueError(f"`{argument}` must be indexed by record id, and lacks {absent[0]}.")
    return file.loc[ids].rename_axis(ids.name).reset_index(drop=ids.name in file.columns)


def relink(
    result: Any,
    left: pd.DataFrame,
    right: pd.DataFrame,
    copies: int = 5,
    var_name: str | None = None,
) -> list[pd.DataFrame]:
    """Copies of the linked file for multiple imputation, from draws spread over the result.

    Parameters
    ----------
    result : trace or MCEMResult
        An MCEM fit holds the parameters fixed, so its copies vary a little less.
    left, right : pandas.DataFrame
        The outcome rows and the covariate rows, in the model's order. An unmatched row gets
        missing values, and a column in both files gets the suffix "_right".
    copies : int
    var_name : str, optional
    """
    draws = pairing_draws(result, var_name)
    for argument, file, rows in (("left", left, draws.n), ("right", right, draws.m)):
        if len(file) != rows:
            raise ValueError(f"`{argument}` has {len(file)} rows, but `{draws.name}` pairs {rows}.")
    return list(_joined(draws, pd.DataFrame(left), pd.DataFrame(right), copies))


def _joined(
    draws: PairingDraws, left: pd.DataFrame, right: pd.DataFrame, copies: int
) -> Iterator[pd.DataFrame]:
    if whole_number(copies, "copies", 1) > len(draws):
        raise ValueError(f"`copies` is {copies}, but the result has {len(draws)} draws.")
    index, left, right = left.index, left.reset_index(drop=True), right.reset_index(drop=True)
    if draws.unmatched >= 0:  # missing values would turn large integer ids into floats
        nullable = right.select_dtypes(["integer", "bool"]).convert_dtypes().dtypes
        right = right.astype(nullable.to_dict())
    right = right.rename(columns={name: f"{name}_right" for name in left.columns})
    for pairing in draws.take(np.linspace(0, len(draws) - 1, copies).astype(int)):
        partners = right.reindex(pairing).reset_index(drop=True)
        yield left.join(partners).set_axis(index)
