"""Limits that a client checks before it sends, and the coordinator again when it receives."""

MAX_SPEC_BYTES = 1_000_000
MAX_BUNDLE_BYTES = 100_000_000
"""Both as a zip and unpacked."""
MAX_BUNDLE_FILES = 10_000
