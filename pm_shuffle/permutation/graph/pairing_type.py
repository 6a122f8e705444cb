"""A pairing takes 4 bytes a row, and still accepts NumPy's default integers."""

from typing import Any

import numpy as np
from pytensor.graph import Variable
from pytensor.tensor import TensorType


class PairingType(TensorType):
    """Equal to the int32 tensor type, but it casts whatever loses nothing by that.

    `initval`, `pm.observe` and `pm.do` ask a variable's type to convert their values.
    """

    def clone(self, *args: Any, **kwargs: Any) -> TensorType:
        return TensorType(self.dtype, self.shape).clone(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorType) and self.clone() == other.clone()

    def __hash__(self) -> int:
        return hash(self.clone())

    def is_super(self, otype: Any) -> bool:
        return self.clone().is_super(otype)

    def filter(self, data: Any, strict: bool = False, allow_downcast: Any = None) -> np.ndarray:
        if not strict and not isinstance(data, Variable):
            given = np.asarray(data)
            with np.errstate(invalid="ignore"):
                data = given.astype(self.dtype, copy=False)
            if data is not given and len(bad := given[data != given]):
                raise ValueError(f"A pairing holds row numbers, and {bad[0]} is not one.")
        return super().filter(data, strict, allow_downcast)

    def filter_variable(self, other: Any, allow_convert: bool = True) -> Any:
        if not isinstance(other, Variable):
            other = self.filter(other)
        elif allow_convert and isinstance(other.type, TensorType) and "int" in other.type.dtype:
            other = other.astype(self.dtype)  # type: ignore[attr-defined]
        return self.clone().filter_variable(other, allow_convert)
