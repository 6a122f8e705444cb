"""The distributions that users put in a model."""
