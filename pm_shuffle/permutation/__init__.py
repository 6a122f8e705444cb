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
from pm_shuffle.permutation.hamming_rates import gamma_for_tail, mismatch_distribution
__all__ += ["gamma_for_tail", "mismatch_distribution"]
from pm_shuffle.permutation.em.fit import mcem
from pm_shuffle.permutation.results import *
__all__ += ["mcem","best_match","match_probabilities","mismatch_probabilities"]
