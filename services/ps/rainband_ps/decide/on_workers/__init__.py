"""Shard 0's decisions when the servers only sum, and every worker applies every step itself.

The run's state then lives on the workers. These modules keep track of who holds it, and see that it
reaches checkpoints, new workers and the next generation. The sequencer still decides what counts.
"""
