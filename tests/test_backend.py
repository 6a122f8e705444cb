import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest

import pm_shuffle
from pm_shuffle.backend.jit import jit

HELPER = """
from pm_shuffle.backend.jit import jit
@jit
def inner(): return {}
"""
KERNEL = """
from pm_shuffle.backend.jit import jit
from pm_shuffle.folder import (
    helper,
)
@jit
def outer(): return helper.inner()
print(outer(), sum(outer.stats.cache_hits.values()))
"""


@pytest.mark.slow
def test_an_upgrade_of_a_helper_in_another_file_reaches_a_cached_kernel(tmp_path):
    package = tmp_path / "pm_shuffle"
    shutil.copytree(Path(pm_shuffle.__file__).parent / "backend", package / "backend")
    (package / "folder").mkdir()
    (package / "__init__.py").touch()
    (package / "kernel.py").write_text(KERNEL)
    found = []
    for version in (1, 1, 22):
        (package / "folder" / "helper.py").write_text(HELPER.format(version))
        command = [sys.executable, "-c", "import pm_shuffle.kernel"]
        found.append(subprocess.check_output(command, cwd=tmp_path, text=True).split())
    assert found == [["1", "0"], ["1", "1"], ["22", "0"]]


def test_a_kernel_runs_where_nothing_can_be_written(monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError

    def double(x):
        return 2 * x

    monkeypatch.setattr("tempfile.TemporaryFile", refuse)
    with pytest.raises(RuntimeError, match="cannot cache"):
        numba.njit(cache=True)(double)
    assert jit(double)(2) == 4
