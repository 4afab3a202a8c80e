"""A trainer's streams to the shards."""
