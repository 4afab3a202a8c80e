"""What workers and shards read from a push's message, all in the same way."""

from collections.abc import Collection

from rainband.v1.shard_pb2 import Push, Turn


def has_tensors(push: Push) -> bool:
    """Whether parts go to the shards with it."""
    return not (push.diverged or push.is_alone)


def push_to_stage(turn: Turn) -> Push | None:
    """The turn's push, of batches or of final changes, if it has one with tensors."""
    for message in (turn, turn.final_changes):
        if message.HasField("push") and has_tensors(message.push):
            return message.push
    return None


def fragments_of(push: Push) -> list[int]:
    """Those among its parts, which `wire.fragment` has named."""
    numbers = (part.name.partition("#")[2] for part in push.parts)
    return [int(number) for number in numbers if number]


def union_of_masks(masks: Collection[bytes]) -> bytes:
    """As in `Push.mask`: the parameters for which any of several pushes has a gradient."""
    return b"" if b"" in masks else bytes(map(max, zip(*masks, strict=True)))
