"""Stored draws of a pairing, the links that they show, and a linker's records."""
