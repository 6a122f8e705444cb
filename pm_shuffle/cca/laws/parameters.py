"""The numbers that, with a graph, fix the law of the answers."""

from typing import NamedTuple

import numpy as np


class Parameters(NamedTuple):
    """The factors' correlations, each item's slope and cutpoints, and each edge's parameter.

    Short rows of cutpoints end in ``inf``. A binary item's one cutpoint is minus its intercept.
    """

    corr: np.ndarray
    slope: np.ndarray
    cutpoints: np.ndarray
    dependence: np.ndarray
