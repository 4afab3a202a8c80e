"""A session's second stream to each shard, on which the mean of one step after another arrives."""

from collections.abc import Sequence

from rainband.tensors import wire
from rainband.trainer.link.downlink import Destination
from rainband.trainer.link.stream import ShardStream
from rainband.v1 import shard_pb2 as pb


class MeanLink:
    def __init__(self, streams: Sequence[ShardStream]) -> None:
        self._streams = streams
        self._into: Destination | None = None

    @property
    def is_waiting(self) -> bool:
        return self._into is not None

    def request(self, step: int, into: Destination) -> None:
        """From now until `finish`, the destination is the servers' to write to."""
        self._into = into
        into.blobs.clear()
        for stream in self._streams:
            segment = stream.segment_for(into.flat(wire.GRADIENT))
            stream.ask(pb.TrainRequest(mean=pb.MeanRequest(step=step, segment=segment)), into)

    def finish(self) -> float | None:
        """Waits for the final mean, and gives its `buffers_share`; None if it is not kept."""
        assert self._into is not None
        replies = [stream.reply() for stream in self._streams]
        self._into.flush()
        self._into = None
        is_kept = all(reply.HasField("buffers_share") for reply in replies)
        return replies[0].buffers_share if is_kept else None
