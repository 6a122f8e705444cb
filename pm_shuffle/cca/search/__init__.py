"""Learning which items share a cause beyond their factors."""

from pm_shuffle.cca.search.learn import learn_structure
from pm_shuffle.cca.search.result import StructureFit

__all__ = ["StructureFit", "learn_structure"]
