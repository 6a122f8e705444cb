"""Questionnaires: the structured canonical correlation model."""

from pm_shuffle.cca import search
from pm_shuffle.cca.graph import ItemGraph
from pm_shuffle.cca.search import *  # noqa: F403
from pm_shuffle.cca.structured import StructuredCCA

__all__ = ["ItemGraph", "StructuredCCA"]
__all__ += search.__all__
