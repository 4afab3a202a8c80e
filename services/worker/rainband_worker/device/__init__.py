"""The CPU or GPU that a trainer computes on: its memory and its kernels."""
