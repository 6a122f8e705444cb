"""Statistics of the pairs of items, and the fits and likelihoods built on them."""
