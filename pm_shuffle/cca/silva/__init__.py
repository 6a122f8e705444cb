"""The three searches of Silva's talk, as published."""
