"""The random generators of a trainer, and their seeds."""
