"""Each mode's update rule: what a shard does with the pushes that shard 0 accepts."""
