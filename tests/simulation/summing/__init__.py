"""The simulation with the optimizer on the workers."""
