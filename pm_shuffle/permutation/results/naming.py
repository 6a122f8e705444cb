"""A model's dims and coords, kept to label its estimates as ArviZ would."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr
from pymc import Model


class Naming:
    def __init__(self, model: Model) -> None:
        self.coords, self.dims = dict(model.coords), dict(model.named_vars_to_dims)

    def dims_of(self, name: str, ndim: int) -> list[str]:
        dims = self.dims.get(name, [None] * ndim)
        return [dim or f"{name}_dim_{k}" for k, dim in enumerate(dims)]

    def flatten(self, values: Mapping[str, np.ndarray]) -> dict[str, float]:
        flat = {}
        for name, value in values.items():
            axes = [self.coords.get(dim) for dim in self.dims_of(name, value.ndim)]
            for index in np.ndindex(value.shape):
                labels = ", ".join(str(x[k] if x else k) for x, k in zip(axes, index, strict=True))
                flat[f"{name}[{labels}]" if index else name] = float(value[index])
        return flat

    def dataset(
        self, values: Mapping[str, np.ndarray], leading: tuple[str, ...] = ()
    ) -> xr.Dataset:
        return self.labelled(
            xr.Dataset(
                {
                    name: ((*leading, *self.dims_of(name, x.ndim - len(leading))), x)
                    for name, x in values.items()
                }
            )
        )

    def labelled(self, data: xr.Dataset) -> xr.Dataset:
        known = {dim: x for dim, x in self.coords.items() if x and dim in data.dims}
        return data.assign_coords(
            {dim: pd.Index(x, tupleize_cols=False).to_numpy() for dim, x in known.items()}
        )
