import json
import os
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pm_shuffle import StructureFit, learn_structure
from tests.cca.designs import FACTORS

RELEASED = Path(__file__).parents[1] / "released"


def test_a_fit_without_edges_is_saved(answers, tmp_path):
    fit = learn_structure(answers, FACTORS, max_edges=0)
    fit.save(tmp_path / "fit.json")
    assert StructureFit.load(tmp_path / "fit.json").summary() == fit.summary()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (pickle.dumps, "not a saved fit"),
        (lambda record: b"[1]", "not a saved fit"),
        (lambda record: json.dumps(record | {"version": 3}).encode(), "file version 3"),
        (lambda record: json.dumps(record | {"edges": []}).encode(), "damaged.*dependence"),
    ],
)
def test_other_files_are_refused(fit, tmp_path, spoil, message):
    path = tmp_path / "fit.json"
    fit.save(path)
    path.write_bytes(spoil(json.loads(path.read_text())))
    with pytest.raises(ValueError, match=message):
        StructureFit.load(path)


@pytest.mark.parametrize("family", ["frank", "gaussian"])
def test_files_of_the_first_release_open_whole(family, tmp_path):
    path, known = (
        RELEASED / f"fit-{family}.json",
        json.loads((RELEASED / "expected.json").read_text()),
    )
    fit, expected = StructureFit.load(path), known[family]
    assert fit.family == family and fit.graph.edges == list(map(tuple, expected["edges"]))
    assert list(fit.slope) == expected["slope"] and list(fit.dependence) == expected["dependence"]
    scores = fit.embed(pd.DataFrame(known["rows"]))
    pd.testing.assert_frame_equal(scores, pd.DataFrame(expected["scores"]), atol=1e-5)
    fit.save(tmp_path / "again.json")
    old, new = (json.loads(each.read_text()) for each in (path, tmp_path / "again.json"))
    of_loadings = new["errors"].pop("loadings")
    assert {name: new[name] for name in old} == old | {"version": 2}
    assert fit.converged and StructureFit.load(tmp_path / "again.json").summary() == fit.summary()
    step = 1e-6 * fit.standard_errors["slope"]
    moved = np.sin(np.arctan(fit.slope + step)) - fit.loadings.sum(axis=1)
    np.testing.assert_allclose(of_loadings, 1e6 * moved, rtol=1e-4)
    assert fit.fit_indices.notna().to_dict() == {
        name: name in ("df", "srmr") for name in fit.fit_indices.index
    }


@pytest.mark.parametrize(
    ("family", "place", "value", "message"),
    [
        ("frank", ("estimates", "corr"), [[1, 3], [3, 1]], "corr"),
        ("frank", ("estimates", "corr", 0, 1), 0.0, "corr"),
        ("frank", ("estimates", "corr", 0, 0), 2.0, "corr"),
        ("frank", ("estimates", "slope", 0), 1e200, "slope"),
        ("frank", ("estimates", "dependence", 0), 400.0, "dependence"),
        ("gaussian", ("estimates", "dependence"), [0.9, 0.9, 0.9], "dependence"),
        ("frank", ("family",), "gaussian", "dependence"),
        ("frank", ("family",), "clayton", "family"),
        ("frank", ("errors", "slope", 0), -1.0, "errors of its slope"),
        ("frank", ("encoding", 0, "levels"), [1, 1], "repeat"),
        ("frank", ("edges", 0), ["y0", "y1"], "pairs"),
        ("frank", ("pairs", "probability", 0), 3.0, "probability"),
    ],
)
def test_an_edited_file_that_no_fit_could_give_is_refused(family, place, value, message, tmp_path):
    part = record = json.loads((RELEASED / f"fit-{family}.json").read_text())
    for key in place[:-1]:
        part = part[key]
    part[place[-1]] = value
    (tmp_path / "fit.json").write_text(json.dumps(record))
    with pytest.raises(ValueError, match=f"damaged.*{message}"):
        StructureFit.load(tmp_path / "fit.json")


def test_a_failed_save_leaves_the_old_file(fit, tmp_path):
    resource, path = pytest.importorskip("resource"), tmp_path / "fit.json"
    StructureFit.load(RELEASED / "fit-frank.json").save(path)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            fit.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before and os.listdir(tmp_path) == ["fit.json"]


def test_saving_keeps_a_link_and_the_files_permissions(fit, tmp_path):
    path, link = tmp_path / "fit.json", tmp_path / "latest.json"
    path.touch(0o600)
    link.symlink_to(path)
    fit.save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    np.testing.assert_array_equal(StructureFit.load(path).slope, fit.slope)
