"""A fit as a versioned file of standard JSON, where null stands for NaN and infinity."""

import json
import os
import shutil
from dataclasses import asdict
from itertools import combinations
from os import PathLike
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import pandas as pd

from pm_shuffle.cca.data.continuous import check_levels
from pm_shuffle.cca.data.encoding import Encoding, check_scale, spelling_key
from pm_shuffle.cca.data.groups import Grouping
from pm_shuffle.cca.families.correlation import is_correlation
from pm_shuffle.cca.groups.law import KINDS, Departures, GroupEstimates
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.laws.parameters import Parameters
from pm_shuffle.cca.pairs.indices import Test

FORMAT, VERSION = "pm_shuffle.StructureFit", 2

_PLAIN = ("method", "n_rows", "stopped", "converged", "notes")
_MAPPINGS = ("factors", "anchors", "levels", "missing")
_LISTS = ("edges", "reversed", "family", "uncorrelated", "cross_loadings", "continuous")
_TABLES = ("pairs", "path")
_OF_GROUPS = ("corr", "effect_probability", "item_probability")
_NOT_FLOAT = ("item_1", "item_2", "status", "action", "n_edges")
# The priors keep every estimate far below this.
_LARGEST = 1e4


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
        # JSON would turn a mapping's keys into text.
        **{name: [*x.items()] if name in _MAPPINGS else x for name, x in graph.arguments.items()},
        "encoding": [
            {"item": item, "levels": levels, "missing": fields["encoding"].missing[item]}
            for item, levels in fields["encoding"].levels.items()
        ],
        "estimates": _as_lists(
            fields["_estimates"]._asdict() | {"search_slope": fields["_search_slope"]}
        ),
        "errors": _as_lists(fields["_errors"]._asdict() | {"loadings": fields["_loading_errors"]}),
        **_as_lists({"tests": np.array(fields["_tests"])}),
        "loading_probability": None,
        "groups": fields["_groups"] and _group_record(fields["_groups"]),
        **{name: _as_lists(fields[name]) for name in _TABLES},
    }
    if fields["_loading_probability"] is not None:
        record |= _as_lists({"loading_probability": fields["_loading_probability"]})
    _replace(Path(path).resolve(), json.dumps(record, allow_nan=False))


def _group_record(groups: GroupEstimates) -> dict[str, Any]:
    return {
        **asdict(groups.grouping),
        "estimates": _as_lists(groups.estimates._asdict()),
        "errors": _as_lists(groups.errors._asdict()),
        "arrays": _as_lists({name: getattr(groups, name) for name in _OF_GROUPS}),
    }


def _replace(path: Path, text: str) -> None:
    """Write beside the file and then rename, so that a failure leaves the old file whole."""
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise PermissionError(f"{path} is not a file that can be written.")
    draft = path.with_name(f".{uuid4().hex}.tmp")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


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
    if record.get("version") not in (1, VERSION):
        raise ValueError(
            f"{path} has the file version {record.get('version')!r}, but this release of "
            f"pm_shuffle reads versions up to {VERSION}."
        )
    try:
        return _fields(_from_version_1(record) if record["version"] == 1 else record)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is a damaged fit: {error!r}") from error


def _from_version_1(record: dict[str, Any]) -> dict[str, Any]:
    """That version has one loading an item, and no χ², which takes the rows."""
    slope, error = (
        np.array(record[part]["slope"], dtype=float) for part in ("estimates", "errors")
    )
    n_factors, n_pairs = (
        len(record["factors"]),
        sum(x is not None for x in record["pairs"]["correlation"]),
    )
    df = n_pairs - len(slope) - n_factors * (n_factors - 1) // 2 - len(record["edges"])

    def is_run(scale: list[Any]) -> bool:
        return isinstance(scale[0], int) and scale == list(range(scale[0], scale[0] + len(scale)))

    # It does not say which levels were declared. Any but a run of numbers may have been.
    return record | {
        "uncorrelated": [],
        "cross_loadings": [],
        "anchors": [],
        "continuous": [],
        "levels": [(x["item"], x["levels"]) for x in record["encoding"] if not is_run(x["levels"])],
        "missing": [(x["item"], x["missing"]) for x in record["encoding"] if x["missing"]],
        "converged": not any("did not converge" in note for note in record["notes"]),
        "errors": record["errors"] | {"loadings": error * np.hypot(1, slope) ** -3},
        "tests": [[None, max(df, 0), None, None], [None, n_pairs, None, None]],
        "loading_probability": None,
        "groups": None,
    }


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    arguments: dict[str, Any] = {name: dict(record[name]) for name in _MAPPINGS}
    graph = ItemGraph(**arguments, **{name: record[name] for name in _LISTS})
    estimates, errors = _as_arrays(record["estimates"]), _as_arrays(record["errors"])
    chances, shape = record["loading_probability"], (len(graph.items), len(graph.factors))
    parts = [{row["item"]: row[key] for row in record["encoding"]} for key in ("levels", "missing")]
    fields = {
        "graph": graph,
        "encoding": Encoding(parts[0], parts[1], tuple(graph.levels), tuple(graph.continuous)),
        **{name: record[name] for name in _PLAIN},
        **{name: pd.DataFrame(_as_arrays(record[name])) for name in _TABLES},
        "_search_slope": estimates.pop("search_slope").reshape(len(graph.items)),
        "_estimates": Parameters(**estimates),
        "_loading_errors": errors.pop("loadings").reshape(graph.loadings.shape[1]),
        "_errors": Parameters(**errors),
        "_loading_probability": chances and np.array(chances, dtype=float).reshape(shape),
        "_tests": tuple(map(Test._make, np.array(record["tests"], dtype=float).reshape(2, -1))),
        "_groups": record["groups"] and _read_groups(record["groups"], graph),
    }
    _check_estimates(fields)
    _check_pairs(graph, fields["pairs"])
    return fields


