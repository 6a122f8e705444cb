"""PyTensor: the priors' Ops, and the analysis that finds the likelihood of a pair."""
