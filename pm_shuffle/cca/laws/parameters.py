"""The numbers that, with a graph, fix the law of the answers."""

from typing import NamedTuple

import numpy as np


class Parameters(NamedTuple):
    """The factors' correlations, each loading's slope, the cutpoints, and each edge's parameter.

    Slopes are in the order of `ItemGraph.loadings`.
    Short rows of cutpoints end in ``inf``. A binary item's one cutpoint is minus its intercept.
    """

    corr: np.ndarray
    slope: np.ndarray
    cutpoints: np.ndarray
    dependence: np.ndarray
