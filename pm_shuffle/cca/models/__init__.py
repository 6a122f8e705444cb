"""The PyMC distributions, their priors, and a ready model."""
