"""A fit's groups as labelled tables, and as text."""

import numpy as np
import pandas as pd

from pm_shuffle.cca.groups.law import KINDS, GroupEstimates


def _labels(groups: GroupEstimates) -> pd.Index:
    return pd.Index(groups.grouping.labels, name=groups.grouping.column)


def by_group(groups: GroupEstimates, factors: pd.Index, values: np.ndarray) -> pd.DataFrame:
    """Label an array of groups × factors."""
    return pd.DataFrame(values, _labels(groups), factors, copy=True)


def correlations(groups: GroupEstimates, factors: pd.Index) -> pd.DataFrame:
    """Return the groups' correlation matrices, one above the other."""
    rows = pd.MultiIndex.from_product([_labels(groups), factors])
    return pd.DataFrame(np.concatenate(groups.corr), rows, factors.rename("other_factor"))


def effects(groups: GroupEstimates, items: pd.Index) -> pd.DataFrame:
    """Return a row for each effect that is not zero."""
    item, group, kind = np.nonzero(groups.estimates.effects.transpose(2, 0, 1))
    return pd.DataFrame(
        {
            "item": items[item],
            "group": _labels(groups)[group],
            "kind": np.array(KINDS)[kind],
            "effect": groups.estimates.effects[group, kind, item],
            "effect_se": groups.errors.effects[group, kind, item],
            "probability": groups.effect_probability[group, kind, item],
        }
    )


def summary(groups: GroupEstimates, factors: pd.Index, items: pd.Index) -> list[str]:
    """Return paragraphs on the means and variances, and on the items that work differently."""
    arrays = groups.estimates.mean, groups.errors.mean, groups.estimates.variance
    tables = [by_group(groups, factors, each).T for each in arrays]
    moments = pd.concat(tables, axis=1, keys=["mean", "mean_se", "variance"])
    found, as_number = effects(groups, items), "{:.3f}".format
    return [
        f"Groups by {groups.grouping.column!r}, on the scale of {groups.grouping.labels[0]!r}\n"
        + moments.to_string(float_format=as_number, index_names=False),
        "Items that work differently\n" + found.to_string(float_format=as_number, index=False)
        if len(found)
        else "No item is more likely than not to work differently.",
    ]
