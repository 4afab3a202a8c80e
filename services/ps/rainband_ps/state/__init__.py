"""A shard's tensors, and what the commit log does to them."""
