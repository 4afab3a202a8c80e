"""What a worker and shard 0 must both read from a push's message in the same way."""

from rainband.v1.shard_pb2 import Push, Turn


def has_tensors(push: Push) -> bool:
    """Whether parts go to the shards with it."""
    return not (push.diverged or push.is_alone)


def push_to_stage(turn: Turn) -> Push | None:
    """The turn's push, of batches or of final changes, if it has one with tensors."""
    for holder in (turn, turn.final_changes):
        if holder.HasField("push") and has_tensors(holder.push):
            return holder.push
    return None
