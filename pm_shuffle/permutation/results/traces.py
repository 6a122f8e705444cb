"""Read and build ArviZ's containers on both of its lines, and the pairings in them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import xarray as xr
from pymc import Model
from xarray.backends import BackendArray

from pm_shuffle.backend.compat import groups_of
from pm_shuffle.backend.compat import xarray_indexing as indexing
from pm_shuffle.permutation.graph.data_columns import data_fingerprints
from pm_shuffle.permutation.moves.sweep import is_blockwise
from pm_shuffle.permutation.results.store import PairingStore
from pm_shuffle.permutation.structures import FalseLinks, Structure

_UNMATCHED, _BLOCKWISE, _FALSE = "_unmatched_value", "_blockwise", "_false_links"
_IDS = "_left_ids", "_right_ids"
_DATA, _MOST_COLUMNS = "_data_columns", 100


def data_facts(model: Model, name: str) -> dict[str, int]:
    """Sample statistics that tell `relink` which columns the outcome model used."""
    found = data_fingerprints(model, name, _MOST_COLUMNS)
    if found is None:
        return {}
    return {name + _DATA: len(found), **{f"{name}{_DATA}_{k}": x for k, x in enumerate(found)}}


def prior_facts(name: str, structure: Structure) -> dict[str, Any]:
    """Sample statistics with what the results must know of a prior, even after reloading."""
    return {
        name + _UNMATCHED: int(structure.no_partner),
        name + _BLOCKWISE: bool(is_blockwise(structure.scores) and not structure.pool),
        **({name + _FALSE: True} if isinstance(structure, FalseLinks) else {}),
        **{name + key: x for key, x in zip(_IDS, structure.fingerprints, strict=False)},
    }


class _Stored(BackendArray):
    """Chains of stored pairings as one array, of which xarray reads only what is asked for."""

    def __init__(self, stores: Sequence[PairingStore], draws: int) -> None:
        self.stores = stores
        self.shape, self.dtype = (len(stores), draws, len(stores[0].reference)), np.dtype("int32")

    def __getitem__(self, key: Any) -> np.ndarray:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)

    def _read(self, key: tuple) -> np.ndarray:
        chains, draws = (np.arange(self.shape[k])[key[k]] for k in (0, 1))
        shape = np.broadcast_to(False, self.shape[2])[key[2]].shape
        found = np.empty((chains.size * draws.size, *shape), np.int32)
        for t, (chain, draw) in enumerate(product(chains.flat, draws.flat)):
            found[t] = self.stores[chain][draw][key[2]]
        return found.reshape(chains.shape + draws.shape + shape)


def stored_variable(stores: Sequence[PairingStore], draws: int, row_dim: str) -> xr.Variable:
    return xr.Variable(
        ("chain", "draw", row_dim), indexing.LazilyIndexedArray(_Stored(stores, draws))
    )


@dataclass
class PairingDraws:
    """One pairing's draws, chain after chain."""

    name: str
    values: xr.Variable  # chain × draw × row
    unmatched: int  # −1 in a permutation
    blockwise: bool
    fingerprints: tuple[int, ...] = ()  # of both files' ids, if the prior had them
    false_links: bool = False
    data: list[int] | None = None  # fingerprints of the outcome model's columns, if recorded

    @property
    def n(self) -> int:
        return self.values.shape[2]

    @property
    def m(self) -> int:
        return self.n if self.unmatched < 0 else self.unmatched

    def __len__(self) -> int:
        return self.values.shape[0] * self.values.shape[1]

    def partners(self, pairings: np.ndarray) -> np.ndarray:
        """A stand-in is no link, so it becomes `unmatched`."""
        if self.unmatched < 0:
            return pairings
        alone = pairings != np.arange(self.n) if self.false_links else pairings < 0
        return np.where(alone, self.unmatched, pairings)

    def take(self, numbers: np.ndarray) -> np.ndarray:
        chains, draws = np.divmod(numbers, self.values.shape[1])
        found = np.empty((len(numbers), self.n), np.int32)
        for chain in np.unique(chains):
            found[chains == chain] = self.values[chain, draws[chains == chain]].values
        return self.partners(found)

    def batches(self) -> Iterator[np.ndarray]:
        """All draws, a few at a time. Those given so far are always spread over the whole trace."""
        order = np.argsort(np.arange(len(self)) * 0.6180339887498949 % 1)
        size = max(1, 2**24 // self.n)
        return (self.take(order[k : k + size]) for k in range(0, len(self), size))

    def astray(self, pairings: np.ndarray) -> np.ndarray:
        """Which rows are displaced or, where rows may have no partner, have none."""
        if self.unmatched >= 0:
            return self.partners(pairings) == self.unmatched
        return pairings != np.arange(self.n, dtype=np.int32)


def as_groups(result: Any) -> dict[str, xr.Dataset]:
    """The groups of a trace or of an MCEM fit."""
    if hasattr(result, "to_inferencedata"):  # a ZarrTrace
        result = result.to_inferencedata()
    groups = result.groups() if hasattr(result, "pairing_groups") else groups_of(result)
    if "posterior" not in groups:
        raise ValueError("The trace has no posterior.")
    if (stats := groups.get("sample_stats")) is not None:
        # A ZarrTrace puts the number of its step before each statistic.
        names = {re.sub(r"^sampler_\d+__", "", str(each)): each for each in stats}
        groups["sample_stats"] = stats.rename({old: new for new, old in names.items()})
    return groups


def pairing_names(groups: Mapping[str, xr.Dataset]) -> list[str]:
    stats = map(str, groups.get("sample_stats", ()))
    names = [each.removesuffix(_UNMATCHED) for each in stats if each.endswith(_UNMATCHED)]
    return names or [str(k) for k, x in groups["posterior"].items() if _holds_permutations(x)]


def _holds_permutations(values: xr.DataArray) -> bool:
    if values.ndim != 3 or values.dtype.kind not in "iu":
        return False
    return bool((np.sort(values.values) == np.arange(values.shape[2])).all())


def pairing_draws(result: Any, var_name: str | None) -> PairingDraws:
    groups = result.pairing_groups() if hasattr(result, "pairing_groups") else as_groups(result)
    names = pairing_names(groups)
    if var_name is None and len(names) > 1:
        raise ValueError(f"The result has several pairings; choose `var_name` among {names}.")
    if not names:
        raise ValueError(
            "The result holds no permutation. A Matching or FalseLinks also needs the trace's "
            "`sample_stats`."
        )
    name = names[0] if var_name is None else var_name
    if name not in names:
        raise ValueError(f"`var_name` must be among {names}; got {name!r}.")
    if name not in groups["posterior"]:
        raise ValueError(f"The draws of `{name}` were not stored: add it to `var_names`.")
    values, stats = groups["posterior"][name].variable, groups.get("sample_stats", xr.Dataset())
    values = values.set_dims({"chain": 1, "draw": 1, **values.sizes}) if values.ndim < 3 else values
    unmatched, blockwise = (
        stats[name + key].values.flat[0] if name + key in stats else default
        for key, default in ((_UNMATCHED, -1), (_BLOCKWISE, False))
    )
    ids = tuple(int(stats[name + key].values.flat[0]) for key in _IDS if name + key in stats)
    values = values.transpose("chain", "draw", ...)
    data = None
    if (key := name + _DATA) in stats and stats[key].values.flat[0] >= 0:
        data = [
            int(stats[f"{key}_{k}"].values.flat[0]) for k in range(int(stats[key].values.flat[0]))
        ]
    return PairingDraws(
        name, values, int(unmatched), bool(blockwise), ids, name + _FALSE in stats, data
    )
