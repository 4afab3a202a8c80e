"""Sends the parts of a push to all shards, each bucket as soon as it is complete."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch

from rainband.tensors import wire
from rainband.tensors.amendments import Amendments
from rainband.tensors.chunks import Bucket
from rainband.tensors.codecs import Bf16, Codec
from rainband.tensors.flat import Flat, bytes_of
from rainband.trainer.device.device import Arrival
from rainband.trainer.device.flat import DeviceFlat
from rainband.trainer.device.kernels.choice import Change
from rainband.trainer.link.route import Load, Route, Slot
from rainband.trainer.link.stopwatch import Stopwatch
from rainband.trainer.link.stream import ShardStream
from rainband.v1 import shard_pb2 as pb


@dataclass(frozen=True)
class Difference:
    """A push of alpha·(replica − centre), worked out in the same pass that encodes it."""

    replica: Flat
    centre: Flat
    alpha: float = 1.0
    moves: bool = False


class Uplink:
    def __init__(
        self, streams: Sequence[ShardStream], codec: Codec | None, stopwatch: Stopwatch
    ) -> None:
        self._streams, self._codec, self._stopwatch = streams, codec, stopwatch
        self._routes: dict[str, Route] = {}
        self._residuals: dict[str, Flat] = {}
        """A part's fragments share one."""
        self._begun: set[str] = set()
        self._parts: list[list[pb.Part]] = [[] for _ in streams]
        self._last_copy: Arrival | None = None
        """To shared memory. Copies end in the order in which they began."""

    def has_sent(self, part: str) -> bool:
        """Until then `offer` would have to talk to the servers, and so could fail."""
        return part in self._routes

    def unsent(self, part: str) -> Flat | None:
        """What compression has held back so far."""
        return self._residuals.get(part)

    def announce(
        self, offer: pb.Offer, weight: Callable[[], list[float]], flat: DeviceFlat, is_whole: bool
    ) -> None:
        """To the servers that get chunks, before those; to the others once it `is_whole`.

        The streams' own threads wait for the weight, which may be on its way from the device.
        """

        def frames(segment: str) -> Iterator[wire.Frame]:
            request = pb.TrainRequest(offer=offer)
            (request.offer.weight,), request.offer.segment = weight(), segment
            yield wire.frame(request)

        route = self._begin(wire.GRADIENT, flat, is_computed=False)
        if is_whole:
            self._await_copies()
        if not all(route.segments):  # or else there is no transfer for the mean to overlap
            for stream, segment in zip(self._streams, route.segments, strict=True):
                if bool(segment) == is_whole:
                    stream.send_frames(frames(segment), is_slow=not is_whole)

    def offer(self, part: str, flat: DeviceFlat, parameter: int) -> None:
        """One parameter's bytes are final, while the backward pass goes on with the others."""
        route = self._begin(part, flat, is_computed=False)
        for number in route.loads_of[parameter]:
            route.waiting[number] -= 1
            if not route.waiting[number]:
                self._send(part, route, number, None)

    def send(self, part: str, value: DeviceFlat | bytes, source: Difference | None = None) -> None:
        """Whatever of it has not gone yet. It must not change until the turn is over.

        With a source, the flat is only the room for the bytes that travel unencoded.
        """
        if isinstance(value, bytes):
            self.send_blob(part, 0, value)
            return
        route = self._begin(part, value, is_computed=source is not None)
        for number in list(route.waiting):
            self._send(part, route, number, source)
        for parts, stream, segment in zip(self._parts, self._streams, route.segments, strict=True):
            parts.append(pb.Part(name=part, size=stream.span_of(part).size, segment=segment))

    def send_blob(self, part: str, shard: int, data: bytes | memoryview) -> None:
        """A part that is one shard's alone."""
        self._streams[shard].send_frames(map(wire.chunk_frame, wire.cut(part, data)))
        self._parts[shard].append(pb.Part(name=part, size=len(data)))

    def amend(self, amendments: Amendments, everywhere: bool = True) -> None:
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
        if arrival := self._last_copy:
            self._last_copy = None
            arrival()

    def _begin(self, part: str, flat: DeviceFlat, is_computed: bool) -> Route:
        if part not in self._routes:
            codec = Bf16() if self._codec and part.startswith(wire.STATE) else self._codec
            self._routes[part] = Route(self._streams, part, flat, codec, is_computed)
        if part not in self._begun:
            self._begun.add(part)
            self._routes[part].begin()
        return self._routes[part]

    def _send(self, part: str, route: Route, number: int, source: Difference | None) -> None:
        del route.waiting[number]
        load = route.loads[number]
        arrival = self._make(part, load, route.flat, source)
        memory = cache(lambda: bytes_of(arrival()))

        def data(slot: Slot, chunk: Bucket) -> memoryview:
            return load.cut(memory(), slot, chunk)

        for slot in load.slots:
            if slot.is_shared:
                self._last_copy = arrival
            else:
                slot.stream.send_bucket(part, slot.bucket, partial(data, slot))

    def _make(self, part: str, load: Load, flat: DeviceFlat, source: Difference | None) -> Arrival:
        """Starts to get the load's bytes onto the host."""
        device = flat.device
        change = Change(load.of(source.centre), source.alpha, source.moves) if source else None
        if load.codec is None:
            if source and change:
                device.kernels.change(load.of(source.replica), change, load.of(flat))
            return flat.download(load.origin, load.size)
        with self._stopwatch.timing("encoding"):
            # State is a value and not a sum of changes, so it has no error to feed back.
            whole, _ = wire.split_fragment(part)
            if whole not in self._residuals and not part.startswith(wire.STATE):
                self._residuals[whole] = Flat(flat.span, torch.zeros_like(flat.raw))
            residual = load.of(self._residuals[whole]) if whole in self._residuals else None
            values = load.of(source.replica if source else flat)
            return device.download(device.kernels.encode(load.codec, values, residual, change))
