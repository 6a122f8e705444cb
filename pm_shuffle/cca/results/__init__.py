"""The result of a search: its tables, its file and its plots."""
