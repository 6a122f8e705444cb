"""The moves that leave a pairing's law unchanged, and their schedule."""
