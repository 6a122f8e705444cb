"""Sums over pairings: normalisers, exact draws and messages."""
