"""Arithmetic over flat buffers, in PyTorch and in Triton, behind one interface."""
