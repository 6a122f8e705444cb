"""Straight-line Numba source for the score of one pair, and its compilation."""

import re
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

import numba
import numpy as np
import pytensor
import pytensor.scalar as ps
from pytensor.graph import Apply

from pm_shuffle.backend.compat import compile_numba_function_src, numba_funcify_and_cache_key
from pm_shuffle.permutation.arrays.likelihood import SIGNATURE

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


def literal(value: np.generic) -> str:
    text = repr(value.item()).replace("inf", "np.inf").replace("nan", "np.nan")
    return text if value.dtype == bool else cast(text, str(value.dtype))


class Program:
    """Scalar expressions, as text, in the features that `load` names."""

    def __init__(self) -> None:
        self.names: dict[str, str] = {}
        self.functions: dict[Any, tuple[str, Apply]] = {}

    def let(self, expression: str) -> str:
        return self.names.setdefault(expression, f"v{len(self.names)}")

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
            return self.let(f" {_INFIX[type(op)]} ".join(terms))
        name = self.function(op, [ps.get_scalar_type(each) for each in dtypes])
        return self.let(f"{name}({', '.join(arguments)})")

    def compile(self, result: str, widths: Mapping[str, int]) -> int:
        """The address of a function that finds `result` for many pairs, with −inf for NaN."""
        lines = "; ".join(f"{name} = {expression}" for expression, name in self.names.items())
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
        digest = sha256(repr((body, ops, pytensor.__version__)).encode()).hexdigest()
        if digest not in _COMPILED:
            name = f"pair_score_{digest[:16]}"
            source = f"def {name}{body}"
            cache = None not in keys and pytensor.config.numba__cache
            function = compile_numba_function_src(
                source, name, namespace, cache_key=digest if cache else None
            )
            _COMPILED[digest] = numba.cfunc(
                SIGNATURE, cache=cache, error_model="numpy", fastmath={"arcp", "contract"}
            )(function)
        return _COMPILED[digest].address
