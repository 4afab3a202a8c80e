"""Where one session's push is staged. A session has room for one, which bounds memory."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rainband.errors import SpecError
from rainband.tensors import chunks, wire
from rainband.tensors.amendments import Amendments
from rainband.tensors.chunks import Encoded
from rainband.tensors.flat import DTYPES, Flat, Vector
from rainband.tensors.layout import CUT_ALIGNMENT, Span
from rainband.tensors.shared_memory import open_segment
from rainband.v1 import shard_pb2 as pb

_MAX_STATE_PARTS = 10
_MAX_SEGMENTS = 16
_MAX_CHUNKS = 100_000

Forward = Callable[[int, Tensor | Encoded], None]
"""Takes the values that lie from that byte of the share on."""


@dataclass(frozen=True)
class Staged:
    sequence: int
    flats: Mapping[str, Vector] = field(default_factory=dict)
    blob: bytes = b""
    amendments: Amendments = field(default_factory=Amendments)
    buffers: Flat | None = None


class Inbox:
    """`span_of` gives the span of each part that a push may have, and None for other names.

    `limits` are for the parts that have no fixed size: the amendments, and one other. With
    `forward`, each stripe or chunk of the gradient goes there as it comes, and is not decoded.
    """

    def __init__(
        self,
        whole: Span,
        span: Span,
        span_of: Callable[[str], Span | None],
        limits: Mapping[str, int],
        forward: Forward | None,
    ) -> None:
        self._whole, self._span, self._span_of = whole, span, span_of
        self._limits, self._forward = limits, forward
        self._flats: dict[str, Flat] = {}
        self._segments: dict[str, Vector] = {}
        self._blobs: defaultdict[str, bytearray] = defaultdict(bytearray)
        self._written: dict[str, list[tuple[int, int]]] = {}
        self.staged: Staged | None = None
        """Set from the moment a push is whole until the shard is through with it."""

    def share(self, offer: pb.Segment) -> bool:
        """Maps this shard's stripes of one of the worker's own buffers, if it is on this host."""
        wanted = self._span.size and len(self._segments) < _MAX_SEGMENTS
        if wanted and (memory := open_segment(offer, self._whole.size)):
            whole = Flat(self._whole, torch.frombuffer(memory, dtype=torch.uint8))
            self._segments[offer.name] = whole.within(self._span)
        return offer.name in self._segments

    def segment(self, part: str, name: str) -> Vector:
        if name not in self._segments or part in wire.UNCUT:
            raise SpecError(f"{part[:80]} cannot be in the segment {name[:80]!r}")
        return self._segments[name]

    def expect(self, segment: str) -> None:
        """A gradient has been offered. If it lies in a segment, then all of it is here."""
        if self.staged is not None:
            raise SpecError("an offer came while the last push was still staged")
        if segment and self._forward:
            stripes = self.segment(wire.GRADIENT, segment).regions
            for region, values in zip(self._span.regions, stripes, strict=True):
                self._forward(region.start, values)

    def room(self, chunk: pb.Chunk, size: int) -> memoryview:
        """Where a chunk's data is to be read to, before `take`."""
        part, end = chunk.part, chunk.offset + chunks.covered(chunk, size)
        if self.staged is not None:
            raise SpecError("a chunk came while the last push was still staged")
        if chunk.add:
            raise SpecError("a push's chunks cannot add to earlier ones")
        if len(self._written.get(part, ())) >= _MAX_CHUNKS:
            raise SpecError(f"{part} came in too many chunks")
        if part in self._limits:
            if chunk.offset != len(self._blobs[part]) or end > self._limits[part] or chunk.codec:
                raise SpecError(f"{part} must come in order, and within {self._limits[part]} bytes")
            return chunks.scratch(size)
        if end > (flat := self._flat(part)).span.size:
            raise SpecError(f"a chunk ends at byte {end} of {part}, which has {flat.span.size}")
        return chunks.scratch(size) if chunk.codec else flat.memory[chunk.offset : end]

    def take(self, chunk: pb.Chunk, data: memoryview) -> None:
        part, start, size = chunk.part, chunk.offset, chunks.covered(chunk, len(data))
        self._written.setdefault(part, []).append((start, start + size))
        if part in self._limits:
            self._blobs[part] += data
            return
        flat = self._flats[part]
        encoded = Encoded.read(chunk, data, flat.span) if chunk.codec else None
        if self._forward and part == wire.GRADIENT:
            if start % CUT_ALIGNMENT or size % CUT_ALIGNMENT:
                raise SpecError(f"a chunk to be summed must be of whole {CUT_ALIGNMENT} bytes")
            dtype = DTYPES[flat.span.region_of(start, size).dtype]
            self._forward(start, encoded or flat.raw[start : start + size].view(dtype))
        elif encoded:
            encoded.decode(flat.raw[start : start + size].view(torch.float32))

    def withdraw(self) -> None:
        self._written, self._blobs = {}, defaultdict(bytearray)

    def seal(self, sequence: int, parts: Iterable[pb.Part]) -> Staged:
        """Checks that the chunks since the last push make up exactly these parts."""
        written, blobs, flats = self._written, self._blobs, dict[str, Vector]()
        self.withdraw()
        for part in parts:
            name, size = part.name, part.size
            if part.segment and self._span_of(name):
                flats[name] = self.segment(name, part.segment)
                written.setdefault(name, []).append((0, size))
                self.expect(part.segment)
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
        buffers = self._flats[wire.BUFFERS] if wire.BUFFERS in flats else None
        return Staged(sequence, flats, b"".join(blobs.values()), amendments, buffers)

    def _flat(self, part: str) -> Flat:
        if part not in self._flats:
            span = self._span_of(part)
            planes = sum(name.startswith(wire.STATE) for name in (*self._flats, part))
            if span is None or planes > _MAX_STATE_PARTS:
                raise SpecError(f"this run's pushes have no part {part[:80]!r}")
            # Pages that no chunk is read to cost nothing.
            self._flats[part] = Flat(span, torch.empty(span.size, dtype=torch.uint8))
        return self._flats[part]


def _tile(ranges: list[tuple[int, int]], size: int) -> bool:
    reached = 0
    for start, end in sorted(ranges):
        if start != reached:
            return False
        reached = end
    return reached == size
