"""A proportional-hazards outcome, and wrong links for the outcome of an existing model."""
