"""Questionnaires: the structured canonical correlation model."""

from pm_shuffle.cca.item_graph import ItemGraph
from pm_shuffle.cca.learn import fit_structure, learn_structure
from pm_shuffle.cca.models.pairwise import PairwiseCCA
from pm_shuffle.cca.models.priors import correlation_prior, cutpoints_prior, residual_prior
from pm_shuffle.cca.models.ready import cca_model
from pm_shuffle.cca.models.structured import StructuredCCA
from pm_shuffle.cca.results.result import StructureFit

__all__ = [
    "ItemGraph",
    "PairwiseCCA",
    "StructureFit",
    "StructuredCCA",
    "cca_model",
    "correlation_prior",
    "cutpoints_prior",
    "fit_structure",
    "learn_structure",
    "residual_prior",
]
