"""The run's state on the workers: the servers only sum, and every worker applies every step itself.

These modules keep track of who has that state, and see that it reaches checkpoints, new workers
and the next generation. `state.py` joins them into the leader's part.
"""
