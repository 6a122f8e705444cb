"""Straight-line Numba source for the score of one pair, and its compilation."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import numba
import numpy as np
import pytensor
import pytensor.scalar as ps
from pytensor.graph import Apply
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_funcify_and_cache_key

from pm_shuffle.permutation.arrays.likelihood import SIGNATURE

# Everything else goes through PyTensor's own Numba functions, which take longer to compile.
_INFIX = {ps.Add: "+", ps.Mul: "*", ps.Sub: "-", ps.TrueDiv: "/"}
_COMPARISONS = {ps.LT: "<", ps.GT: ">", ps.LE: "<=", ps.GE: ">=", ps.EQ: "==", ps.NEQ: "!="}
_COMPILED: dict[str, Any] = {}


def cast(expression: str, dtype: str) -> str:
    return f"({expression} != 0)" if dtype == "bool" else f"np.{dtype}({expression})"


def literal(value: np.generic) -> str:
    text = repr(value.item()).replace("inf", "np.inf").replace("nan", "np.nan")
    return text if value.dtype == bool else cast(text, str(value.dtype))


class Program:
    """Scalar expressions, as text, in `row[k]`, `column[k]` and `parameters[k]`."""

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

    def compile(self, result: str) -> int:
        """The address of a function that returns `result`, or −inf in place of NaN."""
        lines = [f"{name} = {expression}" for expression, name in self.names.items()]
        lines.append(f"return {result} if {result} == {result} else -np.inf")
        namespace, keys = {"__name__": __name__, "np": np, "carray": numba.carray}, []
        for name, node in self.functions.values():
            namespace[name], key = numba_funcify_and_cache_key(node.op, node=node)
            keys.append(key)
        body = "".join(f"\n    {line}" for line in lines)
        # An Op with no key is known by its identity, which holds in this process alone.
        ops = [key or repr((op[0], hash(op))) for key, op in zip(keys, self.functions, strict=True)]
        digest = sha256(repr((body, ops, pytensor.__version__)).encode()).hexdigest()
        if digest not in _COMPILED:
            name = f"pair_score_{digest[:16]}"
            source = f"def {name}(row, column, parameters):{body}"
            cache = None not in keys and pytensor.config.numba__cache
            function = compile_numba_function_src(
                source, name, namespace, cache_key=digest if cache else None
            )
            _COMPILED[digest] = numba.cfunc(
                SIGNATURE, cache=cache, error_model="numpy", fastmath={"arcp", "contract"}
            )(function)
        return _COMPILED[digest].address
