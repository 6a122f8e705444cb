"""Numba's decorators, with a cache that follows every file that a kernel can reach."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import numba

from pm_shuffle.backend.compat import NO_REFERENCE_COUNTS, stamp_cache

_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(r"^from (pm_shuffle[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


@cache
def _read(module: str) -> tuple[str, list[str]]:
    """A module's source, and the names that it imports from the package. Empty if not a module."""
    path = _ROOT.joinpath(*module.split(".")).with_suffix(".py")
    source = path.read_text("utf-8") if path.is_file() else ""
    imported = []
    for parent, names in _IMPORT.findall(source):
        imported += [parent, *(f"{parent}.{name}" for name in re.findall(r"\w+", names))]
    return source, imported


@cache
def source_key(module: str) -> str:
    """A digest of a module and of all the package's modules that it imports, however indirectly.

    Compiled code holds copies of the helpers and constants in those, so both Numba's cache and
    PyTensor's go stale when any of them changes.
    """
    modules = [module]
    for each in modules:
        modules += [name for name in dict.fromkeys(_read(each)[1]) if name not in modules]
    return sha256("".join(_read(each)[0] for each in modules).encode()).hexdigest()


def jit(function: Callable | None = None, /, **options: Any) -> Any:
    """`numba.njit` with NumPy's arithmetic, cached wherever there is a place to write."""
    if function is None:
        return lambda function: jit(function, **options)
    # Left unset, `fastmath` is inherited from the first caller, and results would depend on it.
    defaults = {"error_model": "numpy", "nogil": True, "fastmath": False}
    dispatcher = numba.njit(**defaults | options)(function)
    with suppress(RuntimeError):  # no folder is writable
        dispatcher.enable_caching()
        stamp_cache(dispatcher, source_key(function.__module__))
    return dispatcher


# These allocate nothing, so they can skip reference counts, which cost more than a small step.
kernel = jit(**NO_REFERENCE_COUNTS)
_INLINE = dict.fromkeys(["forceinline", "no_cpython_wrapper", "no_cfunc_wrapper"], True)
inline = numba.njit(error_model="numpy", **_INLINE, **NO_REFERENCE_COUNTS)
# The same for the bodies of loops over rows, where a fused multiply-add halves the work.
lanewise = numba.njit(error_model="numpy", fastmath={"contract"}, **_INLINE, **NO_REFERENCE_COUNTS)
# For a large helper with one caller, which would otherwise be optimised at each level of calls.
spliced = numba.njit(error_model="numpy", inline="always", **NO_REFERENCE_COUNTS)
