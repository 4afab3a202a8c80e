"""Flat buffers as torch tensors. Only servers and trainers import this."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from functools import cached_property

import torch
from torch import Tensor

from rainband.rpc.channels import CHUNK_BYTES
from rainband.tensors.layout import Span
from rainband.tensors.tensorfile import WIDTHS, encode_header, read_index

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_BYTES_PER_THREAD = 4 << 20
_WITHOUT_ARITHMETIC = {torch.uint16, torch.uint32, torch.uint64}
_WITHOUT_ARITHMETIC |= {torch.float8_e4m3fn, torch.float8_e5m2}


class Vector:
    """A value for every element of a span, as one tensor for each of its regions."""

    def __init__(self, span: Span, regions: list[Tensor]) -> None:
        self.span = span
        self.regions = regions

    @cached_property
    def pieces(self) -> list[Tensor]:
        """One-dimensional views, in the order of `span.pieces`."""
        return [self.regions[p.region][p.at : p.at + p.count] for p in self.span.pieces]

    @property
    def is_wide(self) -> bool:
        return all(region.element_size() >= 4 for region in self.regions)

    def wide_zeros(self) -> "Vector":
        """A new vector to do arithmetic in: float32 where this one has half precision."""
        wide = (torch.promote_types(region.dtype, torch.float32) for region in self.regions)
        pairs = zip(self.regions, wide, strict=True)
        return Vector(self.span, [torch.zeros_like(region, dtype=dtype) for region, dtype in pairs])

    def within(self, span: Span) -> "Vector":
        """A view of a part of its own span."""
        origins, views = [region.origin for region in self.span.regions], []
        for region in span.regions:
            number, width = bisect_right(origins, region.origin) - 1, WIDTHS[region.dtype]
            first = (region.origin - origins[number]) // width
            views.append(self.regions[number][first : first + region.size // width])
        return Vector(span, views)

    def clone(self) -> "Vector":
        return Vector(self.span, [region.clone() for region in self.regions])

    def assign(self, other: "Vector") -> None:
        if other is not self:
            for mine, theirs in zip(self.regions, other.regions, strict=True):
                mine.copy_(theirs)


class Flat(Vector):
    """A vector in the span's own dtypes, over one block of bytes: the form that travels."""

    def __init__(self, span: Span, raw: Tensor | None = None) -> None:
        self.raw = torch.zeros(span.size, dtype=torch.uint8) if raw is None else raw
        views = [self.raw[r.start : r.start + r.size].view(DTYPES[r.dtype]) for r in span.regions]
        super().__init__(span, views)

    @cached_property
    def memory(self) -> memoryview:
        return bytes_of(self.raw)

    def clone(self) -> "Flat":
        return Flat(self.span, self.raw.clone())


def use_threads(most: int, size: int) -> None:
    """As many as a pass over that many bytes is worth waking. Each thread has its own count."""
    if torch.get_num_threads() != (count := min(most, max(size // _BYTES_PER_THREAD, 1))):
        torch.set_num_threads(count)


def blend(own: Tensor, theirs: Tensor, fraction: float) -> None:
    """Moves floats part of the way, so a variance stays positive; integers take the maximum."""
    if own.dtype in _WITHOUT_ARITHMETIC:
        own.copy_(theirs)
    elif own.is_floating_point() or own.is_complex():
        # Between two equal infinities, as in an attention mask, lerp gives NaN.
        keep = (own == theirs) | ~own.isfinite()
        own.copy_(torch.where(keep, theirs, own.lerp(theirs, fraction)))
    else:
        torch.maximum(own, theirs, out=own)


def bytes_of(tensor: Tensor) -> memoryview:
    """The tensor's own memory if it is contiguous and on the CPU; otherwise a copy's."""
    if tensor.numel() == 0:
        return memoryview(bytearray())
    if not (tensor.is_cpu and tensor.dtype == torch.uint8 and tensor.stride() == (1,)):
        tensor = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return tensor.numpy().data


def tensor_of(data: bytes | bytearray | memoryview, dtype: torch.dtype = torch.uint8) -> Tensor:
    """A copy, since bytes off the wire are neither aligned nor writable."""
    tensor = torch.empty(len(data) // dtype.itemsize, dtype=dtype)
    bytes_of(tensor)[:] = data
    return tensor


def read_file(file: bytes | bytearray) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata of what `stream_file` gave."""
    data = memoryview(file)
    index = read_index(lambda at, size: bytes(data[at : at + size]))
    tensors = {
        name: tensor_of(data[e.offset : e.offset + e.size], DTYPES[e.dtype]).view(e.shape)
        for name, e in index.entries.items()
    }
    return tensors, index.metadata


def stream_file(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> Iterator[bytes]:
    """A safetensors file in chunks, without ever holding the whole of it."""
    header, order = encode_header(
        [(name, DTYPE_NAMES[tensor.dtype], tensor.shape) for name, tensor in tensors.items()],
        metadata,
    )
    pending = bytearray()
    for name in (None, *order):
        memory = memoryview(header) if name is None else bytes_of(tensors[name])
        for start in range(0, len(memory), CHUNK_BYTES):
            pending += memory[start : start + CHUNK_BYTES]
            if len(pending) >= CHUNK_BYTES:
                yield bytes(pending[:CHUNK_BYTES])
                del pending[:CHUNK_BYTES]
    yield bytes(pending)
