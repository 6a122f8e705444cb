"""The ordered levels of each item, and the codes that stand for them."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from io import StringIO
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from pm_shuffle.cca.data.continuous import as_numbers, check_levels, nearest_levels, quantile_levels

MAX_CATEGORIES = 20
NO_ANSWER = -1

# One list for all items, or a list for each of some items.
Declared = Iterable[Any] | Mapping[Any, Iterable[Any]] | None
# Takes the number of levels that each item shows, and gives the number that a model has for it.
Sizes = Callable[[np.ndarray], np.ndarray]

# Wordings whose order is beyond doubt, from low to high. Any other text must be declared.
_WORDINGS = (
    ("no", "yes"),
    ("n", "y"),
    ("never", "rarely", "seldom", "sometimes", "often", "very often", "always"),
    (
        "strongly disagree",
        "disagree",
        "somewhat disagree",
        "slightly disagree",
        "neither agree nor disagree",
        "neutral",
        "slightly agree",
        "somewhat agree",
        "agree",
        "strongly agree",
    ),
)
# Two words for one step, which cannot be ordered against each other.
_SYNONYMS = (("rarely", "seldom"), ("neither agree nor disagree", "neutral"))
# Levels that nobody chose are no accident if they should have had this many answers.
_UNLIKELY_GAP = 12

_ADVICE = "Declare it in missing= if it means no answer, or give the scale in order in levels=."
_MEASURED = "Name the item in continuous= if it is a slider, a sum or a score."


@dataclass(frozen=True)
class Encoding:
    """Each item's levels from low to high, and the values that mean no answer.

    Attributes
    ----------
    levels : dict
        For each item, its labels. The label at position k has the code k.
    missing : dict
        For each item, the values that have the code −1, besides blanks.
    declared : collection
        The items whose levels the user gave in ``levels=``.
    continuous : collection
        The items whose values count as their nearest level.
    """

    levels: dict[Any, list[Any]]
    missing: dict[Any, list[Any]]
    declared: Collection[Any] = field(default=(), compare=False)
    continuous: tuple[Any, ...] = ()

    @property
    def items(self) -> list[Any]:
        """The items' names."""
        return list(self.levels)

    @property
    def n_categories(self) -> np.ndarray:
        """The number of levels of each item."""
        return np.array([len(levels) for levels in self.levels.values()])

    @property
    def is_continuous(self) -> np.ndarray:
        """Whether each item is continuous."""
        return np.array([item in self.continuous for item in self.levels])

    def declarations(self) -> dict[str, dict[Any, list[Any]]]:
        """Return the ``levels`` and ``missing`` that other rows should share, item by item."""
        return {
            "levels": {item: self.levels[item] for item in (*self.declared, *self.continuous)},
            "missing": {item: values for item, values in self.missing.items() if values},
        }

    def as_codes(self) -> "Encoding | None":
        """Return the encoding of an array of codes, unless codes could be mistaken for levels."""
        codes = {item: list(range(len(scale))) for item, scale in self.levels.items()}
        for item, scale in self.levels.items():
            keys = list(map(spelling_key, scale))
            if item in self.continuous:
                codes[item] = scale
            elif keys != codes[item] and not all(isinstance(key, str) for key in keys):
                return None
        return Encoding(codes, self.missing, continuous=self.continuous)

    def encode_column(self, item: Any, column: pd.Series) -> np.ndarray:
        """Return the codes of one item's answers."""
        if item in self.continuous:
            return nearest_levels(as_numbers(item, column, self.missing[item]), self.levels[item])
        known = {spelling_key(level): code for code, level in enumerate(self.levels[item])}
        known |= dict.fromkeys([None, *map(spelling_key, self.missing[item])], NO_ANSWER)
        positions, values = pd.factorize(column)
        for position, value in enumerate(values):
            if spelling_key(value) not in known:
                row = plain_value(column.index[np.argmax(positions == position)])
                raise ValueError(
                    f"Item {item!r} has the value {plain_value(value)!r} in row {row!r}, which is "
                    f"not among its levels {self.levels[item]}. {_ADVICE}"
                )
        # The last entry serves pandas' own code for a blank, −1.
        codes = [*(known[spelling_key(value)] for value in values), NO_ANSWER]
        return np.array(codes, dtype=np.int8)[positions]


