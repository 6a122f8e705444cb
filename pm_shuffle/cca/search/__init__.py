"""The default search for edges, and the final fit that all searches share."""
