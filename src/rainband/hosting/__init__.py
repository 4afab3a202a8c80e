"""Runs a machine's services as child processes, for a local cluster or one that it has joined."""
