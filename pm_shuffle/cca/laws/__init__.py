"""The law of the answers: exact probabilities, those of pairs, and draws."""
