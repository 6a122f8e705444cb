"""Straight-line Numba source for the score of one pair, and its compilation."""

import re
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from typing import Any

import numba
import numpy as np
import pytensor
import pytensor.scalar as ps
from pytensor.graph import Apply

from pm_shuffle.backend.compat import compile_numba_function_src, numba_funcify_and_cache_key
from pm_shuffle.permutation.core.likelihood import SIGNATURE

# Everything else goes through PyTensor's own Numba functions, which take longer to compile.
_INFIX = {ps.Add: "+", ps.Mul: "*", ps.Sub: "-", ps.TrueDiv: "/"}
_COMPARISONS = {ps.LT: "<", ps.GT: ">", ps.LE: "<=", ps.GE: ">=", ps.EQ: "==", ps.NEQ: "!="}
_COMPILED: dict[str, Any] = {}

ROW, COLUMN, PARAMETERS = "row", "column", "parameters"  # the tables of features
_LOOP = """(rows, columns, parameters, row_of, column_of, found, count):
    {parameters}
    for t in range(count):
        row, column = np.int64(row_of[t]) * {row}, np.int64(column_of[t]) * {column}
        {lines}
        found[t] = {result} if {result} == {result} else -np.inf
"""


def load(table: str, place: int) -> str:
    return f"p{place}" if table == PARAMETERS else f"{table}s[{table} + {place}]"


def cast(expression: str, dtype: str) -> str:
    return f"({expression} != 0)" if dtype == "bool" else f"np.{dtype}({expression})"


def stored_as(dtype: str) -> str:
    """The tables hold floats, but a float cannot hold a long integer: there they hold its bits."""
    return dtype if dtype in ("int64", "uint64") else "float64"


def unpack(place: str, dtype: str) -> str:
    """The value of `dtype` at a place in a table."""
    if dtype == "float64":
        return place
    return (
        f"np.float64({place}).view(np.{dtype})" if stored_as(dtype) == dtype else cast(place, dtype)
    )


def literal(value: np.generic) -> str:
    text = repr(value.item()).replace("inf", "np.inf").replace("nan", "np.nan")
    return text if value.dtype == bool else cast(text, str(value.dtype))


class Program:
    """Scalar expressions, as text, in the features that `load` names."""

    def __init__(self) -> None:
        self.names: dict[str, str] = {}
        self.loops: dict[str, tuple[str, str]] = {}  # each counter's first value, and its end
        self.functions: dict[Any, tuple[str, Apply]] = {}

    def let(self, expression: str) -> str:
        return self.names.setdefault(expression, f"v{len(self.names)}")

    def counter(self, first: str, end: str) -> str:
        """The name of a counter that runs over a row's entries."""
        self.loops[name := f"entry{len(self.loops)}"] = first, end
        return name

    def total(self, counter: str, expression: str) -> str:
        return self.let(f"{counter}: {expression}")

    def function(self, op: Any, types: Sequence[Any]) -> str:
        """The name under which the source may call an Op."""
        key = (op, *types)
        if key not in self.functions:
            node = op.make_node(*(each() for each in types))
            self.functions[key] = f"f{len(self.functions)}", node
        return self.functions[key][0]

    def apply(self, op: ps.ScalarOp, dtypes: Sequence[str], dtype: str, *arguments: str) -> str:
        """Apply a scalar Op to arguments of `dtypes`, for a result of `dtype`."""
        if type(op) in _COMPARISONS:
            return self.let(f" {_COMPARISONS[type(op)]} ".join(arguments))
        if type(op) in _INFIX or isinstance(op, ps.Switch):
            terms = [
                each if given == dtype else cast(each, dtype)
                for each, given in zip(arguments, dtypes, strict=True)
            ]
            if isinstance(op, ps.Switch):
                return self.let(f"{terms[1]} if {arguments[0]} else {terms[2]}")
            result = f" {_INFIX[type(op)]} ".join(terms)
        else:
            name = self.function(op, [ps.get_scalar_type(each) for each in dtypes])
            result = f"{name}({', '.join(arguments)})"
        return self.let(result if dtype == "float64" else cast(result, dtype))  # Numba widens it

    def _lines(self) -> Iterator[str]:
        """What depends on a counter waits for a total over it."""
        reached = {counter: {counter} for counter in self.loops}
        waiting: dict[str, list[str]] = {counter: [] for counter in self.loops}
        for expression, name in self.names.items():
            counter, _, term = expression.partition(": ")
            if counter in self.loops:
                yield f"{name} = 0.0"
                body = "; ".join([*waiting[counter], f"{name} += {term}"])
                yield f"for {counter} in range({', '.join(self.loops[counter])}): {body}"
                continue
            words = set(re.findall(r"\w+", expression))
            if counter := next((each for each in reached if reached[each] & words), ""):
                reached[counter].add(name)
                waiting[counter].append(f"{name} = {expression}")
            else:
                yield f"{name} = {expression}"

    def compile(self, result: str, widths: Mapping[str, int], reciprocals: bool) -> int:
        """The address of a function that finds `result` for many pairs, with −inf for NaN."""
        lines = "\n        ".join(self._lines())
        # Read before the loop, parameters are known not to change in it.
        places = dict.fromkeys(re.findall(r"\bp(\d+)", lines))
        reads = "; ".join(f"p{place} = parameters[{place}]" for place in places)
        body = _LOOP.format_map({**widths, "parameters": reads, "lines": lines, "result": result})
        namespace, keys = {"__name__": __name__, "np": np, "carray": numba.carray}, []
        for name, node in self.functions.values():
            namespace[name], key = numba_funcify_and_cache_key(node.op, node=node)
            keys.append(key)
        # An Op with no key is known by its identity, which holds in this process alone.
        ops = [key or repr((op[0], hash(op))) for key, op in zip(keys, self.functions, strict=True)]
        digest = sha256(repr((body, ops, reciprocals, pytensor.__version__)).encode()).hexdigest()
        if digest not in _COMPILED:
            name = f"pair_score_{digest[:16]}"
            source = f"def {name}{body}"
            cache = None not in keys and pytensor.config.numba__cache
            function = compile_numba_function_src(
                source, name, namespace, cache_key=digest if cache else None
            )
            _COMPILED[digest] = numba.cfunc(
                SIGNATURE,
                cache=cache,
                error_model="numpy",
                fastmath={"arcp", "contract"} if reciprocals else False,
            )(function)
        return _COMPILED[digest].address
