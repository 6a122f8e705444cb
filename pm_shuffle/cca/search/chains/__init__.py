"""The default search's chains: their starts, their errors, their rounds and their verdict."""
