"""The search for the main mode."""
