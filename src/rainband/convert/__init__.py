"""Readers of other systems' configurations."""
