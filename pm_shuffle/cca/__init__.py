"""Questionnaires: the structured canonical correlation model."""

__all__: list[str] = []
