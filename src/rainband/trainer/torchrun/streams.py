"""A rank's streams to all shards for one session: one for its inputs, and one for its results."""

import threading
from collections.abc import Iterator
from typing import Protocol

from rainband.security import Security
from rainband.tensors import wire
from rainband.trainer.link.paced import PacedStream, greet_all
from rainband.trainer.link.window import Window
from rainband.trainer.torchrun.collective import Collective
from rainband.v1 import shard_pb2 as pb
from rainband.v1.node_pb2 import Placement


class Receiver(Protocol):
    """Each shard's stream calls it from a thread of its own."""

    def room(self, chunk: pb.Chunk, size: int) -> memoryview: ...

    def take(self, chunk: pb.Chunk, data: memoryview) -> None: ...


class _Stream(PacedStream):
    def __init__(self, address: str, security: Security, receiver: Receiver) -> None:
        super().__init__(address, security)
        self._receiver = receiver

    def _room_for(self, chunk: pb.Chunk, size: int) -> memoryview:
        return self._receiver.room(chunk, size)

    def _take(self, chunk: pb.Chunk, data: memoryview) -> None:
        self._receiver.take(chunk, data)


class RankStreams:
    """They end together. Only `greet`, `open` and `settled` raise SessionLost."""

    def __init__(
        self, placement: Placement, security: Security, receiver: Receiver, window: Window
    ) -> None:
        self.placement, self._window = placement, window
        self._up, self._down = (
            [_Stream(address, security, receiver) for address in placement.addresses]
            for _ in range(2)
        )
        PacedStream.tie([*self._up, *self._down])

    def greet(self, hello: pb.Hello) -> pb.Reply:
        """Returns once all ranks have greeted shard 0."""
        return self._up[0].greet(hello)

    def open(self, hello: pb.Hello) -> None:
        """All the other streams, for the session that the `hello` names."""
        second = pb.Hello(wants_results=True)
        second.MergeFrom(hello)
        greet_all(
            [(shard, stream, hello) for shard, stream in enumerate(self._up) if shard]
            + [(shard, stream, second) for shard, stream in enumerate(self._down)]
        )
        lock = threading.Lock()
        for stream in self._up:
            stream.pace(self._window, lock)
        for stream in self._down[1:]:
            stream.start_reading()

    def send(self, collective: Collective) -> None:
        """It does not wait."""
        collective.was_sent = True
        shares = self.placement.shares or [1] * len(self._up)
        for shard, stripe in collective.stripes(shares):
            request, stream = pb.TrainRequest(collective=collective.message), self._up[shard]
            request.collective.stripe.CopyFrom(stripe)
            stream.send_frames(_once_on_host(collective, request), is_slow=True)
            for given in collective.given:
                if bucket := given.within(stripe):
                    stream.send_bucket("", bucket, given.data_of)

    def hold(self, held: pb.Held) -> None:
        """On the stream that has nothing else to carry in that direction."""
        self._down[0].send(pb.TrainRequest(held=held))

    def settled(self) -> pb.Reply:
        """Shard 0's next word. Its results are taken in meanwhile."""
        return self._down[0].reply()

    def close(self) -> None:
        for stream in (*self._up, *self._down):
            stream.close()

    def finish_writing(self) -> None:
        for stream in self._down:
            stream.finish_writing()


def _once_on_host(collective: Collective, request: pb.TrainRequest) -> Iterator[wire.Frame]:
    """By then the device is through with all that the script did before the call."""
    collective.given[0].arrival()
    yield wire.frame(request)
