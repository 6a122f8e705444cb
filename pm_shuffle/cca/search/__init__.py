"""Learning which items share a cause beyond their factors."""

__all__: list[str] = []
