"""Runs and sweeps in words and tables, for the terminal and the console."""
