"""Shuffled data: priors on the pairing of two files, and their samplers."""

__all__: list[str] = []
