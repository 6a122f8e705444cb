"""The PyTensor layer: Ops, and the analysis that reads a pair score from a model."""
