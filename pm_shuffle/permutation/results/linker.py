"""From a record linker's candidate pairs to scores, and from draws back to record ids."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from pymc import Model
from scipy import sparse
from scipy.optimize import brentq

from pm_shuffle.backend.frames import to_pandas
from pm_shuffle.permutation.core.assignment import entry_rows
from pm_shuffle.permutation.results.imputation import joined
from pm_shuffle.permutation.results.links import best_of, link_counts
from pm_shuffle.permutation.results.records import by_id, check_order, fingerprint, read_ids
from pm_shuffle.permutation.results.traces import PairingDraws, pairing_draws
from pm_shuffle.permutation.sums.messages import matching_size

_TO_NATURAL_LOG = {"log2": np.log(2), "log": 1.0, "log10": np.log(10), "probability": 1.0}
_LEFT, _RIGHT, _WEIGHT = "unique_id_l", "unique_id_r", "match_weight"
_SOURCES = "source_dataset_l", "source_dataset_r"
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
        The records of the outcome file and of the covariate file, in the model's order.
    shift : float
        What `overlap` added to every score.
    in_own_order : bool
        Whether the ids were given. If not they are sorted, and no outcome can be modelled.
    """

    scores: sparse.csr_array
    left_ids: pd.Index
    right_ids: pd.Index
    shift: float = 0.0
    in_own_order: bool = True

    def _draws(self, result: Any, var_name: str | None) -> PairingDraws:
        draws = pairing_draws(result, var_name)
        if (draws.n, draws.m) != self.scores.shape:
            raise ValueError(
                f"`{draws.name}` pairs {draws.n} with {draws.m} records, but these scores have "
                f"shape {self.scores.shape}."
            )
        if draws.fingerprints:
            same = draws.fingerprints == (fingerprint(self.left_ids), fingerprint(self.right_ids))
        else:  # the prior was given a bare matrix, so the pairs are all there is to go by
            drawn = next(draws.batches())[:20]
            rows = np.broadcast_to(np.arange(draws.n), drawn.shape)
            listed = entry_rows(self.scores).astype(np.int64) * draws.m + self.scores.indices
            pairs = (rows * draws.m + drawn)[drawn != draws.unmatched]
            same = draws.blockwise or bool(np.isin(pairs, listed).all())
        if not same:
            raise ValueError(
                f"`{draws.name}` was drawn for other records than these, or in another order. "
                "Give `link_scores` the `left_ids` and `right_ids` that the model was built on."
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
        left: Any,
        right: Any,
        copies: int = 5,
        var_name: str | None = None,
        *,
        keep: Any = None,
        model: Model | None = None,
    ) -> list[pd.DataFrame]:
        """As `pm_shuffle.relink`, for files in any order, with ids in their index or a column."""
        draws = self._draws(result, var_name)
        left, right = by_id(left, self.left_ids, "left"), by_id(right, self.right_ids, "right")
        ids = fingerprint(self.left_ids), fingerprint(self.right_ids)
        return joined(result, draws, {"left": left, "right": right}, copies, model, keep, ids)


