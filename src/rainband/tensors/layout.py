"""Where each tensor lies in a flat byte buffer, and how the buffer is striped over the shards.

The buffer is cut into bands of whole tensors, and every band into a stripe for each shard. So
whichever layers a backward pass has finished, all shards get their share of them. And a shard has
at most one piece of a tensor, which follows that of the shard before, as checkpoints have it.
"""

import math
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

from rainband.errors import SpecError
from rainband.job.blueprint import TensorSpec
from rainband.tensors.tensorfile import WIDTHS

# Both are multiples of every vector width. So a kernel treats an element the same way wherever
# the cuts fall, which keeps a deterministic run's bits independent of the number of shards.
TENSOR_ALIGNMENT = 256
CUT_ALIGNMENT = 2048

_MOST_BANDS, _SMALLEST_BAND = 20, 256 << 10
"""More or smaller ones would cost more in messages than they gain in overlap."""


@dataclass(frozen=True)
class Region:
    """A run of bytes with one dtype, padding included."""

    dtype: str
    start: int
    """In its span."""
    size: int
    origin: int
    """In the whole buffer."""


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
    """Some regions of the buffer, in its order and back to back."""

    start: int
    """Of a fragment, in its shard's span."""
    size: int
    regions: tuple[Region, ...]
    pieces: tuple[Piece, ...]

    @classmethod
    def of_one(cls, dtype: str, size: int) -> "Span":
        """Bytes of one dtype that belong to no model."""
        return cls(0, size, (Region(dtype, 0, size, 0),), ())

    def region_of(self, offset: int, size: int) -> Region:
        """The one that holds all of these bytes of the span."""
        if after := bisect_right(self._starts, offset):
            region = self.regions[after - 1]
            if offset + size <= region.start + region.size:
                return region
        raise SpecError(f"bytes {offset} to {offset + size} do not lie within one stripe")

    def origin_of(self, offset: int, size: int) -> int:
        """Where these bytes of the span begin in the whole buffer."""
        region = self.region_of(offset, size)
        return region.origin + offset - region.start

    @cached_property
    def _starts(self) -> list[int]:
        return [region.start for region in self.regions]


class Layout:
    """Tensors packed into one buffer, in one region for each dtype."""

    def __init__(self, tensors: Iterable[TensorSpec]) -> None:
        self.tensors = list(tensors)
        self._bands: list[Region] = []
        self.origins = [0] * len(self.tensors)
        """Where each tensor begins."""
        end = 0
        for band in _bands(self.tensors):
            start = end
            for index in band:
                self.origins[index] = end
                end = _round_up(end + _room_for(self.tensors[index]), TENSOR_ALIGNMENT)
            end = _round_up(end, CUT_ALIGNMENT)
            self._bands.append(Region(self.tensors[band[0]].dtype, start, end - start, start))
        self.size = end
        self.whole = self.shard(0, 1)

    @property
    def checksum(self) -> int:
        described = [(tensor.name, tensor.dtype, *tensor.shape) for tensor in self.tensors]
        return zlib.crc32(repr(described).encode())

    def shard(self, shard: int, shards: int, shares: Sequence[int] = ()) -> Span:
        """One of `shards`, even or in proportion to `shares`. A small model leaves some empty."""
        cuts, stripes = [0, *accumulate(shares or [1] * shards)], []
        for band in self._bands:
            units = band.size // CUT_ALIGNMENT
            low, high = (-(-units * cut // cuts[-1]) for cut in cuts[shard : shard + 2])
            stripes.append(_part_of(band, low * CUT_ALIGNMENT, high * CUT_ALIGNMENT))
        return self._span(0, stripes)

    def fragments(self, span: Span, count: int) -> list[Span]:
        """Equal parts of a shard. Whole tensors would not do, since one may be half the model."""
        units = span.size // TENSOR_ALIGNMENT
        cuts = [units * n // (count or 1) * TENSOR_ALIGNMENT for n in range(count + 1)]
        return [
            self._span(low, (_part_of(r, low - r.start, high - r.start) for r in span.regions))
            for low, high in pairwise(cuts)
        ]

    def between(self, low: int, high: int, start: int = 0) -> Span:
        """These bytes of the whole buffer."""
        stripes = (_part_of(band, low - band.origin, high - band.origin) for band in self._bands)
        return self._span(start, stripes)

    def _span(self, start: int, stripes: Iterable[Region]) -> Span:
        regions: list[Region] = []
        size = 0
        for stripe in (stripe for stripe in stripes if stripe.size > 0):
            last = regions[-1] if regions else None
            if last and (last.dtype, last.origin + last.size) == (stripe.dtype, stripe.origin):
                regions[-1] = replace(last, size=last.size + stripe.size)
            else:
                regions.append(replace(stripe, start=size))
            size += stripe.size
        pieces, origins = [], [region.origin for region in regions]
        for index, (tensor, origin) in enumerate(zip(self.tensors, self.origins, strict=True)):
            number = bisect_left(origins, origin + _room_for(tensor)) - 1
            if number >= 0 and (region := regions[number]).origin + region.size > origin:
                low, width = max(origin, region.origin), WIDTHS[tensor.dtype]
                high = min(origin + byte_size(tensor), region.origin + region.size)
                first, count = (low - origin) // width, (high - low) // width
                at = (low - region.origin) // width
                pieces.append(Piece(index, tensor.name, first, count, number, at))
        return Span(start, size, tuple(regions), tuple(pieces))


def rows_of(table: TensorSpec, shard: int, shards: int) -> range:
    """The rows of a sparse table that one shard holds."""
    start, stop = (table.shape[0] * cut // shards for cut in (shard, shard + 1))
    return range(start, stop)


def byte_size(tensor: TensorSpec) -> int:
    return math.prod(tensor.shape) * WIDTHS[tensor.dtype]


def _bands(tensors: Sequence[TensorSpec]) -> list[list[int]]:
    """They are filled from the last tensor on, as a backward pass goes. So a bias joins the band
    of its own layer's weight, and does not hold back that of the next."""
    enough = max(sum(map(byte_size, tensors)) // _MOST_BANDS, _SMALLEST_BAND)
    bands: list[list[int]] = []
    dtype, size = "", 0
    for index in sorted(range(len(tensors)), key=lambda n: (tensors[n].dtype, n), reverse=True):
        if size >= enough or tensors[index].dtype != dtype:
            bands.append([])
            dtype, size = tensors[index].dtype, 0
        bands[-1].append(index)
        size += byte_size(tensors[index])
    return [band[::-1] for band in reversed(bands)]


def _part_of(region: Region, low: int, high: int) -> Region:
    low, high = max(low, 0), min(high, region.size)
    return Region(region.dtype, region.start + low, high - low, region.origin + low)


def _room_for(tensor: TensorSpec) -> int:
    """An empty tensor gets a byte, so that it belongs to one shard."""
    return max(byte_size(tensor), 1)


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
