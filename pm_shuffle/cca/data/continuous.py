"""Continuous items, which are read as fine scales: each value counts as its nearest level.

The levels are quantiles, so an item may be skewed or pile up at its ends.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr

# The outer levels stand this many standard deviations out, if the item is normal.
_REACH = 2.3
# A value far from many others is a code, and no outlier, if it comes this often.
_MANY_VALUES, _REPEATED = 10, 3


def as_numbers(item: Any, values: pd.Series | pd.Index, missing: list[Any]) -> np.ndarray:
    """Return an item's values as floats, with NaN for no answer."""
    values = pd.Series(np.asarray(values))
    numbers = pd.to_numeric(values, errors="coerce").to_numpy(float, na_value=np.nan, copy=True)
    blank = np.isin(numbers, pd.to_numeric(missing, errors="coerce"))
    odd = values[~np.isfinite(numbers) & values.notna() & ~blank]
    words = ["", *(str(each).strip().casefold() for each in missing)]
    odd = odd[~odd.astype(str).str.strip().str.casefold().isin(words)]
    if len(odd):
        raise ValueError(
            f"Item {item!r} is continuous, but has the value {odd.tolist()[0]!r}. "
            "Declare it in missing= if it means no answer."
        )
    numbers[blank] = np.nan
    return numbers


def quantile_levels(item: Any, count: pd.Series, missing: list[Any], size: int) -> list[float]:
    """Return up to ``size`` of an item's values, evenly spaced on the scale of normal scores."""
    count = count[count > 0]
    count = count.groupby(as_numbers(item, count.index, missing)).sum()
    if len(count) < 2:
        cause = f"is constant: every answer is {count.index[0]}" if len(count) else "has no answer"
        raise ValueError(f"Item {item!r} {cause}. Leave it out of factors.")
    _check_ends(item, count)
    order = np.arange(min(size, len(count)))
    shares = ndtr(np.linspace(-_REACH, _REACH, len(order)))
    places = np.searchsorted(count.to_numpy(float).cumsum(), shares * count.sum())
    # Where answers pile up, the next values take the spare levels.
    places = np.maximum.accumulate(places - order).clip(0, len(count) - len(order)) + order
    return count.index[places].tolist()


def _check_ends(item: Any, count: pd.Series) -> None:
    """Refuse a repeated value that lies beyond the others by over half of their range."""
    for ordered in count, count.iloc[::-1]:
        values = ordered.index
        is_far = abs(values[1] - values[0]) > abs(values[-1] - values[1]) / 2
        if is_far and len(values) > _MANY_VALUES and ordered.iloc[0] >= _REPEATED:
            raise ValueError(
                f"Item {item!r} has the value {values[0]:g} many times, far from all its others. "
                "Declare it in missing= if it means no answer, or give the item's levels=."
            )


def check_levels(item: Any, scale: list[Any]) -> None:
    """Refuse levels that are not increasing numbers."""
    if not (np.diff(pd.to_numeric(scale, errors="coerce"), prepend=-np.inf) > 0).all():
        raise ValueError(f"Item {item!r} is continuous, so its levels must increase: {scale}.")


def nearest_levels(numbers: np.ndarray, scale: list[float]) -> np.ndarray:
    """Return the code of each number's nearest level, or −1 for NaN."""
    levels = np.array(scale, dtype=float)
    # A value halfway goes down, whatever the rounding of its units.
    codes = np.searchsorted(levels[:-1] + 0.500001 * np.diff(levels), numbers)
    return np.where(np.isnan(numbers), -1, codes).astype(np.int8)