def link_scores(
    pairs: Any,
    *,
    left: Hashable = _LEFT,
    right: Hashable = _RIGHT,
    weight: Hashable = _WEIGHT,
    scale: str | None = None,
    overlap: float | None = None,
    left_ids: Any = None,
    right_ids: Any = None,
    left_dataset: Hashable | None = None,
) -> LinkScores:
    """Turn a table of candidate pairs into scores. The defaults are Splink's.

    Parameters
    ----------
    pairs : data frame of any library, Splink's result, or Series indexed by pairs of ids
        A row for each candidate pair. Other pairs are forbidden.
    left, right, weight : column names
        The ids in the outcome file and in the covariate file, and the pair's weight.
    scale : {"log2", "log", "log10", "probability"}, optional
        The weights are odds of a match on this scale, or else probabilities. The default is
        "log2", except for weights that could be probabilities, which need their scale.
    overlap : float, optional
        The share of the smaller file expected to have a partner among the candidates. It replaces
        the linker's prior: all scores shift together until that many links are expected, up to
        98.5% of those that the candidates allow.
    left_ids, right_ids : sequences, optional
        All the ids of each file in its own order, with those that have no candidate. A model of
        outcomes needs both. For links from the scores alone, the sorted ids in `pairs` serve.
    left_dataset : str, optional
        The outcome file's name in Splink's `source_dataset_l` or `source_dataset_r`. It is needed
        unless the ids show which file that is.

    Examples
    --------
    >>> import pandas as pd
    >>> pairs = pd.DataFrame({"unique_id_l": ["a", "a", "b"], "unique_id_r": [7, 8, 8]})
    >>> link_scores(pairs.assign(match_weight=[5.0, 1.0, 3.0])).scores.shape
    (2, 2)
    """
    if scale is not None and scale not in _TO_NATURAL_LOG:
        raise ValueError(f"`scale` must be one of {list(_TO_NATURAL_LOG)}; got {scale!r}.")
    if overlap is not None and not 0 < overlap <= 1:
        raise ValueError(f"`overlap` must be a share above 0 and at most 1; got {overlap}.")
    names = {"left": left, "right": right, "weight": weight}
    whole = _as_table(pairs, left, right, weight).dropna(how="all")
    table = pd.DataFrame({key: _column(whole, name, key) for key, name in names.items()})
    if table.empty:
        raise ValueError("`pairs` has no rows.")
    for key, name in names.items():
        if table[key].isna().any():
            raise ValueError(f"`pairs` has no {name!r} in row {table[key].isna().idxmax()}.")
    if str(table["left"].iloc[-1]).strip().casefold() == "total":
        raise ValueError(f"Row {table.index[-1]} of `pairs` is a total, not a pair. Drop it.")
    ids = [read_ids(table[key], f"{names[key]!r}") for key in ("left", "right")]
    known = [_file_ids(left_ids, "left_ids"), _file_ids(right_ids, "right_ids")]
    ids = _outcomes_first(whole, ids, known, _plain(left).endswith("_r"), left_dataset)
    rows, left_index = _number(ids[0], known[0], left, "left_ids")
    columns, right_index = _number(ids[1], known[1], right, "right_ids")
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
    ordered = left_ids is not None and right_ids is not None
    return LinkScores(scores, left_index, right_index, shift, ordered)


def _as_table(pairs: Any, left: Hashable, right: Hashable, weight: Hashable) -> pd.DataFrame:
    pairs = to_pandas(
        pairs.as_pandas_dataframe() if hasattr(pairs, "as_pandas_dataframe") else pairs
    )
    table = pairs.to_frame(weight) if isinstance(pairs, pd.Series) else pd.DataFrame(pairs)
    if table.index.nlevels != 2 or left in table.columns:
        return table
    # recordlinkage indexes its pairs by the first file's id, then the second's.
    if (left, right) == (_LEFT, _RIGHT) and not {left, right} & set(table.index.names):
        table = table.rename_axis([left, right])
    return table.reset_index()


def _plain(label: Any) -> str:
    return str(label).strip().casefold()


def _column(table: pd.DataFrame, name: Hashable, argument: str) -> pd.Series:
    matches = [each for each in table.columns if each == name] or [
        each for each in table.columns if _plain(each) == _plain(name)
    ]
    if len(matches) != 1:
        raise ValueError(
            f"`pairs` needs one column named {name!r}, and its columns are {list(table.columns)}. "
            f"Name another with `{argument}=`, or check the separator and header it was read with."
        )
    return table[matches[0]]


def _file_ids(ids: Any, argument: str) -> pd.Index | None:
    if ids is None:
        return None
    if (index := read_ids(ids, f"`{argument}`")).has_duplicates:
        raise ValueError(f"`{argument}` has {index[index.duplicated()][0]} more than once.")
    return index


def _outcomes_first(
    table: pd.DataFrame, ids: list[pd.Index], known: list, swapped: bool, chosen: Hashable | None
) -> list[pd.Index]:
    """Splink's left side is the file whose name sorts first, whichever has the outcomes.

    `swapped` says that the user took the outcomes' ids from its right side.
    """
    found = [x for name in _SOURCES for label, x in table.items() if _plain(label) == name]
    if len(found) != 2:
        if found or chosen is not None:
            raise ValueError(f"To tell its files apart, `pairs` needs both of {_SOURCES}.")
        return ids
    sources = [x.astype(str).str.strip().to_numpy(str) for x in found[:: -1 if swapped else 1]]
    files = sorted({str(name) for each in sources for name in pd.unique(each)})
    if len(files) > 2:
        raise ValueError(f"`pairs` links the files {files}. Keep the pairs between two of them.")
    if (inside := sources[0] == sources[1]).any():
        raise ValueError(
            f"Row {table.index[inside.argmax()]} of `pairs` joins two records of "
            f"{str(sources[0][inside.argmax()])!r}. Remove each file's duplicates, and keep the "
            'pairs between the files, as link_type="link_only" gives.'
        )

    def arranged(file: str) -> list[pd.Index]:
        kept = sources[0] == file
        if kept.all() or not kept.any():
            return ids if kept.all() else ids[::-1]
        return [read_ids(x.where(kept, y), "`pairs`") for x, y in (ids, ids[::-1])]

    def fits(file: str) -> bool:
        return all(y is None or x.isin(y).all() for x, y in zip(arranged(file), known, strict=True))

    if chosen is not None:
        possible = [file for file in files if file == str(chosen)]
    elif swapped and (sources[0] == sources[0][0]).all():
        possible = [sources[0][0]]
    elif not (possible := list(filter(fits, files))):
        return ids  # and the id that is missing will be named
    if len(possible) != 1:
        raise ValueError(
            f"`pairs` links the files {files[0]!r} and {files[1]!r}. Which has the outcomes? Pass "
            "its name as `left_dataset`, and its ids as `left_ids`."
        )
    return arranged(possible[0])


