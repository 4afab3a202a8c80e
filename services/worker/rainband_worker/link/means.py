"""A session's second stream to each shard, on which the mean of one step after another arrives."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial

from rainband.tensors import wire
from rainband.v1 import shard_pb2 as pb
from rainband_worker.link.downlink import Destination
from rainband_worker.link.stream import ShardStream


class MeanLink:
    def __init__(self, streams: Sequence[ShardStream]) -> None:
        self.streams = streams
        self._readers = ThreadPoolExecutor(len(streams) or 1)
        self._reading: list[Future[pb.Reply]] = []
        self._replies: list[Callable[[], pb.Reply]] = []

    @property
    def is_waiting(self) -> bool:
        return bool(self._replies)

    def request(self, step: int, into: Destination) -> None:
        """From now until `finish`, the destination is the servers' to write to."""
        self._reading = []
        into.blobs.clear()
        for stream in self.streams:
            segment = stream.segment_for(into.flat(wire.GRADIENT))
            stream.send(pb.TrainRequest(mean=pb.MeanRequest(step=step, segment=segment)))
            receive: Callable[[], pb.Reply] = partial(_receive, stream, into)
            if not segment:  # or else nothing comes before the step is over
                self._reading.append(self._readers.submit(receive))
                receive = self._reading[-1].result
            self._replies.append(receive)

    def finish(self) -> float | None:
        """Waits for the final mean, and gives its `buffers_share`; None if it is not kept."""
        replies = [reply() for reply in self._replies]
        self._replies = []
        return None if any(reply.gone for reply in replies) else replies[0].buffers_share

    def settle(self) -> None:
        """Once the streams are closed."""
        wait(self._reading)


def _receive(stream: ShardStream, into: Destination) -> pb.Reply:
    gradient = into.flat(wire.GRADIENT)
    with gradient.device.uploading():
        while (message := stream.read())[0].HasField("chunk"):
            into.take(stream, message[0].chunk, message[1])
        reply = message[0].reply
        for part in reply.parts:
            gradient.upload(stream.span.start, part.size)
    return reply
