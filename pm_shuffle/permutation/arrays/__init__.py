"""The layer that knows arrays alone: structures, normalisers and moves."""
