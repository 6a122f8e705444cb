"""Estimates of the correctly linked analysis that do not need the outcome model to be true."""
