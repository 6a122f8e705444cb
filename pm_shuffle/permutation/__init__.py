"""Shuffled data: priors on the pairing of two files, and their samplers."""

from pm_shuffle.permutation.adjusted.fit import adjust
from pm_shuffle.permutation.adjusted.result import AdjustedFit
from pm_shuffle.permutation.checks.comparison import compute_log_likelihood
from pm_shuffle.permutation.checks.diagnostics import Diagnosis, diagnose
from pm_shuffle.permutation.checks.misfit import MisfitCheck, check_misfit
from pm_shuffle.permutation.em.fit import mcem
from pm_shuffle.permutation.em.result import MCEMResult
from pm_shuffle.permutation.mcmc.sampling import sample
from pm_shuffle.permutation.mcmc.step import PermutationStep
from pm_shuffle.permutation.outcomes.cox import Cox
from pm_shuffle.permutation.outcomes.mislinking import mislinked
from pm_shuffle.permutation.plots import (
    plot_history,
    plot_links,
    plot_mismatch,
    plot_mismatch_count,
    plot_sensitivity,
)
from pm_shuffle.permutation.priors.distributions import (
    BandedPermutation,
    BlockPermutation,
    FalseLinks,
    HammingPermutation,
    Matching,
    Permutation,
)
from pm_shuffle.permutation.priors.hamming_rates import gamma_for_tail, mismatch_distribution
from pm_shuffle.permutation.results.linker import LinkScores, link_scores, relink
from pm_shuffle.permutation.results.links import (
    best_match,
    match_probabilities,
    mismatch_probabilities,
)

__all__ = [
    "AdjustedFit",
    "BandedPermutation",
    "BlockPermutation",
    "Cox",
    "Diagnosis",
    "FalseLinks",
    "HammingPermutation",
    "LinkScores",
    "MCEMResult",
    "Matching",
    "MisfitCheck",
    "Permutation",
    "PermutationStep",
    "adjust",
    "best_match",
    "check_misfit",
    "compute_log_likelihood",
    "diagnose",
    "gamma_for_tail",
    "link_scores",
    "match_probabilities",
    "mcem",
    "mislinked",
    "mismatch_distribution",
    "mismatch_probabilities",
    "plot_history",
    "plot_links",
    "plot_mismatch",
    "plot_mismatch_count",
    "plot_sensitivity",
    "relink",
    "sample",
]
