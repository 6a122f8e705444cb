"""The ordered levels of each item, and the codes that stand for them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

MAX_CATEGORIES = 20
NO_ANSWER = -1

# One list for all items, or a list for each of some items.
Declared = Iterable[Any] | Mapping[Any, Iterable[Any]] | None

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
# With this many answers, a wide gap in an item's values is no accident.
_MANY_ANSWERS = 50

_ADVICE = "Declare it in missing= if it means no answer, or give the scale in order in levels=."


@dataclass(frozen=True)
class Encoding:
    """Each item's levels from low to high, and the values that mean no answer.

    Attributes
    ----------
    levels : dict
        For each item, its labels. The label at position k has the code k.
    missing : dict
        For each item, the values that have the code −1, besides blanks.
    """

    levels: dict[Any, list[Any]]
    missing: dict[Any, list[Any]]

    @property
    def items(self) -> list[Any]:
        """The items' names."""
        return list(self.levels)

    @property
    def n_categories(self) -> np.ndarray:
        """The number of levels of each item."""
        return np.array([len(levels) for levels in self.levels.values()])

    def with_sizes(self, sizes: np.ndarray) -> "Encoding":
        """Add levels that nobody chose at the top of each scale, or refuse one that is too long."""
        result = {}
        for (item, levels), size in zip(self.levels.items(), sizes, strict=True):
            top = levels[-1]
            if len(levels) > size:
                raise ValueError(
                    f"Item {item!r} has the value {top!r} at the top of its levels {levels}, "
                    f"but its cutpoints allow only {size} levels."
                )
            steps = range(1, size - len(levels) + 1)
            result[item] = levels + [
                f"{top} + {k}" if isinstance(top, str) else top + k for k in steps
            ]
        return Encoding(result, self.missing)

    def encode_column(self, item: Any, column: pd.Series) -> np.ndarray:
        """Return the codes of one item's answers."""
        known = {_key(level): code for code, level in enumerate(self.levels[item])}
        known |= dict.fromkeys([None, *map(_key, self.missing[item])], NO_ANSWER)
        positions, values = pd.factorize(column)
        for position, value in enumerate(values):
            if _key(value) not in known:
                row = _plain(column.index[np.argmax(positions == position)])
                raise ValueError(
                    f"Item {item!r} has the value {_plain(value)!r} in row {row!r}, which is "
                    f"not among its levels {self.levels[item]}. {_ADVICE}"
                )
        # The last entry serves pandas' own code for a blank, −1.
        codes = [*(known[_key(value)] for value in values), NO_ANSWER]
        return np.array(codes, dtype=np.int8)[positions]

    def to_json(self) -> list[dict[str, Any]]:
        """Return lists and dicts that ``json.dump`` can write."""
        return [
            {"item": item, "levels": levels, "missing": self.missing[item]}
            for item, levels in self.levels.items()
        ]

    @classmethod
    def from_json(cls, records: list[dict[str, Any]]) -> "Encoding":
        """Rebuild an encoding from the result of `to_json`."""
        return cls(
            {record["item"]: record["levels"] for record in records},
            {record["item"]: record["missing"] for record in records},
        )


def infer_encoding(
    counts: Mapping[Any, pd.Series],
    levels: Declared = None,
    missing: Declared = None,
    *,
    scale_size: int | None = None,
    origin: int | None = None,
) -> Encoding:
    """Find each item's levels from what is declared and from the values in use.

    Parameters
    ----------
    counts : mapping
        For each item, the ``value_counts()`` of its column.
    levels, missing : list or mapping, optional
        Levels from low to high, and values that mean no answer.
    scale_size : int, optional
        The number of levels of the longest scale, if the model's parameters fix it.
    origin : int, optional
        The lowest level of every numeric scale, if it is known.
    """
    blanks: dict[Any, list[Any]] = {item: [] for item in counts}
    blanks |= _by_item(missing, counts, "missing")
    result = _by_item(levels, counts, "levels")
    numbers, words = {}, {}
    for item, count in counts.items():
        skipped = {None, *map(_key, blanks[item])}
        if item not in result and getattr(count.index, "ordered", False):
            result[item] = [_plain(level) for level in count.index.categories]
        if item in result:
            result[item] = [level for level in result[item] if _key(level) not in skipped]
            continue
        used = count[(count > 0) & np.array([_key(v) not in skipped for v in count.index], bool)]
        keys = {_key(value) for value in used.index}
        if all(isinstance(key, int) for key in keys):
            numbers[item] = (sorted(keys), int(used.sum()))
        else:
            words[item] = (_wording(item, used), keys)
    result |= _numeric_levels(numbers, scale_size, origin) | _worded_levels(words)

    for item, scale in result.items():
        if len(set(map(_key, scale))) < len(scale):
            raise ValueError(f"The levels of item {item!r} repeat a value: {scale}.")
        if len(scale) > (scale_size or MAX_CATEGORIES):
            limit = "parameters allow" if scale_size else "limit is"
            raise ValueError(
                f"Item {item!r} has {len(scale)} levels, from {scale[0]!r} to {scale[-1]!r}, "
                f"but the {limit} {scale_size or MAX_CATEGORIES}."
            )
    if words and scale_size and max(map(len, result.values())) < scale_size:
        item = next(iter(words))
        raise ValueError(
            f"The parameters have {scale_size} levels, but item {item!r} shows only "
            f"{result[item]}. Give the scale in order in levels=."
        )
    return Encoding({item: result[item] for item in counts}, blanks)