def infer_encoding(
    counts: Mapping[Any, pd.Series],
    levels: Declared = None,
    missing: Declared = None,
    sizes: Sizes | None = None,
    holds_codes: bool = False,
    continuous: Collection[Any] = (),
) -> Encoding:
    """Find each item's levels from what is declared and from its own answers, and no others.

    ``counts`` has the ``value_counts(dropna=False)`` of each item's column.
    """
    blanks = {item: list[Any]() for item in counts} | _by_item(missing, counts, "missing")
    # One list of levels is for the ordinal items.
    named = [item for item in counts if isinstance(levels, Mapping) or item not in continuous]
    declared = _by_item(levels, named, "levels")
    scales, numbers = {}, {}
    for item, count in counts.items():
        if item in continuous:
            scales[item] = declared.get(item) or quantile_levels(
                item, count, blanks[item], MAX_CATEGORIES
            )
            check_levels(item, scales[item])
            continue
        skipped = {None, *map(spelling_key, blanks[item])}
        used = count[
            (count > 0) & np.array([spelling_key(v) not in skipped for v in count.index], bool)
        ]
        if item not in declared and _is_measured(used):
            raise ValueError(
                f"Item {item!r} has {len(used)} different numbers, which are no scale of up to "
                f"{MAX_CATEGORIES} levels. {_MEASURED}"
            )
        if item in declared or getattr(count.index, "ordered", False):
            scale = declared[item] if item in declared else _as_list(count.index.categories)
            scales[item] = [level for level in scale if spelling_key(level) not in skipped]
            check_blanked_level(item, scales[item], count)
        elif pd.api.types.infer_dtype(used.index) == "boolean":
            scales[item] = [0, 1]
        elif all(isinstance(spelling_key(value), int) for value in used.index):
            numbers[item] = used.groupby([spelling_key(value) for value in used.index]).sum()
            scales[item] = _run(item, numbers[item], holds_codes)
        else:
            scales[item] = _worded_levels(item, used)

    wanted = None if sizes is None else sizes(np.array([len(each) for each in scales.values()]))
    for position, (item, scale) in enumerate(scales.items()):
        size = None if wanted is None else int(wanted[position])
        if item in numbers and (size is None or len(scale) > size):
            _check_continuous(item, numbers[item])
        if item in numbers and len(scale) < (size or 2):
            scales[item] = _lengthened(item, scale, size)
        if size and item in continuous and item not in declared:
            scales[item] = quantile_levels(item, counts[item], blanks[item], size)
        check_scale(item, scales[item], size)
    return Encoding(scales, blanks, tuple(declared), tuple(continuous))


def check_scale(item: Any, scale: list[Any], size: int | None = None) -> None:
    """Refuse levels that repeat, or that are not as many as the model has."""
    if len(set(map(spelling_key, scale))) < len(scale):
        raise ValueError(f"The levels of item {item!r} repeat a value: {scale}.")
    if len(scale) > (size or MAX_CATEGORIES):
        limit = f"its cutpoints allow only {size}" if size else f"the limit is {MAX_CATEGORIES}"
        raise ValueError(
            f"Item {item!r} has the value {scale[-1]!r}, which makes {len(scale)} levels from "
            f"{scale[0]!r} on, but {limit}. {_ADVICE}"
        )
    if len(scale) < (size or 1):
        raise ValueError(
            f"Item {item!r} has only the levels {scale}, but needs {size or 'some'}. "
            "Give the whole scale in order in levels=."
        )


def check_blanked_level(item: Any, scale: list[Any], count: pd.Series, least: int = 1) -> None:
    """Refuse ``least`` NaNs or more in place of a level, like "None", that readers turn to NaN."""
    if count[count.index.isna()].sum() < least:
        return
    chosen = set(map(spelling_key, count.index[count > 0]))
    for level in scale:
        if isinstance(level, str) and level.strip() and spelling_key(level) not in chosen:
            spellings = pd.Series([level, level.title(), level.upper()]).to_csv(index=False)
            if pd.read_csv(StringIO(spellings)).isna().any(axis=None):
                raise ValueError(
                    f"Item {item!r} has blanks and no {level!r}, a level that read_csv and "
                    "read_excel turn into a blank. Read the file with keep_default_na=False, or "
                    "use fillna('') if the blanks do mean no answer."
                )


