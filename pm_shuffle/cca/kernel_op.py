"""PyTensor Ops that run a Numba kernel, the same one under every back end."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
from numba import njit
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import register_funcify_default_op_cache_key


@cache
def source_version() -> int:
    """Return a checksum of this package's code, so that no stale compiled graph is reused."""
    return crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


class KernelOp(Op):
    """An Op defined by one function that both Python and Numba can run."""

    def kernel(self) -> Callable[..., Any]:
        """Return the function from the inputs to the output, or to a tuple of outputs."""
        raise NotImplementedError

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: list[list[Any]]) -> None:
        results = self.kernel()(*inputs)
        for output, result in zip(outputs, results if len(outputs) > 1 else [results], strict=True):
            output[0] = np.asarray(result)


@register_funcify_default_op_cache_key(KernelOp)
def _compile_kernel(op: KernelOp, **kwargs: Any) -> tuple[Callable[..., Any], int]:
    return njit(op.kernel()), source_version()
