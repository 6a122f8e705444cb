"""Markov moves on a pairing, one algorithm a file. Each leaves the posterior unchanged."""
