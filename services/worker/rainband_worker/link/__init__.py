"""A trainer's streams to the shards, and the bytes that go up and down them."""
