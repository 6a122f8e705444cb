"""The likelihoods as PyTensor Ops."""