def _plain(value: Any) -> Any:
    """Return a value as a built-in number or string."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, int | float | str) else str(value)


def _key(value: Any) -> Any:
    """Return what all spellings of an answer share: 3, 3.0 and " 3" are one answer."""
    if pd.isna(value):
        return None
    value = _plain(value)
    if not isinstance(value, str):
        return value + 0  # True becomes 1
    text = " ".join(value.split()).casefold()
    try:
        number = float(text)
    except ValueError:
        return {"": None, "false": 0, "true": 1}.get(text, text)
    return None if math.isnan(number) else _plain(number)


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
    return [_plain(value) for value in ([values] if single else values) if not pd.isna(value)]


def _wording(item: Any, count: pd.Series) -> tuple[str, ...]:
    """Return the known wording that covers an item's answers, or name the odd value."""
    keys = [_key(value) for value in count.index]
    covers = {wording: np.array([key in wording for key in keys]) for wording in _WORDINGS}
    for wording, covered in covers.items():
        if covered.all():
            return wording
    whole = np.array([isinstance(key, int) for key in keys])
    best = max([whole, *covers.values()], key=lambda covered: count[covered].sum())
    odd = [_plain(value) for value in count.index[~best][:8]]
    raise ValueError(
        f"Item {item!r} has the value{'s' * (len(odd) > 1)} {', '.join(map(repr, odd))}, "
        f"with no known place on a scale. {_ADVICE}"
    )


def _worded_levels(words: Mapping[Any, tuple[tuple[str, ...], set[Any]]]) -> dict[Any, list[Any]]:
    """Give each item the words of the fullest item that uses all of its own."""
    result = {}
    for item, (wording, own) in words.items():
        used = max((other for _, other in words.values() if own <= other), key=len)
        for first, second in _SYNONYMS:
            if first in used and second in used:
                raise ValueError(
                    f"Item {item!r} has both {first!r} and {second!r}, which have no known "
                    "order. Give the scale in order in levels=."
                )
        result[item] = [word for word in wording if word in used or len(wording) == 2]
    return result


def _numeric_levels(
    numbers: Mapping[Any, tuple[list[int], int]], scale_size: int | None, origin: int | None
) -> dict[Any, list[Any]]:
    """Give each item a run of whole numbers, and refuse values that stand apart from it."""
    in_use = {value for values, _ in numbers.values() for value in values}
    spans = {(values[0], values[-1]) for values, _ in numbers.values() if values}
    for item, (values, n_answers) in numbers.items():
        if not values:
            continue
        # A negative value is a code for no answer, unless the scale is centred on zero.
        centred = origin is None and min(in_use) == -max(in_use) <= -2
        stray = values[0] if values[0] < 0 and not centred else None
        start = values[0] if origin is None else origin
        if stray is None and values[-1] - start >= (scale_size or 0):
            stray = _beyond_gap(values, in_use, n_answers)
        if stray is None and values[-1] - start >= (scale_size or MAX_CATEGORIES):
            stray = values[-1]
        if stray is not None:
            others = [value for value in values if value != stray]
            allowed = f"; the parameters allow {scale_size} levels" if scale_size else ""
            raise ValueError(
                f"Item {item!r} has the value {stray}, which does not continue a scale with its "
                f"other values {others[:MAX_CATEGORIES]}{allowed}. {_ADVICE}"
            )

    result = {}
    for item, (values, n_answers) in numbers.items():
        top = max(values, default=1)
        if origin is not None:
            start = origin
        elif top <= 1 and not any(low < 0 for low, _ in spans) and (2 not in in_use or 0 in in_use):
            start = 0
        elif values == [1, 2] and n_answers >= _MANY_ANSWERS:
            start = 1
        else:
            # Nobody may have chosen this item's lowest level; its neighbours tell.
            start = min((low for low, high in spans if high >= top), default=0)
            if scale_size and start > 1 and top <= scale_size:
                start = 1
        result[item] = list(range(start, max(top, start + 1) + 1))
    return result


def _beyond_gap(values: list[int], in_use: set[int], n_answers: int) -> int | None:
    """Return a value that is cut off from the rest by levels that nobody chose."""
    for low, high in pairwise(values):
        wide = high - low > (3 if n_answers >= _MANY_ANSWERS else MAX_CATEGORIES)
        if wide or not in_use.issuperset(range(low + 1, high)):
            return low if low < 0 else high
    return None
