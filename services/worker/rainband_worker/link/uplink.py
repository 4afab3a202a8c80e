"""Sends the parts of a push to all shards, each bucket as soon as it is complete."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

import torch
from torch import Tensor

from rainband.errors import RainbandError
from rainband.tensors import wire
from rainband.tensors.amendments import Amendments
from rainband.tensors.chunks import Bucket, buckets
from rainband.tensors.codecs import Bf16, Codec
from rainband.tensors.flat import Flat
from rainband.v1 import shard_pb2 as pb
from rainband_worker.device.device import Arrival
from rainband_worker.device.flat import DeviceFlat
from rainband_worker.device.kernels import Change
from rainband_worker.link.stopwatch import Stopwatch
from rainband_worker.link.stream import ShardStream


class OutdatedServer(RainbandError):
    """The run must move to a server of this release."""


@dataclass(frozen=True)
class Difference:
    """A push of alpha·(replica − centre), worked out in the same pass that encodes it."""

    replica: Flat
    centre: Flat
    alpha: float = 1.0
    moves: bool = False


@dataclass
class _Slot:
    stream: ShardStream
    start: int
    """Of the span that the bucket lies in."""
    bucket: Bucket
    shared: bool
    parameters: int = 0
    """How many have bytes in the bucket."""

    def of(self, flat: Flat) -> Tensor:
        return self.bucket.values(flat.raw, self.start)


class _Route:
    """How one part gets to each shard."""

    def __init__(
        self,
        streams: Sequence[ShardStream],
        part: str,
        flat: DeviceFlat,
        codec: Codec | None,
        computed: bool,
    ) -> None:
        spans = [stream.span_of(part) for stream in streams]
        self.flat = flat
        self.segments = [stream.segment_for(flat) for stream in streams]
        # Shared memory on a CPU leaves nothing to do, unless the values are yet to be computed.
        by_shard = [
            [
                _Slot(stream, span.start, bucket, bool(segment))
                for bucket in reversed(buckets(span, codec, flat.device.bucket_bytes))
            ]
            for stream, span, segment in zip(streams, spans, self.segments, strict=True)
            if computed or flat.device.staged or not segment
        ]
        # In turn, so that every server's link is busy from the start; and last first, which is the
        # order in which a backward pass finishes them.
        self.slots = [slot for slot in chain(*zip_longest(*by_shard)) if slot]
        self.slots_of: list[list[int]] = [[] for _ in flat.span.pieces]
        first_byte = flat.raw.data_ptr()
        extents = [(p.data_ptr() - first_byte, p.nbytes) for p in flat.pieces]
        for number, slot in enumerate(self.slots):
            low = slot.start + slot.bucket.offset
            for index, (start, size) in enumerate(extents):
                if size and start < low + slot.bucket.size and low < start + size:
                    self.slots_of[index].append(number)
                    slot.parameters += 1
        self.waiting: dict[int, int] = {}
        """Of the push under way: by slot, the parameters that it still waits for."""


class Uplink:
    def __init__(
        self, streams: Sequence[ShardStream], codec: Codec | None, stopwatch: Stopwatch
    ) -> None:
        self.takes_amendments = True
        self._streams, self.codec, self._stopwatch = streams, codec, stopwatch
        self._routes: dict[str, _Route] = {}
        self._residuals: dict[str, Flat] = {}
        """A part's fragments share one."""
        self._begun: set[str] = set()
        self._parts: list[list[pb.Part]] = [[] for _ in streams]
        self._copying: list[Arrival] = []

    def has_sent(self, part: str) -> bool:
        """Until then `offer` would have to talk to the servers, and so could fail."""
        return part in self._routes

    def unsent(self, part: str) -> Flat | None:
        """What compression has held back so far."""
        return self._residuals.get(part)

    def announce(self, offer: pb.Offer, gradient: DeviceFlat, is_whole: bool) -> None:
        """To the servers that get chunks, before those; to the others once it `is_whole`."""
        route = self._begin(wire.GRADIENT, gradient, computed=False)
        if is_whole:
            self._await_copies()
        if not all(route.segments):  # or else there is no transfer for the mean to overlap
            for stream, segment in zip(self._streams, route.segments, strict=True):
                if bool(segment) == is_whole:
                    offer.segment = segment
                    stream.send(pb.TrainRequest(offer=offer))

    def offer(self, part: str, flat: DeviceFlat, parameter: int) -> None:
        """One parameter's bytes are final, while the backward pass goes on with the others."""
        route = self._begin(part, flat, computed=False)
        for number in route.slots_of[parameter]:
            route.waiting[number] -= 1
            if not route.waiting[number]:
                self._send(part, route, number, None)

    def send(self, part: str, value: DeviceFlat | bytes, source: Difference | None = None) -> None:
        """Whatever of it has not gone yet. It must not change until the turn is over.

        With a source, the flat is only the room for the bytes that travel unencoded.
        """
        if isinstance(value, bytes) or part in wire.UNCUT:
            data = value if isinstance(value, bytes) else value.download(0, value.span.size)()
            self.send_blob(part, 0, data)
            return
        route = self._begin(part, value, computed=source is not None)
        for number in list(route.waiting):
            self._send(part, route, number, source)
        for parts, stream, segment in zip(self._parts, self._streams, route.segments, strict=True):
            parts.append(pb.Part(name=part, size=stream.span_of(part).size, segment=segment))

    def send_blob(self, part: str, shard: int, data: bytes | memoryview) -> None:
        """A part that is one shard's alone."""
        self._streams[shard].send_frames(wire.encode_part(part, data))
        self._parts[shard].append(pb.Part(name=part, size=len(data)))

    def amend(self, amendments: Amendments, everywhere: bool = True) -> None:
        if amendments and not self.takes_amendments:
            raise OutdatedServer("the code changes the model in a way that needs a newer server")
        if amendments:
            self.send_blob(wire.AMENDMENTS, 0, amendments.encode())
        if amendments.edits and everywhere and len(self._streams) > 1:
            edits = Amendments(amendments.edits).encode()
            for shard in range(1, len(self._streams)):
                self.send_blob(wire.AMENDMENTS, shard, edits)

    def withdraw(self) -> None:
        """Takes back what was sent. It may have been NaN, so its residual goes too."""
        if self._begun:
            for stream in self._streams:
                stream.send(pb.TrainRequest(withdraw=pb.Withdraw()))
            for part in self._begun:
                self._residuals.pop(wire.split_fragment(part)[0], None)
            self.seal()

    def seal(self) -> list[list[pb.Part]]:
        """Ends the push, and gives its parts by shard."""
        self._await_copies()
        parts, self._parts = self._parts, [[] for _ in self._streams]
        self._begun.clear()
        return parts

    def _await_copies(self) -> None:
        while self._copying:
            self._copying.pop()()

    def _begin(self, part: str, flat: DeviceFlat, computed: bool) -> _Route:
        if part not in self._routes:
            codec = Bf16() if self.codec and part.startswith(wire.STATE) else self.codec
            self._routes[part] = _Route(self._streams, part, flat, codec, computed)
        route = self._routes[part]
        if part not in self._begun:
            self._begun.add(part)
            route.waiting = {number: slot.parameters for number, slot in enumerate(route.slots)}
        return route

    def _send(self, part: str, route: _Route, number: int, source: Difference | None) -> None:
        del route.waiting[number]
        slot, flat, device = route.slots[number], route.flat, route.flat.device
        bucket = slot.bucket
        change = Change(slot.of(source.centre), source.alpha, source.moves) if source else None
        if bucket.codec is None:
            if source and change:
                device.kernels.change(slot.of(source.replica), change, slot.of(flat))
            arrival = flat.download(slot.start + bucket.offset, bucket.size)
        else:
            with self._stopwatch.timing("encoding"):
                # State is a value and not a sum of changes, so it has no error to feed back.
                whole, _ = wire.split_fragment(part)
                if whole not in self._residuals and not part.startswith(wire.STATE):
                    self._residuals[whole] = Flat(flat.span, torch.zeros_like(flat.raw))
                residual = slot.of(self._residuals[whole]) if whole in self._residuals else None
                values = slot.of(source.replica if source else flat)
                arrival = device.download(
                    device.kernels.encode(bucket.codec, values, residual, change)
                )
        if slot.shared:
            self._copying.append(arrival)
        else:
            slot.stream.send_bucket(part, bucket, arrival)
