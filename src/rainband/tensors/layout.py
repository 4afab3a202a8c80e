"""Where each tensor lies in a flat byte buffer, and how the buffer is cut into shards."""

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from rainband.job.blueprint import TensorSpec
from rainband.tensors.tensorfile import WIDTHS

# Both are multiples of every vector width. So a kernel treats an element the same way wherever
# the cuts fall, which keeps a deterministic run's bits independent of the number of shards.
TENSOR_ALIGNMENT = 256
CUT_ALIGNMENT = 2048


@dataclass(frozen=True)
class Region:
    """A run of bytes with one dtype, padding included."""

    dtype: str
    start: int
    size: int


@dataclass(frozen=True)
class Piece:
    """Elements `first` to `first + count` of a tensor, from element `at` of a region on."""

    index: int
    name: str
    first: int
    count: int
    region: int
    at: int


@dataclass(frozen=True)
class Span:
    """A range of the buffer. Its regions count their bytes from its own start."""

    start: int
    size: int
    regions: tuple[Region, ...]
    pieces: tuple[Piece, ...]


class Layout:
    """Tensors packed into one buffer, in one region for each dtype."""

    def __init__(self, tensors: Iterable[TensorSpec]) -> None:
        self.tensors = list(tensors)
        self._regions: list[Region] = []
        self._starts = [0] * len(self.tensors)
        end = 0
        for dtype in sorted({tensor.dtype for tensor in self.tensors}):
            start = end
            for index, tensor in enumerate(self.tensors):
                if tensor.dtype == dtype:
                    self._starts[index] = end
                    end = _round_up(end + max(byte_size(tensor), 1), TENSOR_ALIGNMENT)
            end = _round_up(end, CUT_ALIGNMENT)
            self._regions.append(Region(dtype, start, end - start))
        self.size = end
        self.whole = self.shard(0, 1)

    @property
    def checksum(self) -> int:
        described = [(tensor.name, tensor.dtype, *tensor.shape) for tensor in self.tensors]
        return zlib.crc32(repr(described).encode())

    def shard(self, shard: int, shards: int, shares: Sequence[int] = ()) -> Span:
        """One of `shards`, even or in proportion to `shares`. A small model leaves some empty."""
        units, cuts = self.size // CUT_ALIGNMENT, [0, *accumulate(shares or [1] * shards)]
        low, high = (-(-units * cut // cuts[-1]) * CUT_ALIGNMENT for cut in cuts[shard : shard + 2])
        return self._between(low, high)

    def fragments(self, span: Span, count: int) -> list[Span]:
        """Equal parts of a shard. Whole tensors would not do, since one may be half the model."""
        units = span.size // TENSOR_ALIGNMENT
        cuts = [span.start + units * n // (count or 1) * TENSOR_ALIGNMENT for n in range(count + 1)]
        return [self._between(low, high) for low, high in pairwise(cuts)]

    def _between(self, low: int, high: int) -> Span:
        regions: list[Region] = []
        for region in self._regions:
            start, stop = max(region.start, low), min(region.start + region.size, high)
            if start < stop:
                regions.append(Region(region.dtype, start - low, stop - start))
        numbers = {region.dtype: number for number, region in enumerate(regions)}
        pieces = []
        for index, (tensor, origin) in enumerate(zip(self.tensors, self._starts, strict=True)):
            start, stop = max(origin, low), min(origin + byte_size(tensor), high)
            if start < stop or low <= origin < high:
                width, number = WIDTHS[tensor.dtype], numbers[tensor.dtype]
                first, count = (start - origin) // width, (stop - start) // width
                at = (start - low - regions[number].start) // width
                pieces.append(Piece(index, tensor.name, first, count, number, at))
        return Span(low, high - low, tuple(regions), tuple(pieces))


def rows_of(table: TensorSpec, shard: int, shards: int) -> range:
    """The rows of a sparse table that one shard holds."""
    start, stop = (table.shape[0] * cut // shards for cut in (shard, shard + 1))
    return range(start, stop)


def byte_size(tensor: TensorSpec) -> int:
    return math.prod(tensor.shape) * WIDTHS[tensor.dtype]


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