def _number(
    ids: pd.Index, known: pd.Index | None, name: Hashable, argument: str
) -> tuple[np.ndarray, pd.Index]:
    index = (ids.unique().sort_values() if known is None else known).rename(name)
    codes = index.get_indexer(ids)
    if (codes < 0).any():
        raise ValueError(
            f"`pairs` has the id {ids[codes.argmin()]} ({ids.dtype}), which is not in "
            f"`{argument}` ({index.dtype})."
        )
    return codes, index


def _log_odds(weights: pd.Series, name: Hashable, scale: str | None) -> np.ndarray:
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
    if _plain(name) == "match_probability":
        raise ValueError(f'`weight={name!r}` needs `scale="probability"`.')
    # Splink's own weights are all positive above a threshold. Any others may be percentages.
    if scale is None and values.min() >= 0 and (values.max() <= 1 or _plain(name) != _WEIGHT):
        raise ValueError(
            f"The weights lie between {values.min():g} and {values.max():g}, and may not be log "
            f"odds. Say what they are with `scale`, one of {list(_TO_NATURAL_LOG)}."
        )
    return np.minimum(values * _TO_NATURAL_LOG[scale or "log2"], 700.0)


def _shift_for(scores: sparse.csr_array, overlap: float) -> float:
    """The shift at which the expected links make up `overlap`, by belief propagation."""
    smaller, messages = min(scores.shape), np.ones(scores.nnz)
    arrays = scores.indptr.astype(np.int64), scores.indices.astype(np.int32)

    @cache
    def size(shift: float) -> float:
        return matching_size(*arrays, scores.data + shift, scores.shape[1], messages)

    # Messages settle slowly at extreme shifts, so the search works outward from none.
    target, low, high = overlap * smaller, 0.0, 0.0
    while _MOST_LINKED * size(high) < target and high < _LARGEST_SHIFT:
        low, high = high, min(3 * high + 2, _LARGEST_SHIFT)
    target = min(target, _MOST_LINKED * size(high))
    while size(low) > target:
        if low == -_LARGEST_SHIFT:
            return low
        low, high = max(low / 2 - 1 if low > 0 else 3 * low - 2, -_LARGEST_SHIFT), low
    return brentq(lambda shift: size(shift) - target, low, high, xtol=0.01)


def relink(
    result: Any,
    left: Any,
    right: Any,
    copies: int = 5,
    var_name: str | None = None,
    *,
    keep: Any = None,
    model: Model | None = None,
) -> list[pd.DataFrame]:
    """Copies of the linked file for multiple imputation, from draws spread over the result.

    They hold the ids, and the columns that the outcome model used. Any other column would be more
    biased than in the file as it was linked, so it is left out, and a message names it.

    Parameters
    ----------
    result : trace or MCEMResult
        An MCEM fit holds the parameters fixed, so its copies vary a little less.
    left, right : data frames
        The outcome rows and the covariate rows, in the model's order. An unmatched row gets
        missing values, and a column in both files gets the suffix "_right".
    copies : int
    var_name : str, optional
    keep : column names or True, optional
        Columns to keep although they were not found in the model's data, or True for all.
    model : pm.Model, optional
        Needed only if the result does not record the model's data, as with over 100 columns.
    """
    draws = pairing_draws(result, var_name)
    left, right = pd.DataFrame(to_pandas(left)), pd.DataFrame(to_pandas(right))
    for argument, file, rows in (("left", left, draws.n), ("right", right, draws.m)):
        if len(file) != rows:
            raise ValueError(f"`{argument}` has {len(file)} rows, but `{draws.name}` pairs {rows}.")
    if draws.fingerprints:
        check_order(left, draws.fingerprints[0], "left")
        check_order(right, draws.fingerprints[1], "right")
    files = {"left": left, "right": right}
    return joined(result, draws, files, copies, model, keep, draws.fingerprints)
