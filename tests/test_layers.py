"""The tree is the architecture: a part imports only from the rows above its own."""

import ast
from pathlib import Path

import pytest

import pm_shuffle

ROOT = Path(pm_shuffle.__file__).parent
LAYERS = {
    "cca": [
        "families",
        "item_graph",
        "data laws",
        "embedding",
        "pairs",
        "ops search",
        "groups",
        "silva models results",
        "learn",
    ],
    "permutation": [
        "core",
        "sums",
        "moves",
        "structures",
        "inputs",
        "graph",
        "results",
        "priors model",
        "outcomes",
        "start model_free",
        "checks",
        "mcmc em",
        "adjusted",
        "plots",
    ],
}
ROWS = {
    f"{half}/{part}": row
    for half, layers in LAYERS.items()
    for row, parts in enumerate(layers)
    for part in parts.split()
} | {"backend": -1}
PRIVATE = ("pytensor.link.numba.", "numba.core", "xarray.core")
FILES = [each for each in sorted(ROOT.rglob("*.py")) if each.name != "__init__.py"]


def part_of(module):
    path = module.removeprefix("pm_shuffle.").replace(".", "/") + "/"
    return max((part for part in ROWS if path.startswith(part + "/")), key=len)


def imports(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            parent = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (parent + alias.name for alias in node.names)


def test_imports_run_one_way_and_the_halves_stay_apart():
    wrong = []
    for file in FILES:
        own = part_of(".".join(file.relative_to(ROOT).with_suffix("").parts))
        for other in {part_of(each) for each in imports(file) if each.startswith("pm_shuffle")}:
            near = other.split("/")[0] in ("backend", own.split("/")[0])
            if other != own and not (near and ROWS[other] < ROWS[own]):
                wrong.append(f"{file.relative_to(ROOT)} imports {other}")
    assert not wrong


def test_private_names_are_imported_in_one_file():
    users = {
        file.relative_to(ROOT).as_posix()
        for file in FILES
        for name in imports(file)
        if "._" in name or name.startswith(PRIVATE)
    }
    assert users == {"backend/compat.py"}


@pytest.mark.parametrize("folder", sorted({each.parent for each in FILES}), ids=lambda x: x.name)
def test_no_folder_is_crowded(folder):
    assert sum(each.parent == folder for each in FILES) <= 13
