"""The step method, and `sample`."""