def _read_groups(record: dict[str, Any], graph: ItemGraph) -> GroupEstimates:
    grouping = Grouping(record["column"], record["labels"])
    estimates, errors = (Departures(**_as_arrays(record[part])) for part in ("estimates", "errors"))
    groups = GroupEstimates(grouping, estimates, errors, **_as_arrays(record["arrays"]))
    size, n_factors, n_items = len(grouping.labels), len(graph.factors), len(graph.items)
    shapes = [(size, n_factors)] * 2 + [(size, len(KINDS), n_items)]
    wanted = [*shapes, *shapes, (size, n_factors, n_factors), shapes[-1], (n_items,)]
    arrays = [*estimates, *errors, *(getattr(groups, name) for name in _OF_GROUPS)]
    valid = {
        "labels": len({*map(spelling_key, grouping.labels)} - {None}) == size > 1,
        "shapes": [each.shape for each in arrays] == wanted,
        "estimates": all((np.abs(each) < _LARGEST).all() for each in estimates)
        and (estimates.variance > 0).all()
        and (np.abs(estimates.effects[:, -1]) < np.log(_LARGEST)).all(),
        "correlations": all(map(is_correlation, groups.corr)),
        "probabilities": not any((abs(each - 0.5) > 0.5001).any() for each in arrays[-2:]),
    }
    for name, is_valid in valid.items():
        if not is_valid:
            raise ValueError(f"no fit has its groups' {name}")
    return groups


def _check_estimates(fields: dict[str, Any]) -> None:
    """Refuse what no fit could give. Compiled code takes these arrays on trust."""
    graph, encoding, estimates = fields["graph"], fields["encoding"], fields["_estimates"]
    if encoding.items != graph.items:
        raise ValueError("its levels do not match its items")
    for item, scale in encoding.levels.items():
        check_scale(item, scale)
        if item in graph.continuous:
            check_levels(item, scale)
    sizes = encoding.n_categories
    exists = np.arange(1, sizes.max()) < sizes[:, None]
    shapes = (len(graph.factors),) * 2, graph.loadings.shape[1:], exists.shape, (len(graph.edges),)
    for name, shape, values, errors in zip(
        Parameters._fields, shapes, estimates, fields["_errors"], strict=True
    ):
        finite = exists if name == "cutpoints" else np.ones(shape, dtype=bool)
        if not np.array_equal(np.abs(values) < _LARGEST, finite):
            raise ValueError(f"its {name} does not match its items and edges, or is out of range")
        if errors.shape != shape or (errors < 0).any():
            raise ValueError(f"the errors of its {name} are not valid")
    corr, _, cutpoints, dependence = estimates
    cutpoints[~exists] = np.inf
    valid = {
        "cutpoints": (cutpoints[:, 1:] > cutpoints[:, :-1])[exists[:, 1:]].all(),
        "corr": is_correlation(corr)
        and np.count_nonzero(corr[~graph.is_correlated]) == len(graph.uncorrelated),
        "dependence": graph.edge_family.penalty(graph.edge_items, dependence),
        "n_rows": fields["n_rows"] > 0,
    }
    for name, is_valid in valid.items():
        if not is_valid:
            raise ValueError(f"no fit has its {name}")


def _check_pairs(graph: ItemGraph, pairs: pd.DataFrame) -> None:
    ends = pd.Series(zip(pairs["item_1"], pairs["item_2"], strict=True))
    edges = ends[pairs["status"].str.startswith("edge")]
    if list(ends) != list(combinations(graph.items, 2)) or {*map(frozenset, edges)} != {
        *map(frozenset, graph.edges)
    }:
        raise ValueError("its pairs do not match its items and edges")
    if (pairs["correlation"].abs() > 1).any() or (abs(pairs["probability"] - 0.5) > 0.5001).any():
        raise ValueError("its pairs have a correlation or a probability out of range")


def _as_arrays(lists: dict[str, list[Any]]) -> dict[str, Any]:
    return {
        name: values if name in _NOT_FLOAT else np.array(values, dtype=float)
        for name, values in lists.items()
    }
