"""Lossy encodings of float32 values, in PyTorch. `shard.proto` defines their bytes.

`encode` takes a residual for error feedback (Seide et al., 2014): what one message leaves out is
added to the next, so that nothing is lost for good. So part of a push that came too late to count
may follow with that worker's next one.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rainband.errors import SpecError
from rainband.spec import RunSpec
from rainband.tensors import positions
from rainband.v1 import shard_pb2 as pb

BLOCK = 256
"""This many values share a scale."""
SMALLEST_SCALE = 2.0**-126  # its inverse is still finite
_BLOCKS_IN_CACHE = 1024
"""Several operations on this many cost one pass over memory."""
_TOPK_SAMPLES = 16_384
_MOST_SELECTED = 1 / 3  # with their positions, more would take the bytes of all in int4


class Codec(Protocol):
    id: pb.Codec.ValueType

    def encode(self, values: Tensor, residual: Tensor | None = None) -> Tensor:
        """The bytes of `values + residual`. The residual becomes what they leave out.

        Values that are the residual themselves count once.
        """

    def decode(self, data: Tensor, out: Tensor, add: bool = False) -> None:
        """Sets `out` to the values, or adds them to it. Raises SpecError if they do not fit."""


class Dense(ABC):
    """A codec with a fixed rate, whose bytes can be cut and joined between any two blocks."""

    id: pb.Codec.ValueType
    shrink: int
    """About how many times fewer bytes it takes, as a power of two."""

    @abstractmethod
    def encode(self, values: Tensor, residual: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def decode(self, data: Tensor, out: Tensor, add: bool = False, weight: float = 1) -> None:
        """What is added is multiplied by `weight`."""

    @abstractmethod
    def plane_sizes(self, count: int) -> list[int]:
        """The bytes are these planes in turn, each of which goes through all of the values."""

    def size(self, count: int) -> int:
        return sum(self.plane_sizes(count))

    def cut(self, data: Tensor, count: int, start: int, stop: int) -> Tensor:
        """The bytes of some of the `count` values."""
        if stop - start == count:
            return data
        parts = [data[each] for each in self.ranges(count, start, stop)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def join(self, parts: Sequence[tuple[Tensor, int]], out: Tensor) -> None:
        """The reverse, for bytes that are each given with their count."""
        planes = zip(*(data.split(self.plane_sizes(count)) for data, count in parts), strict=True)
        torch.cat([part for plane in planes for part in plane], out=out)

    def ranges(self, count: int, start: int, stop: int) -> list[slice]:
        """Where the bytes of some of the `count` values lie."""
        firsts = accumulate(self.plane_sizes(count)[:-1], initial=0)
        bounds = zip(firsts, self.plane_sizes(start), self.plane_sizes(stop), strict=True)
        return [slice(first + low, first + high) for first, low, high in bounds]


class Bf16(Dense):
    id, shrink = pb.CODEC_BF16, 2

    def encode(self, values: Tensor, residual: Tensor | None = None) -> Tensor:
        rounded = _with_feedback(values, residual).to(torch.bfloat16)
        if residual is not None:
            residual.sub_(rounded.float())
        return rounded.view(torch.uint8)

    def decode(self, data: Tensor, out: Tensor, add: bool = False, weight: float = 1) -> None:
        check_size(data, self.size(len(out)))
        if not len(out):
            return
        if add:
            out.add_(data.view(torch.bfloat16).float(), alpha=weight)
        else:
            out.copy_(data.view(torch.bfloat16))

    def plane_sizes(self, count: int) -> list[int]:
        return [2 * count]


class Levels(Dense):
    """Each block of values as whole multiples of a scale, from −`top` to `top`."""

    top: int
    per_byte: int

    def encode(self, values: Tensor, residual: Tensor | None = None) -> Tensor:
        count = len(values)
        if short := -count % BLOCK:
            total = pad(_with_feedback(values, residual), (0, short))
            data = self.encode(total, total)
            if residual is not None:
                residual.copy_(total[:count])
            return self.cut(data, len(total), 0, count)
        data = values.new_empty(self.size(count), dtype=torch.uint8)
        totals = _tiles(values if residual is None else residual)
        for work, own, total, out in zip(
            _scratch(values), _tiles(values), totals, self._tiles_of(data, count), strict=True
        ):
            if residual is not None and residual is not values:
                total.add_(own)
            self._round(total, work, out, feeds_back=residual is not None)
        return data

    def decode(self, data: Tensor, out: Tensor, add: bool = False, weight: float = 1) -> None:
        count = len(out)
        check_size(data, self.size(count))
        if short := -count % BLOCK:
            padded = pad(data, (0, self.size(count + short) - len(data)))
            self.decode(padded, values := out.new_empty(count + short))
            out.add_(values[:count], alpha=weight) if add else out.copy_(values[:count])
            return
        for work, own, (scales, levels) in zip(
            _scratch(out), _tiles(out), self._tiles_of(data, count), strict=True
        ):
            if add:
                own.add_(work.copy_(self._unpack(levels)).mul_(scales), alpha=weight)
            else:
                own.copy_(self._unpack(levels)).mul_(scales)

    def encode_sum(
        self, terms: Sequence[tuple[Tensor, float]], before: Tensor, after: Tensor
    ) -> Tensor:
        """Of whole blocks' bytes with their weights, and the residual `before`.

        It makes one pass over memory, and leaves the new residual in `after`.
        """
        count = len(after)
        data = after.new_empty(self.size(count), dtype=torch.uint8)
        coded = (self._tiles_of(each, count) for each in (data, *(each for each, _ in terms)))
        for work, so_far, total, out, *pushed in zip(
            _scratch(after), _tiles(before), _tiles(after), *coded, strict=True
        ):
            for (scales, levels), (_, weight) in zip(pushed, terms, strict=True):
                work.copy_(self._unpack(levels))
                so_far = torch.addcmul(so_far, work, scales, value=weight, out=total)
            self._round(total, work, out, feeds_back=True)
        return data

    def plane_sizes(self, count: int) -> list[int]:
        return [4 * -(-count // BLOCK), -(-count // self.per_byte)]

    def split(self, data: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The scales, and the bytes of the levels."""
        boundary, _ = self.plane_sizes(count)
        scales = data[:boundary].view(torch.float32) if count else data.float()
        return scales, data[boundary:].view(torch.int8)

    def _tiles_of(self, data: Tensor, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        scales, levels = self.split(data, count)
        return zip(_tiles(scales, 1), _tiles(levels, BLOCK // self.per_byte), strict=True)

    def _round(
        self, total: Tensor, work: Tensor, out: tuple[Tensor, Tensor], feeds_back: bool
    ) -> None:
        scales, levels = out
        torch.amax(torch.abs(total, out=work), dim=1, keepdim=True, out=scales)
        scales.div_(self.top).clamp_min_(SMALLEST_SCALE)
        self._pack(torch.mul(total, scales.reciprocal(), out=work).round_(), levels)
        if feeds_back:
            total.sub_(work.mul_(scales))

    def _pack(self, levels: Tensor, out: Tensor) -> None:
        out.copy_(levels)

    def _unpack(self, data: Tensor) -> Tensor:
        return data


class Int8(Levels):
    id, top, per_byte, shrink = pb.CODEC_INT8, 127, 1, 4


class Int4(Levels):
    id, top, per_byte, shrink = pb.CODEC_INT4, 7, 2, 8

    def _pack(self, levels: Tensor, out: Tensor) -> None:
        pairs = levels.to(torch.int8).add_(8).view(torch.int16)
        out.copy_(pairs.bitwise_or_(pairs >> 4))

    def _unpack(self, data: Tensor) -> Tensor:
        pairs = data.view(torch.uint8).to(torch.int16)
        return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.int8).sub_(8)


class TopK:
    """The largest values as int8, with their positions packed."""

    id = pb.CODEC_TOPK
    _values: Codec = Int8()

    def __init__(self, fraction: float = 1.0) -> None:
        self.fraction = fraction

    def encode(self, values: Tensor, residual: Tensor | None = None) -> Tensor:
        total = _with_feedback(values, residual)
        return self._encode_largest(total, total.abs(), residual)

    def decode(self, data: Tensor, out: Tensor, add: bool = False) -> None:
        chosen, values = self.unpack(data, len(out))
        (out if add else out.zero_()).index_add_(0, chosen, values)

    @staticmethod
    def unpack(data: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The positions and their values. It is for the host, since it checks the positions."""
        check_size(data[:4], 4)
        kept = int(data[:4].view(torch.int32))
        if not 0 <= kept <= count:
            raise SpecError(f"a topk chunk keeps {kept} of its {count} values")
        boundary, values = 4 + 4 * positions.words(kept, count), torch.empty(kept)
        check_size(data, boundary + Int8().size(kept))
        if not kept:
            return values.long(), values
        Int8().decode(data[boundary:], values)
        return positions.unpack(data[4:boundary], kept, count), values

    def _encode_largest(self, total: Tensor, sizes: Tensor, residual: Tensor | None) -> Tensor:
        chosen = _largest(sizes, self.fraction)
        head = chosen.new_full([1], len(chosen), dtype=torch.int32).view(torch.uint8)
        if not len(chosen):
            return head
        values = self._values.encode(total[chosen], rest := total.new_zeros(len(chosen)))
        if residual is not None:
            residual[chosen] = rest
        return torch.cat([head, self._pack(chosen, len(total)), values])

    def _pack(self, chosen: Tensor, count: int) -> Tensor:
        return positions.pack(chosen, count)


def push_codec(spec: RunSpec) -> Codec | None:
    topk = TopK(spec.topk_fraction)
    codecs: dict[str, Codec] = {"bf16": Bf16(), "int8": Int8(), "int4": Int4(), "topk": topk}
    return codecs.get(spec.compression)


def pull_codec(spec: RunSpec) -> Codec | None:
    """For the change in the weights, which momentum spreads over more values than were pushed.

    Gradients need the most room, since each is computed at weights that lack what is held back.
    """
    return _with_room_for((4 if spec.mode.sends_gradients else 2) * spec.workers, spec)


def mean_codec(spec: RunSpec) -> Codec | None:
    """For a step's mean gradient."""
    return _with_room_for(min(spec.workers, spec.step_batches), spec)


def _with_room_for(pushes: int, spec: RunSpec) -> Codec | None:
    if spec.compression != "topk":
        return push_codec(spec)
    fraction = spec.topk_fraction * pushes
    return TopK(fraction) if fraction <= _MOST_SELECTED else Int4()


DENSE: dict[int, Dense] = {codec.id: codec for codec in (Bf16(), Int8(), Int4())}


def check_size(data: Tensor, expected: int) -> None:
    if len(data) != expected:
        raise SpecError(f"an encoded chunk has {len(data)} bytes where {expected} belong")


def _with_feedback(values: Tensor, residual: Tensor | None) -> Tensor:
    return values if residual is None or residual is values else residual.add_(values)


def _tiles(values: Tensor, width: int = BLOCK) -> Sequence[Tensor]:
    """With a row for each block. A GPU takes all at once."""
    rows = values.view(len(values) // width, width)
    return rows.split(_BLOCKS_IN_CACHE if rows.is_cpu else len(rows)) if len(rows) else ()


def _scratch(values: Tensor) -> list[Tensor]:
    """The same memory for each of their tiles."""
    blocks = len(values) // BLOCK
    rows = min(blocks, _BLOCKS_IN_CACHE) if values.is_cpu else blocks
    work, (whole, rest) = values.new_empty(rows, BLOCK), divmod(blocks, rows or 1)
    return [work] * whole + [work[:rest]] * bool(rest)


def _largest(sizes: Tensor, fraction: float) -> Tensor:
    """Where that share of the largest is, in rising order."""
    keep = min(max(round(len(sizes) * fraction), 1), len(sizes))
    stride = len(sizes) // _TOPK_SAMPLES | 1  # odd, so as not to follow one column of a matrix
    # A threshold from a sample rules most out. On a GPU, counting the rest would be a wait.
    if sizes.is_cpu and stride > 1 and 4 * keep < len(sizes):
        array, rank = sizes.numpy(), 3 * keep // (2 * stride) + 8
        threshold = np.partition(array[::stride], -rank)[-rank]
        candidates = np.flatnonzero(~(array <= threshold))  # a NaN must show
        if len(candidates) >= keep:
            best = np.argpartition(array[candidates], -keep)[-keep:]
            return torch.from_numpy(np.sort(candidates[best]))
        if threshold == 0:  # the rest are zeros, which need not be sent
            return torch.from_numpy(candidates)
    return sizes.topk(keep, sorted=False).indices.sort().values
