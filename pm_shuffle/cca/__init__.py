"""Questionnaires: the structured canonical correlation model."""

from pm_shuffle.cca.graph import ItemGraph

__all__ = ["ItemGraph"]
