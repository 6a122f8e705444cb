"""PyMC models for shuffled data and for questionnaires with residual dependence."""

from pm_shuffle import cca, permutation
from pm_shuffle.cca import *  # noqa: F403
from pm_shuffle.permutation import *  # noqa: F403

__all__ = [*permutation.__all__, *cca.__all__]
