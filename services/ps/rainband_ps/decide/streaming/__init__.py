"""Shard 0's decisions in `diloco`, where the weights travel a few fragments at a time.

`rounds` shares out the batches, `cargo` follows each until every fragment has carried it, `tuner`
chooses how long the rounds are, and `sequencer` turns all that into commits.
"""
