"""Convergence, misfit and the pointwise log-likelihood."""
