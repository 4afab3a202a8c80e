"""Where one session's push is staged. A session has room for one, which bounds memory."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import torch

from rainband.errors import SpecError
from rainband.tensors import chunks, wire
from rainband.tensors.amendments import Amendments
from rainband.tensors.flat import Flat
from rainband.tensors.layout import Span
from rainband.tensors.shared_memory import open_segment
from rainband.v1 import shard_pb2 as pb

_MAX_STATE_PARTS = 10
_MAX_SEGMENTS = 16
_MAX_CHUNKS = 100_000


@dataclass(frozen=True)
class Staged:
    sequence: int
    flats: Mapping[str, Flat] = field(default_factory=dict)
    blob: bytes = b""
    amendments: Amendments = field(default_factory=Amendments)


class Inbox:
    """`span_of` gives the span of each part that a push may have, and None for other names.

    `limits` are for the parts that have no fixed size: the amendments, and one other.
    """

    def __init__(
        self, span: Span, span_of: Callable[[str], Span | None], limits: Mapping[str, int]
    ) -> None:
        self._span, self._span_of = span, span_of
        self._limits = limits
        self._flats: dict[str, Flat] = {}
        self._segments: dict[str, Flat] = {}
        self._blobs: defaultdict[str, bytearray] = defaultdict(bytearray)
        self._written: dict[str, list[tuple[int, int]]] = {}
        self.staged: Staged | None = None
        """Set from the moment a push is whole until the shard is through with it."""

    def share(self, offer: pb.Segment) -> bool:
        """Maps this shard's range of one of the worker's own buffers, if it is on this host."""
        start, size = self._span.start, self._span.size
        wanted = size and len(self._segments) < _MAX_SEGMENTS
        if wanted and (memory := open_segment(offer, start + size)):
            raw = torch.frombuffer(memory, dtype=torch.uint8, offset=start, count=size)
            self._segments[offer.name] = Flat(self._span, raw)
        return offer.name in self._segments

    def segment(self, part: str, name: str) -> Flat:
        if name not in self._segments or part in wire.UNCUT:
            raise SpecError(f"{part[:80]} cannot be in the segment {name[:80]!r}")
        return self._segments[name]

    def gradient(self, segment: str) -> Flat:
        """Where the next push's gradient will lie: in that segment, or else where its chunks go."""
        if self.staged is not None:
            raise SpecError("an offer came while the last push was still staged")
        return self.segment(wire.GRADIENT, segment) if segment else self._flat(wire.GRADIENT)

    def write(self, chunk: pb.Chunk, data: memoryview) -> None:
        if self.staged is not None:
            raise SpecError("a chunk came while the last push was still staged")
        part, end = chunk.part, chunk.offset + chunks.covered(chunk, data)
        if chunk.add:
            raise SpecError("a push's chunks cannot add to earlier ones")
        if part not in self._limits:
            chunks.unpack(chunk, data, self._flat(part))
        elif (
            chunk.offset == len(self._blobs[part]) and end <= self._limits[part] and not chunk.codec
        ):
            self._blobs[part] += data
        else:
            raise SpecError(f"{part} must come in order, and within {self._limits[part]} bytes")
        written = self._written.setdefault(part, [])
        if len(written) >= _MAX_CHUNKS:
            raise SpecError(f"{part} came in too many chunks")
        written.append((chunk.offset, end))

    def withdraw(self) -> None:
        self._written, self._blobs = {}, defaultdict(bytearray)

    def seal(self, sequence: int, parts: Iterable[pb.Part]) -> Staged:
        """Checks that the chunks since the last push make up exactly these parts."""
        written, blobs, flats = self._written, self._blobs, {}
        self.withdraw()
        for part in parts:
            name, size = part.name, part.size
            if part.segment and self._span_of(name):
                flats[name] = self.segment(name, part.segment)
                written.setdefault(name, []).append((0, size))
            elif name not in self._limits:
                flats[name] = self._flat(name)
            expected = len(blobs[name]) if name in self._limits else flats[name].span.size
            if size != expected:
                raise SpecError(f"{name} has {expected} bytes on this shard, not {size}")
            if not _tile(written.pop(name, []), size):
                raise SpecError(f"the chunks of {name} do not cover its {size} bytes exactly once")
        if written:
            raise SpecError(f"the push does not declare its part {next(iter(written))}")
        amendments = Amendments.decode(blobs.pop(wire.AMENDMENTS, b""))
        return Staged(sequence, flats, b"".join(blobs.values()), amendments)

    def _flat(self, part: str) -> Flat:
        if part not in self._flats:
            span = self._span_of(part)
            planes = sum(name.startswith(wire.STATE) for name in (*self._flats, part))
            if span is None or planes > _MAX_STATE_PARTS:
                raise SpecError(f"this run's pushes have no part {part[:80]!r}")
            self._flats[part] = Flat(span)
        return self._flats[part]


def _tile(ranges: list[tuple[int, int]], size: int) -> bool:
    reached = 0
    for start, end in sorted(ranges):
        if start != reached:
            return False
        reached = end
    return reached == size
