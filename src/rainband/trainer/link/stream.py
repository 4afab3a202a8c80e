"""A worker's stream to one shard of a model, on which each request has its reply."""

from collections import deque
from collections.abc import Sequence

from rainband.security import Security
from rainband.tensors import wire
from rainband.tensors.layout import Span
from rainband.trainer.device.flat import DeviceFlat
from rainband.trainer.link.downlink import Destination
from rainband.trainer.link.paced import PacedStream
from rainband.v1 import shard_pb2 as pb


class ShardStream(PacedStream):
    def __init__(
        self, address: str, span: Span, security: Security, fragments: Sequence[Span] = ()
    ) -> None:
        super().__init__(address, security)
        self.span, self.fragments = span, fragments
        self._segments: dict[str, bool] = {}
        self._destinations: deque[Destination | None] = deque()
        """For each request that has yet to be answered."""

    @property
    def shares_memory(self) -> bool:
        return any(self._segments.values())

    def span_of(self, part: str) -> Span:
        _, fragment = wire.split_fragment(part)
        return self.span if fragment is None else self.fragments[fragment]

    def segment_for(self, flat: DeviceFlat) -> str:
        """The name under which the server has mapped that memory; empty if it could not."""
        if flat.segment is None:
            return ""
        offer = flat.segment.offer
        if offer.name not in self._segments:
            self.ask(pb.TrainRequest(share=offer))
            self._segments[offer.name] = self.reply().shared
        return offer.name if self._segments[offer.name] else ""

    def ask(self, request: pb.TrainRequest, into: Destination | None = None) -> None:
        """From now until the `reply`, the destination is the server's to write to."""
        self._destinations.append(into)
        if into and not self.shares_memory:
            self.start_reading()
        self.send(request)

    def _room_for(self, chunk: pb.Chunk, size: int) -> memoryview:
        return self._destination.room(self.span_of(chunk.part), chunk, size)

    def _take(self, chunk: pb.Chunk, data: memoryview) -> None:
        self._destination.take(self.span_of(chunk.part), chunk, data)

    def _conclude(self, reply: pb.Reply) -> None:
        for part in (part for part in reply.parts if part.shared):
            self._destination.take_shared(self.span, part.name)
        self._destinations.popleft()

    @property
    def _destination(self) -> Destination:
        into = self._destinations[0]
        assert into is not None, "the server sent tensors that nobody asked for"
        return into
