"""How a flat buffer is cut into chunks, and how a chunk, encoded or not, gets into one."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from rainband.errors import SpecError
from rainband.rpc.channels import CHUNK_BYTES
from rainband.tensors import wire
from rainband.tensors.codecs import DECODERS, Codec, Levels, PlainTopK, TopK
from rainband.tensors.flat import DTYPES, Flat, bytes_of, tensor_of
from rainband.tensors.layout import Span
from rainband.v1 import shard_pb2 as pb

_ENCODED_BUCKET_BYTES = 2 * CHUNK_BYTES  # at most 1 MiB once encoded, and it stays in cache


@dataclass(frozen=True, slots=True)
class Bucket:
    """The bytes of a span that are encoded together. They travel as one chunk, or as several."""

    offset: int
    size: int
    codec: Codec | None
    dtype: torch.dtype = torch.float32

    def values(self, raw: Tensor, start: int = 0) -> Tensor:
        """`start` is where the span begins in `raw`."""
        return raw[start + self.offset : start + self.offset + self.size].view(self.dtype)

    def describe(self, part: str, add: bool = False) -> pb.Chunk:
        if self.codec is None:
            return pb.Chunk(part=part, offset=self.offset)
        return pb.Chunk(part=part, offset=self.offset, codec=self.codec.id, size=self.size, add=add)

    def chunks(
        self, part: str, data: memoryview, most: int
    ) -> Iterator[tuple[pb.Chunk, memoryview]]:
        """Cuts the bucket's encoded `data` into chunks of about `most` bytes, a power of two."""
        codec = self.codec
        if len(data) <= most or _selects(codec):
            yield self.describe(part), data
            return
        shrink = 4 * codec.per_byte if isinstance(codec, Levels) else 2 if codec else 1
        stride = min(most * shrink, _ENCODED_BUCKET_BYTES)
        for start in range(0, self.size, stride):
            stop = min(start + stride, self.size)
            if isinstance(codec, Levels):
                own = codec.cut(data, self.size // 4, start // 4, stop // 4)
            else:
                own = data[start // shrink : stop // shrink]
            yield Bucket(self.offset + start, stop - start, self.codec).describe(part), own


def buckets(span: Span, codec: Codec | None, at_least: int = 0) -> list[Bucket]:
    """Only float32 is encoded: other dtypes were chosen for their width."""
    found = []
    for region in span.regions:
        own = codec if region.dtype == "F32" else None
        stride, end = _ENCODED_BUCKET_BYTES if own else CHUNK_BYTES, region.start + region.size
        if not _selects(own):
            stride = max(stride, at_least)
        for at in range(region.start, end, stride):
            found.append(Bucket(at, min(stride, end - at), own, DTYPES[region.dtype]))
    return found


def _selects(codec: Codec | None) -> bool:
    """It chooses among the values of a bucket, and its positions span all of it."""
    return isinstance(codec, TopK | PlainTopK)


def encode_flat(part: str, flat: Flat, codec: Codec | None = None) -> Iterator[bytes]:
    """Lazily, and without error feedback."""
    for bucket in buckets(flat.span, codec):
        if bucket.codec is None:
            data = flat.memory[bucket.offset : bucket.offset + bucket.size]
        else:
            data = bytes_of(bucket.codec.encode(bucket.values(flat.raw)))
        yield wire.encode_chunk(bucket.describe(part), data)


def covered(chunk: pb.Chunk, data: memoryview) -> int:
    """How many bytes of its part a chunk stands for."""
    return chunk.size if chunk.codec else len(data)


def unpack(
    chunk: pb.Chunk,
    data: memoryview,
    flat: Flat,
    start: int = 0,
    decoders: Mapping[int, Codec] = DECODERS,
    carry: Callable[[memoryview], Tensor] = tensor_of,
) -> None:
    """Puts the chunk into the share of `flat` that begins at byte `start`."""
    offset, size = start + chunk.offset, covered(chunk, data)
    if offset + size > flat.span.size:
        raise SpecError(
            f"a chunk ends at byte {offset + size} of {chunk.part}, which has {flat.span.size}"
        )
    if not chunk.codec:
        flat.memory[offset : offset + size] = data
        return
    floats = (r for r in flat.span.regions if r.dtype == "F32" and offset % 4 == size % 4 == 0)
    if not any(r.start <= offset and offset + size <= r.start + r.size for r in floats):
        raise SpecError(f"an encoded chunk of {chunk.part} does not cover float32 values")
    if chunk.codec not in decoders:
        raise SpecError(f"codec {chunk.codec} is unknown")
    decoders[chunk.codec].decode(
        carry(data), Bucket(offset, size, None).values(flat.raw), chunk.add
    )
