"""A fit as a versioned file of standard JSON, where null stands for NaN and infinity."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pm_shuffle.cca.data.encoding import Encoding
from pm_shuffle.cca.item_graph import ItemGraph

FORMAT, VERSION = "pm_shuffle.StructureFit", 1

_PLAIN = ("method", "family", "n_rows", "stopped", "notes")
_TABLES = ("pairs", "path")
_NOT_FLOAT = ("item_1", "item_2", "status", "action", "n_edges")


def write(fields: dict[str, Any], path: str | PathLike[str]) -> None:
    """Write the fields of a `StructureFit`."""
    graph = fields["graph"]
    for name in [*graph.factors, *graph.items]:
        if not isinstance(name, str | int | float):
            raise ValueError(f"A saved fit's names must be text or numbers, not {name!r}.")
    record = {
        "format": FORMAT,
        "version": VERSION,
        **{name: fields[name] for name in _PLAIN},
        "factors": list(graph.factors.items()),
        "edges": graph.edges,
        "reversed": graph.reversed,
        "encoding": fields["encoding"].to_json(),
        "estimates": _as_lists(fields["_estimates"]),
        "errors": _as_lists(fields["_errors"]),
        **{name: _as_lists(fields[name]) for name in _TABLES},
    }
    Path(path).write_text(json.dumps(record, allow_nan=False), encoding="utf-8")


def _as_lists(arrays: Any) -> dict[str, list[Any]]:
    lists = {}
    for name, values in arrays.items():
        entries = np.array(values, dtype=object)
        if name not in _NOT_FLOAT:
            entries[~np.isfinite(values)] = None
        lists[name] = entries.tolist()
    return lists


def read(path: str | PathLike[str]) -> dict[str, Any]:
    """Return the fields of a `StructureFit`."""
    try:
        record = json.loads(Path(path).read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not a saved fit: {error}") from error
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise ValueError(f"{path} is not a saved fit: it lacks the format {FORMAT!r}.")
    if record.get("version") != VERSION:
        raise ValueError(
            f"{path} has the file version {record.get('version')!r}, but this release of "
            f"pm_shuffle reads version {VERSION}."
        )
    try:
        return _fields(record)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is a damaged fit: {error!r}") from error


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    graph = ItemGraph(dict(record["factors"]), record["edges"], record["reversed"])
    encoding = Encoding.from_json(record["encoding"])
    estimates = _as_arrays(record["estimates"])
    # Compiled code takes these arrays on trust.
    sizes = encoding.n_categories
    wanted = {
        "slope": np.ones(len(graph.items), dtype=bool),
        "cutpoints": np.arange(1, sizes.max()) < sizes[:, None],
        "corr": np.ones((len(graph.factors),) * 2, dtype=bool),
        "dependence": np.ones(len(graph.edges), dtype=bool),
    }
    for name, finite in wanted.items():
        if encoding.items != graph.items or not np.array_equal(
            np.isfinite(estimates[name]), finite
        ):
            raise ValueError(f"its {name} does not match its items and edges")
    estimates["cutpoints"][~wanted["cutpoints"]] = np.inf
    return {
        "graph": graph,
        "encoding": encoding,
        **{name: record[name] for name in _PLAIN},
        **{name: pd.DataFrame(_as_arrays(record[name])) for name in _TABLES},
        "_estimates": estimates,
        "_errors": _as_arrays(record["errors"]),
    }


def _as_arrays(lists: dict[str, list[Any]]) -> dict[str, Any]:
    return {
        name: values if name in _NOT_FLOAT else np.array(values, dtype=float)
        for name, values in lists.items()
    }
