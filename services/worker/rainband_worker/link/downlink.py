"""Where the parts of a pull go."""

import threading
from collections.abc import Callable, Mapping

from torch import Tensor

from rainband.tensors import chunks, wire
from rainband.tensors.amendments import Amendments
from rainband.v1 import shard_pb2 as pb
from rainband_worker.device.flat import DeviceFlat
from rainband_worker.link.stopwatch import Stopwatch
from rainband_worker.link.stream import ShardStream


class Destination:
    """`make` supplies the memory for a part that `flats` does not have yet."""

    def __init__(
        self, flats: Mapping[str, DeviceFlat], make: Callable[[], DeviceFlat] | None = None
    ) -> None:
        self.flats = dict(flats)
        self.blobs: dict[str, bytearray] = {}
        """The latest of each part that has no fixed size, until it is taken out."""
        self.kept: Tensor | None = None
        """What the latest amendments had of that."""
        self._make = make
        self._lock = threading.Lock()

    def flat(self, part: str) -> DeviceFlat:
        with self._lock:  # each shard's share is read by a thread of its own
            if part not in self.flats and self._make:
                self.flats[part] = self._make()
            return self.flats[part]

    def take_amendments(self) -> Amendments | None:
        if (blob := self.blobs.pop(wire.AMENDMENTS, None)) is None:
            return None
        amendments = Amendments.decode(blob)
        self.kept = amendments.untrained.pop(wire.KEPT, None)
        return amendments

    def segments(self, stream: ShardStream) -> dict[str, str]:
        """By part, the memory that this server can write to itself."""
        names = {part: stream.segment_for(flat) for part, flat in self.flats.items()}
        return {part: name for part, name in names.items() if name}

    def receive(self, stream: ShardStream, reply: pb.Reply, stopwatch: Stopwatch) -> None:
        """Reads the chunks that follow a reply."""
        if not reply.parts:
            return
        device = self.flat(wire.WEIGHTS).device
        with device.uploading():
            missing = 0
            for part in reply.parts:
                if part.shared:
                    self.flat(part.name).upload(stream.span.start, part.size)
                else:
                    missing += part.size
            while missing:
                response, data = stream.read()
                missing -= chunks.covered(response.chunk, data)
                with stopwatch.timing("encoding" if response.chunk.codec else "network"):
                    self.take(stream, response.chunk, data)

    def take(self, stream: ShardStream, chunk: pb.Chunk, data: memoryview) -> None:
        if chunk.part in (wire.EXTRAS, wire.AMENDMENTS):
            if not chunk.offset:
                self.blobs[chunk.part] = bytearray()
            self.blobs[chunk.part] += data
            return
        flat = self.flat(wire.split_fragment(chunk.part)[0])
        start = 0 if chunk.part in wire.UNCUT else stream.span_of(chunk.part).start
        chunks.unpack(chunk, data, flat, start, flat.device.kernels.decoders, flat.device.carry)
        if not chunk.codec:
            flat.upload(start + chunk.offset, len(data))
