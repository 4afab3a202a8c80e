"""Readers for each kind of file, none of which runs code from it."""
