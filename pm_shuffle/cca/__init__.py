"""Questionnaires: the structured canonical correlation model."""

from pm_shuffle.cca import search
from pm_shuffle.cca.graph import ItemGraph
from pm_shuffle.cca.model import cca_model
from pm_shuffle.cca.pairwise import PairwiseCCA
from pm_shuffle.cca.priors import correlation_prior, cutpoints_prior, residual_prior
from pm_shuffle.cca.search import *  # noqa: F403
from pm_shuffle.cca.structured import StructuredCCA

__all__ = [
    "ItemGraph",
    "PairwiseCCA",
    "StructuredCCA",
    "cca_model",
    "correlation_prior",
    "cutpoints_prior",
    "residual_prior",
]
__all__ += search.__all__