def plain_value(value: Any) -> Any:
    """Return a value as a built-in number or string."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, int | float | str) else str(value)


def spelling_key(value: Any) -> Any:
    """Return what all spellings of an answer share: 3, 3.0 and " 3" are one answer."""
    if pd.isna(value):
        return None
    value = plain_value(value)
    if not isinstance(value, str):
        return value + 0  # True becomes 1
    text = " ".join(value.split()).casefold()
    try:
        number = float(text)
    except ValueError:
        return {"": None, "false": 0, "true": 1}.get(text, text)
    return None if math.isnan(number) else plain_value(number)


def _by_item(declared: Declared, items: Iterable[Any], argument: str) -> dict[Any, list[Any]]:
    if declared is None:
        return {}
    if not isinstance(declared, Mapping):
        return {item: values for values in [_as_list(declared)] for item in items}
    for item in declared:
        if item not in items:
            raise ValueError(f"{argument} names {item!r}, which is in no factor.")
    return {item: _as_list(values) for item, values in declared.items()}


def _as_list(values: Any) -> list[Any]:
    single = isinstance(values, str) or not isinstance(values, Iterable)
    return [plain_value(value) for value in ([values] if single else values) if not pd.isna(value)]


def _is_measured(count: pd.Series) -> bool:
    # A few values more could be codes for no answer beside a long scale.
    return len(count) > MAX_CATEGORIES + 5 and pd.api.types.is_numeric_dtype(count.index)


def _worded_levels(item: Any, count: pd.Series) -> list[Any]:
    """Order an item's answers by the known wording that covers them, or name the odd ones."""
    keys = [spelling_key(value) for value in count.index]
    for first, second in _SYNONYMS:
        if first in keys and second in keys:
            raise ValueError(
                f"Item {item!r} has both {first!r} and {second!r}, which have no known order. "
                "Give the scale in order in levels=."
            )
    covers = {wording: np.array([key in wording for key in keys]) for wording in _WORDINGS}
    for wording, covered in covers.items():
        if covered.all():
            return [word for word in wording if word in keys or len(wording) == 2]
    whole = np.array([isinstance(key, int) for key in keys])
    best = max([whole, *covers.values()], key=lambda covered: count[covered].sum())
    odd = [plain_value(value) for value in count.index[~best][:8]]
    raise ValueError(
        f"Item {item!r} has the value{'s' * (len(odd) > 1)} {', '.join(map(repr, odd))}, "
        f"with no known place on a scale. {_ADVICE}"
        + f" {_MEASURED}"
        * all(isinstance(key, int | float) for key in keys)
    )


def _stray(item: Any, value: int, count: pd.Series) -> ValueError:
    others = [other for other in count.index if other != value]
    return ValueError(
        f"Item {item!r} has the value {value}, which does not continue a scale with its other "
        f"values {others[:MAX_CATEGORIES]}. {_ADVICE} {_MEASURED}"
    )


def _run(item: Any, count: pd.Series, holds_codes: bool) -> list[Any]:
    """Return the whole numbers from an item's lowest value, or from code 0, to its highest."""
    low, high = min(count.index, default=0), max(count.index, default=0)
    start = 0 if holds_codes else low
    if low < start or high - start >= MAX_CATEGORIES:
        raise _stray(item, low if low < start or -low > high else high, count)
    return list(range(start, high + 1))


def _check_continuous(item: Any, count: pd.Series) -> None:
    """Refuse a value that is cut off by levels that people would have chosen if they could."""
    values = list(count.index)
    # A scale through zero reaches about as far on both sides. This −1 is no part of one.
    if values[:1] == [-1] and values[-1] > 3:
        raise _stray(item, -1, count)
    for low, high in pairwise(values):
        expected = np.geomspace(float(count[low]), float(count[high]), high - low + 1)[1:-1]
        # Answers pile up at the end of a scale, and then say little of the next level.
        if high - low <= 3 and max(low, high, key=count.get) in (values[0], values[-1]):
            expected[:] = min(count[low], count[high])
        if expected.sum() > _UNLIKELY_GAP:
            raise _stray(item, low if low < 0 else high, count)


def _lengthened(item: Any, scale: list[Any], size: int | None) -> list[Any]:
    """Add the levels that nobody chose, if only one usual numbering has room for the answers."""
    if size is None:
        return [scale[0], scale[0] + 1]
    starts = (0, 1) if scale[0] >= 0 else (-(size // 2),) * (size % 2)
    fitting = [start for start in starts if start <= scale[0] and scale[-1] < start + size]
    if len(fitting) != 1:
        raise ValueError(
            f"Item {item!r} has cutpoints for {size} levels, and its answers {scale} do not show "
            "which those are. Give the whole scale in order in levels=."
        )
    return list(range(fitting[0], fitting[0] + size))
