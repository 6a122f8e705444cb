"""The check from the data that each item's levels are in order.

People who chose a level should stand, on the factor's other items, between those who chose its
neighbours. A "don't know" or a missing code that is read as the end of a scale fails that, in
any language, because those people are not extreme.
"""

import warnings
from dataclasses import replace

import numpy as np

from pm_shuffle.cca.data.answers import Answers
from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.pairs.tables import PairTables

# Real scales bend a little. A fall counts if it is this many standard errors beyond this many
# standard deviations of the other items.
_ERRORS, _SLIGHT = 3.2, 0.1
# A handful of people is far from normal, and counts as about this many fewer.
_FEW = 10
# More rows count as this many, or the few careless people at a rare level would be a fault.
_ENOUGH_ROWS = 5000
# The tables of this many items are within the limits, however long their scales.
_GROUP = 100


def check_level_order(tables: PairTables, item_factor: np.ndarray) -> None:
    """Refuse the level that is most clearly out of order. Only warn if the user declared it."""
    encoding, faults = tables.rows.encoding, []
    in_doubt = (encoding.n_categories > 2) & ~encoding.is_continuous
    for factor in np.unique(item_factor[in_doubt]):
        items = np.flatnonzero(item_factor == factor)
        counts, squares = (tables.block(each, items) for each in (tables.counts, tables.squares))
        squares *= max(1, tables.n_rows / _ENOUGH_ROWS)
        # People who decline one item decline others, and would vouch for each other. So look
        # also without the ends of the other items' scales: the top alone, of three levels.
        chosen = tables.margins[items] > 0
        rank, n_chosen = chosen.cumsum(axis=1), chosen.sum(axis=1, keepdims=True)
        inner = ((rank > 1) | (n_chosen < 4)) & ((rank < n_chosen) | (n_chosen < 3))
        for kept in chosen, inner:
            falls = _falls(counts * kept[:, None], squares * kept[:, None], kept)
            for at, low, high in np.argwhere((falls > _ERRORS) & in_doubt[items, None, None]):
                # Of two levels in the wrong order, the one nearer an end is the intruder.
                low_is_odd = rank[at, low] - 1 < n_chosen[at, 0] - rank[at, high]
                levels = (low, high) if low_is_odd else (high, low)
                faults.append((falls[at, low, high], items[at], *levels))
    if not faults:
        return
    _, item, odd, other = max(
        faults, key=lambda x: (encoding.items[x[1]] not in encoding.declared, x)
    )
    name = encoding.items[item]
    scale = encoding.levels[name]
    message = (
        f"Item {name!r} has the value {scale[odd]!r} out of order in {scale}: on the factor's "
        f"other items, people who chose it stand on the wrong side of those who chose "
        f"{scale[other]!r}. Declare it in missing= if it means no answer"
    )
    if name not in encoding.declared:
        raise ValueError(f"{message}, or give the scale in order in levels=.")
    warnings.warn(f"{message}.", stacklevel=5)


def check_answers_order(answers: Answers, graph: ItemGraph) -> None:
    """Run `check_level_order` where there are no tables, on those of each factor alone."""
    encoding, names = answers.encoding, graph.items
    for factor in np.unique(graph.item_factor[encoding.n_categories > 2]):
        members = np.flatnonzero(graph.item_factor == factor)
        for items in np.array_split(members, -(len(members) // -_GROUP)):
            if len(items) > 1:
                levels = {names[item]: encoding.levels[names[item]] for item in items}
                own = replace(encoding, levels=levels)
                tables = PairTables.count(
                    replace(answers, codes=answers.codes[:, items], encoding=own)
                )
                check_level_order(tables, graph.item_factor[items])


def _falls(counts: np.ndarray, squares: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Return, for each item and each two of its levels, how clearly the higher stands lower.

    The tables' axes are an item, another item, and their levels.
    """
    among = counts * kept[:, None, :, None]
    corr = _correlations(among)
    # Among few levels, chance can turn a correlation round, and the whole item with it.
    unsure = corr**2 * among.sum(axis=(2, 3)) < _ERRORS**2
    corr[unsure & (corr * _correlations(counts) < 0)] = 0
    size = counts.sum(axis=3)
    standing = _ratio(np.einsum("abkm,abm->abk", counts, _standard_codes(counts.sum(axis=2))), size)
    effective = _ratio(size**2, squares.sum(axis=3))
    effective *= effective / (effective + _FEW)
    falls = []
    for own, n, weight in zip(standing, effective, corr, strict=True):
        precision = _ratio(n[:, :, None] * n[:, None], n[:, :, None] + n[:, None])
        weight = weight[:, None, None] * precision
        beyond = weight * (own[:, :, None] - own[:, None]) - np.abs(weight) * _SLIGHT
        # The other items' errors are at most as correlated as their answers are.
        spread = _ratio(np.abs(weight), np.sqrt(precision))
        variance = (spread * np.tensordot(np.abs(corr) + np.eye(len(corr)), spread, 1)).sum(axis=0)
        falls.append(np.triu(_ratio(beyond.sum(axis=0), np.sqrt(variance)), 1))
    return np.array(falls)


def _correlations(counts: np.ndarray) -> np.ndarray:
    first, second = (_standard_codes(counts.sum(axis=axis)) for axis in (3, 2))
    return _ratio(np.einsum("abk,abkm,abm->ab", first, counts, second), counts.sum(axis=(2, 3)))


def _standard_codes(margins: np.ndarray) -> np.ndarray:
    """Return the codes on the last axis with mean 0 and variance 1 under their counts."""
    shares, codes = (
        _ratio(margins, margins.sum(axis=-1, keepdims=True)),
        np.arange(margins.shape[-1]),
    )
    centred = codes - (shares @ codes)[..., None]
    return _ratio(centred, np.sqrt((shares * centred**2).sum(axis=-1, keepdims=True)))


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.where(bottom > 0, bottom, np.inf)
