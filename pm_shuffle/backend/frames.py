"""Any library's table or column, as pandas'."""

from typing import Any

import narwhals.stable.v2 as nw


def to_pandas(data: Any) -> Any:
    """Convert a data frame or series, computing a lazy one. Anything else is returned as it is."""
    if nw.dependencies.is_dask_dataframe(data):  # which narwhals leaves to a plugin
        return data.compute()
    table = nw.from_native(data, allow_series=True, pass_through=True)
    if isinstance(table, nw.LazyFrame):
        table = table.collect()
    return table.to_pandas() if isinstance(table, nw.DataFrame | nw.Series) else data
