"""Shuffled data: priors on the pairing of two files, and their samplers."""

from pm_shuffle.permutation.distributions import *
from pm_shuffle.permutation.step import PermutationStep

__all__ = [
    "BandedPermutation",
    "BlockPermutation",
    "HammingPermutation",
    "Matching",
    "Permutation",
    "PermutationStep",
]
