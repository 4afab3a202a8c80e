"""How a flat buffer is cut into chunks, and what a chunk holds once it has arrived."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rainband.errors import SpecError
from rainband.tensors.codecs import DENSE, Codec, Dense, Levels, TopK, check_size
from rainband.tensors.flat import DTYPES, Flat, bytes_of
from rainband.tensors.layout import Span
from rainband.tensors.wire import Chunked
from rainband.v1 import shard_pb2 as pb

BUCKET_BYTES = 4 << 20
"""On the wire, or before `topk` chooses. Each costs about a quarter of a millisecond in Python."""


@dataclass(frozen=True, slots=True)
class Bucket:
    """The bytes of a span that are encoded together."""

    offset: int
    size: int
    codec: Codec | None
    dtype: torch.dtype = torch.float32

    def values(self, raw: Tensor) -> Tensor:
        return raw[self.offset : self.offset + self.size].view(self.dtype)

    def describe(self, part: str, add: bool = False) -> pb.Chunk:
        if self.codec is None:
            return pb.Chunk(part=part, offset=self.offset)
        return pb.Chunk(part=part, offset=self.offset, codec=self.codec.id, size=self.size, add=add)

    def data_of(self, chunk: "Bucket", data: memoryview) -> memoryview:
        """That part's bytes on the wire, out of its own.

        It keeps away from torch, each call of which gives up the interpreter lock. With many
        streams at work, getting that back takes longer than the copy.
        """
        start = chunk.offset - self.offset
        if chunk.size == self.size:
            return data
        if not isinstance(self.codec, Dense):
            return data[start : start + chunk.size]
        ranges = self.codec.ranges(self.size // 4, start // 4, (start + chunk.size) // 4)
        parts = [data[each] for each in ranges]
        return parts[0] if len(parts) == 1 else np.concatenate(parts).data

    def cut(self, most: int) -> Iterator["Bucket"]:
        """Into chunks of about `most` bytes, a power of two. `topk` chooses among all of them."""
        codec = self.codec
        stride = self.size if isinstance(codec, TopK) else most * _shrink(codec)
        for start in range(0, self.size, stride):
            yield Bucket(self.offset + start, min(stride, self.size - start), codec, self.dtype)


def buckets(span: Span, codec: Codec | None) -> list[Bucket]:
    """Only float32 is encoded: other dtypes were chosen for their width."""
    found = []
    for region in span.regions:
        own = codec if region.dtype == "F32" else None
        stride, end = BUCKET_BYTES * _shrink(own), region.start + region.size
        for at in range(region.start, end, stride):
            found.append(Bucket(at, min(stride, end - at), own, DTYPES[region.dtype]))
    return found


def _shrink(codec: Codec | None) -> int:
    return codec.shrink if isinstance(codec, Dense) else 1


def encode_flat(part: str, flat: Flat, codec: Codec | None = None) -> Iterator[Chunked]:
    """Lazily, and without error feedback. Each chunk is a copy, so the flat may change later."""
    for bucket in buckets(flat.span, codec):
        values = bucket.values(flat.raw)
        data = bucket.codec.encode(values) if bucket.codec else values.clone()
        yield bucket.describe(part), bytes_of(data)


def covered(chunk: pb.Chunk, data_size: int) -> int:
    """How many bytes of its part a chunk stands for."""
    return chunk.size if chunk.codec else data_size


def scratch(size: int) -> memoryview:
    """Room for a chunk that has no place in a flat buffer."""
    return np.empty(size, np.uint8).data


@dataclass(frozen=True, slots=True)
class Encoded:
    """A chunk's float32 values, checked but not yet decoded."""

    count: int
    data: Tensor
    codec: Dense | None = None
    positions: Tensor | None = None
    """Of `topk`, whose data is then the values at those."""

    @classmethod
    def read(cls, chunk: pb.Chunk, memory: memoryview, span: Span) -> "Encoded":
        """It goes on using the memory. Raises SpecError for a chunk that does not fit the span."""
        region = span.region_of(chunk.offset, chunk.size)
        if region.dtype != "F32" or chunk.offset % 4 or chunk.size % 4:
            raise SpecError(f"an encoded chunk of {chunk.part} does not cover float32 values")
        count, data = chunk.size // 4, torch.from_numpy(np.frombuffer(memory, np.uint8))
        if chunk.codec == TopK.id:
            positions, values = TopK.unpack(data, count)
            return cls(count, values, positions=positions)
        if chunk.codec not in DENSE:
            raise SpecError(f"codec {chunk.codec} is unknown")
        check_size(data, DENSE[chunk.codec].size(count))
        return cls(count, data, DENSE[chunk.codec])

    def cut(self, start: int, stop: int) -> "Encoded":
        if stop - start == self.count:
            return self
        if self.codec:
            data = self.codec.cut(self.data, self.count, start, stop)
            return Encoded(stop - start, data, self.codec)
        assert self.positions is not None
        inside = (self.positions >= start) & (self.positions < stop)
        return Encoded(stop - start, self.data[inside], positions=self.positions[inside] - start)

    def decode(self, out: Tensor, add: bool = False, weight: float = 1) -> None:
        """Sets `out` to the values, or adds them to it with that weight."""
        if self.codec:
            self.codec.decode(self.data, out, add, weight)
        else:
            assert self.positions is not None
            (out if add else out.zero_()).index_add_(0, self.positions, self.data, alpha=weight)


def encode_sum(
    codec: Codec, terms: Sequence[tuple[Encoded, float]], before: Tensor, after: Tensor
) -> Tensor:
    """Of whole blocks with their weights, and the residual `before`. It leaves the new one in
    `after`, which may be the same."""
    if isinstance(codec, Levels) and all(values.codec is DENSE[codec.id] for values, _ in terms):
        return codec.encode_sum([(values.data, share) for values, share in terms], before, after)
    after.copy_(before)
    for values, share in terms:
        values.decode(after, add=True, weight=share)
    return codec.encode(after, after)
