"""Where the parts of an answer go."""

import threading
from collections.abc import Callable, Mapping

from torch import Tensor

from rainband.tensors import chunks, wire
from rainband.tensors.amendments import Amendments
from rainband.tensors.layout import Span
from rainband.trainer.device.flat import DeviceFlat
from rainband.trainer.device.landing import Arrived, Landing
from rainband.v1 import shard_pb2 as pb

_BLOBS = (wire.EXTRAS, wire.AMENDMENTS, wire.ROWS)


class Destination:
    """Each shard's chunks may be put here by a thread of its own. They count after `flush`.

    `make` supplies the memory for a part that `flats` does not have yet. A `span` is the share of a
    part that the sender has.
    """

    def __init__(
        self, flats: Mapping[str, DeviceFlat], make: Callable[[], DeviceFlat] | None = None
    ) -> None:
        self._landings = {part: Landing(flat) for part, flat in flats.items()}
        self.blobs: dict[str, bytearray] = {}
        """The latest of each part that has no fixed size, until it is taken out."""
        self.kept: Tensor | None = None
        """What the latest amendments had of that."""
        self._make = make
        self._lock = threading.Lock()

    @property
    def flats(self) -> dict[str, DeviceFlat]:
        with self._lock:
            return {part: landing.flat for part, landing in self._landings.items()}

    def flat(self, part: str) -> DeviceFlat:
        return self._landing(part).flat

    def take_amendments(self) -> Amendments | None:
        if (blob := self.blobs.pop(wire.AMENDMENTS, None)) is None:
            return None
        amendments = Amendments.decode(blob)
        self.kept = amendments.untrained.pop(wire.KEPT, None)
        return amendments

    def room(self, span: Span, chunk: pb.Chunk, size: int) -> memoryview:
        """Where a chunk's data is to be read to, before `take`."""
        if chunk.codec or chunk.part in _BLOBS:
            return chunks.scratch(size)
        start = _origin(span, chunk, size)
        return self.flat(chunk.part).memory[start : start + size]

    def take(self, span: Span, chunk: pb.Chunk, data: memoryview) -> None:
        if chunk.part in _BLOBS:
            if not chunk.offset:
                self.blobs[chunk.part] = bytearray()
            self.blobs[chunk.part] += data
            return
        size = chunks.covered(chunk, len(data))
        encoded = chunks.Encoded.read(chunk, data, span) if chunk.codec else None
        self._landing(chunk.part).add(Arrived(_origin(span, chunk, size), size, encoded, chunk.add))

    def take_shared(self, span: Span, part: str) -> None:
        """The server has written all of its share to the flat's segment."""
        self._landing(part).add_shared(span)

    def flush(self) -> None:
        """Once every shard has replied."""
        busy = {flat.device for part, flat in self.flats.items() if self._landing(part).flush()}
        for device in busy:
            device.await_uploads()

    def _landing(self, part: str) -> Landing:
        part, _ = wire.split_fragment(part)
        with self._lock:
            if part not in self._landings and self._make:
                self._landings[part] = Landing(self._make())
            return self._landings[part]


def _origin(span: Span, chunk: pb.Chunk, size: int) -> int:
    """Where the chunk begins in the whole buffer."""
    return chunk.offset if chunk.part in wire.UNCUT else span.origin_of(chunk.offset, size)
