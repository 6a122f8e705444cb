"""Copies of the joined file, without the columns that relinking would harm.

A drawn partner suits the columns that the outcome model used. For any other column it is a fresh
wrong link, which weakens that column's relations with the other file even more than before.
"""

import logging
import re
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from pymc import Model

from pm_shuffle.permutation.graph.data_columns import (
    column_fingerprint,
    columns_of,
    data_fingerprints,
    is_among,
)
from pm_shuffle.permutation.graph.ops import pairing_op
from pm_shuffle.permutation.inputs import whole_number
from pm_shuffle.permutation.results.records import id_columns
from pm_shuffle.permutation.results.traces import PairingDraws, as_groups

_ID = re.compile(r"(?i:(.*[\W_])?id([\W_].*)?)|.*[a-z]I[dD]")
_INSIST = "`keep=[...]` with their names, or `keep=True` for all columns"


def joined(
    result: Any,
    draws: PairingDraws,
    files: Mapping[str, pd.DataFrame],
    copies: int,
    model: Model | None,
    keep: Any,
    ids: tuple[int, ...],
) -> list[pd.DataFrame]:
    """`files` are "left" and "right" in the model's order, and `ids` their ids' fingerprints."""
    if whole_number(copies, "copies", 1) > len(draws):
        raise ValueError(f"`copies` is {copies}, but the result has {len(draws)} draws.")
    pairings = draws.take(np.linspace(0, len(draws) - 1, copies).astype(int))
    left, right = (files[side].reset_index(drop=True) for side in ("left", "right"))
    renamed = {name: f"{name}_right" for name in left.columns}
    if keep is not True:
        asked = _names(keep, [*left.columns, *right.columns])
        doubtful = {
            side: _doubtful(file, pairings if draws.unmatched < 0 else None, own)
            for (side, file), own in zip(files.items(), ids or (None, None), strict=True)
        }
        if doubtful["right"]:
            out = _left_out(files, doubtful, asked, _data_read(result, draws, model))
            left, right = left.drop(columns=out["left"]), right.drop(columns=out["right"])
    if draws.unmatched >= 0:  # missing values would turn large integer ids into floats
        nullable = right.select_dtypes(["integer", "bool"]).convert_dtypes().dtypes
        right = right.astype(nullable.to_dict())
    right = right.rename(columns=renamed)
    partners = (right.reindex(pairing).reset_index(drop=True) for pairing in pairings)
    return [left.join(each).set_axis(files["left"].index) for each in partners]


def _names(keep: Any, columns: list[Hashable]) -> list[Hashable]:
    if keep is None or keep is False:
        return []
    names = list(keep) if pd.api.types.is_list_like(keep) else [keep]
    if unknown := [name for name in names if name not in columns]:
        raise ValueError(f"`keep` has {unknown}, but the files' columns are {columns}.")
    return names


def _doubtful(file: pd.DataFrame, pairings: np.ndarray | None, ids: int | None) -> list[Hashable]:
    """All columns but ids, and those that relinking leaves as they are, such as the blocks."""
    known, doubtful = id_columns(file, ids) if ids else [], []
    for name, column in file.items():
        try:
            codes, labels = pd.factorize(column, use_na_sentinel=False)
        except TypeError:  # lists and the like, which no model reads
            continue
        still = len(labels) == 1 or (pairings is not None and (codes[pairings] == codes).all())
        is_id = len(labels) == len(column) and (
            name in known
            or bool(_ID.fullmatch(str(name)))
            or pd.api.types.is_string_dtype(labels)
            or (column.dtype.kind in "iu" and _counts_rows(column.to_numpy(float, na_value=np.nan)))
        )
        doubtful += [] if still or is_id else [name]
    return doubtful


def _counts_rows(values: np.ndarray) -> bool:
    return values[0] in (0, 1) and bool((np.diff(values) == 1).all())


def _data_read(result: Any, draws: PairingDraws, model: Model | None) -> set[int] | None:
    """The fingerprints of the outcome model's data, if they can be known."""

    def is_its(model: Any) -> bool:
        op = pairing_op(model[draws.name]) if model and draws.name in model.named_vars else None
        return op is not None and op.structure.n == draws.n

    if model is not None and not is_its(model):
        raise ValueError(f"The result's `{draws.name}` is not a pairing of `model`.")
    if draws.data is not None:
        return set(draws.data)
    if is_its(model := model or Model.get_context(error_if_none=False)):
        return set(data_fingerprints(model, draws.name) or ())
    groups = {} if hasattr(result, "pairing_groups") else as_groups(result)
    if "constant_data" not in groups:
        return None
    arrays = [*groups["constant_data"].values(), *groups.get("observed_data", {}).values()]
    return {
        column_fingerprint(column, side)
        for side, rows in (("left", draws.n), ("right", draws.m))
        for array in arrays
        for column in columns_of(array.values, rows, side == "right" and draws.unmatched >= 0)
    }


def _left_out(
    files: Mapping[str, pd.DataFrame],
    doubtful: Mapping[str, list[Hashable]],
    asked: list[Hashable],
    read: set[int] | None,
) -> dict[str, list[Hashable]]:
    out: dict[str, list[Hashable]] = {"left": [], "right": []}
    # Links that no outcome informed favour no column of the outcome file.
    for side in ("right",) if read == set() else ("right", "left"):
        names = [name for name in doubtful[side] if name not in asked]
        out[side] = [x for x in names if not (read and is_among(files[side][x], read, side))]
        if out[side] and out[side] == doubtful[side] and read != set():
            cause = "the result does not say" if read is None else "its data match none of them"
            raise ValueError(
                f"Relinking biases the columns that the outcome model did not use. Of {out[side]} "
                f"in `{side}`, which did it use? It cannot be known: {cause}. Pass "
                f"{'`model=`, or ' * (read is None)}{_INSIST}."
            )
    if listed := " and ".join(f"{names} of `{side}`" for side, names in out.items() if names):
        logging.getLogger("pymc").warning(
            f"`relink` left out {listed}, which it did not find in the outcome model's data. In "
            "relinked copies such columns are more biased than in the file as it was linked. Add "
            f"them to the model or, to insist, pass {_INSIST}."
        )
    return out
