"""Sends the parts of a push to all shards, each bucket as soon as it is complete."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

import torch

from rainband import wire
from rainband.chunks import Bucket, buckets
from rainband.codecs import Bf16, Codec
from rainband.flat import Flat, bytes_of
from rainband.v1 import shard_pb2 as pb
from rainband_worker.parcel import Parcel
from rainband_worker.stopwatch import Stopwatch
from rainband_worker.stream import ShardStream


@dataclass
class _Slot:
    stream: ShardStream
    bucket: Bucket
    parameters: int
    """How many have bytes in the bucket."""


class _Route:
    """How one part gets to the shards that do not share its memory."""

    def __init__(self, streams: Sequence[ShardStream], parcel: Parcel, codec: Codec | None) -> None:
        self.parcel = parcel
        self.segments = [stream.segment_for(parcel) for stream in streams]
        by_shard = [
            [_Slot(stream, bucket, 0) for bucket in buckets(stream.span, codec)]
            for stream, segment in zip(streams, self.segments, strict=True)
            if not segment
        ]
        # In turn, so that every server's link is busy from the start.
        self.slots = [slot for slot in chain(*zip_longest(*by_shard)) if slot]
        self.slots_of: list[list[int]] = [[] for _ in parcel.span.pieces]
        first_byte = parcel.raw.data_ptr()
        extents = [(p.data_ptr() - first_byte, p.nbytes) for p in parcel.pieces]
        for number, slot in enumerate(self.slots):
            low = slot.stream.span.start + slot.bucket.offset
            for index, (start, size) in enumerate(extents):
                if size and start < low + slot.bucket.size and low < start + size:
                    self.slots_of[index].append(number)
                    slot.parameters += 1
        self.residual: Flat | None = None
        self.waiting: dict[int, int] = {}
        """Of the push under way: by slot, the parameters that it still waits for."""


class Uplink:
    def __init__(
        self, streams: Sequence[ShardStream], codec: Codec | None, stopwatch: Stopwatch
    ) -> None:
        self._streams, self._codec, self._stopwatch = streams, codec, stopwatch
        self._routes: dict[str, _Route] = {}
        self._begun: set[str] = set()
        self._parts: list[list[pb.Part]] = [[] for _ in streams]

    def has_sent(self, part: str) -> bool:
        """Until then `offer` would have to talk to the servers, and so could fail."""
        return part in self._routes

    def unsent(self, part: str) -> Flat | None:
        """What compression has held back so far."""
        return self._routes[part].residual if part in self._routes else None

    def offer(self, part: str, parcel: Parcel, parameter: int) -> None:
        """One parameter's bytes are final, while the backward pass goes on with the others."""
        route = self._begin(part, parcel)
        for number in route.slots_of[parameter]:
            route.waiting[number] -= 1
            if not route.waiting[number]:
                self._send(part, route, number)

    def send(self, part: str, value: Parcel | bytes) -> None:
        """Whatever of it has not gone yet. It must not change until the turn is over."""
        if part in wire.UNCUT:
            memory = memoryview(value) if isinstance(value, bytes) else value.memory
            self._streams[0].send_frames(wire.encode_part(part, memory))
            self._parts[0].append(pb.Part(name=part, size=len(memory)))
            return
        assert isinstance(value, Parcel)
        route = self._begin(part, value)
        for number in list(route.waiting):
            self._send(part, route, number)
        for parts, stream, segment in zip(self._parts, self._streams, route.segments, strict=True):
            parts.append(pb.Part(name=part, size=stream.span.size, segment=segment))

    def withdraw(self) -> None:
        """Takes back what was offered. It may have been NaN, so its residual goes too."""
        if self._begun:
            for stream in self._streams:
                stream.send(pb.TrainRequest(withdraw=pb.Withdraw()))
            for part in self._begun:
                self._routes[part].residual = None
            self.seal()

    def seal(self) -> list[list[pb.Part]]:
        """Ends the push, and gives its parts by shard."""
        parts, self._parts = self._parts, [[] for _ in self._streams]
        self._begun.clear()
        return parts

    def _begin(self, part: str, parcel: Parcel) -> _Route:
        if part not in self._routes:
            codec = Bf16() if self._codec and part.startswith(wire.STATE) else self._codec
            self._routes[part] = _Route(self._streams, parcel, codec)
        route = self._routes[part]
        if part not in self._begun:
            self._begun.add(part)
            route.waiting = {number: slot.parameters for number, slot in enumerate(route.slots)}
        return route

    def _send(self, part: str, route: _Route, number: int) -> None:
        del route.waiting[number]
        stream, bucket, parcel = (
            route.slots[number].stream,
            route.slots[number].bucket,
            route.parcel,
        )
        start = stream.span.start
        if bucket.codec is None:
            data = parcel.memory[start + bucket.offset : start + bucket.offset + bucket.size]
        else:
            with self._stopwatch.timing("encoding"):
                residual = None
                if not part.startswith(wire.STATE):  # state is a value, not a sum of changes
                    if route.residual is None:
                        route.residual = Flat(parcel.span, torch.zeros_like(parcel.raw))
                    residual = bucket.floats(route.residual.raw[start:])
                data = bytes_of(bucket.codec.encode(bucket.floats(parcel.raw[start:]), residual))
        stream.send_frames(_frame(bucket.describe(part), data))


def _frame(chunk: pb.Chunk, data: memoryview) -> Iterator[bytes]:
    """Lazily, so that the stream's own thread makes the copy."""
    yield wire.encode_chunk(chunk, data)
