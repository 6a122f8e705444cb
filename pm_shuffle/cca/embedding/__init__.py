"""Factor scores for known parameters."""
