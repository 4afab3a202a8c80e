"""Shard 0's decisions. No tensors, threads, sockets or clock: the time is an argument."""
