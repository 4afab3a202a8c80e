"""The memory and the kernels of a CPU or GPU."""
