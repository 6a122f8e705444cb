"""A compiled model: each pairing's conditional law, the objective and its optimiser."""
