"""Finds what the user's code has changed in the model, other than by the run's optimizer."""
