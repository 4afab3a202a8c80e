"""Lossy encodings of float32 values, in PyTorch. `shard.proto` defines their bytes.

`encode` takes a residual for error feedback (Seide et al., 2014): what one message leaves out is
added to the next, so that nothing is lost for good.
"""

from typing import Protocol

import torch
from torch import Tensor

from rainband.errors import SpecError
from rainband.spec import RunSpec
from rainband.tensors import positions
from rainband.v1 import shard_pb2 as pb

BLOCK = 256
"""This many values share a scale."""
SMALLEST_SCALE = 2.0**-126  # its inverse is still finite
_TOPK_SAMPLES = 16_384
_MOST_SELECTED = 1 / 3  # with their positions, more would take the bytes of all in int4


class Codec(Protocol):
    id: pb.Codec.ValueType

    def encode(self, values: Tensor, residual: Tensor | None = None) -> Tensor:
        """The bytes of `values + residual`. The residual becomes what they leave out."""

    def decode(self, data: Tensor, out: Tensor, add: bool = False) -> None:
        """Sets `out` to the values, or adds them to it. Raises SpecError if they do not fit."""


class Bf16:
    id = pb.CODEC_BF16

    def encode(self, values: Tensor, residual: Tensor | None = None) -> Tensor:
        rounded = _with_feedback(values, residual).to(torch.bfloat16)
        if residual is not None:
            residual.sub_(rounded.float())
        return rounded.view(torch.uint8)

    def decode(self, data: Tensor, out: Tensor, add: bool = False) -> None:
        check_size(data, 2 * len(out))
        if not len(out):
            return
        if add:
            out.add_(data.view(torch.bfloat16).float())
        else:
            out.copy_(data.view(torch.bfloat16))


class Levels:
    """Each block of values as whole multiples of a scale, from −`top` to `top`."""

    id: pb.Codec.ValueType
    top: int
    per_byte: int

    def encode(self, values: Tensor, residual: Tensor | None = None) -> Tensor:
        count, blocks = len(values), _blocks(_with_feedback(values, residual))
        data = values.new_empty(self.size(count), dtype=torch.uint8)
        scales, levels = self.split(data, count)
        work = blocks.abs()
        torch.amax(work, dim=1, out=scales).div_(self.top).clamp_(min=SMALLEST_SCALE)
        torch.mul(blocks, scales.reciprocal()[:, None], out=work).round_()
        self._pack(work.view(-1)[: self.per_byte * len(levels)], levels)
        if residual is not None:
            residual.sub_(work.mul_(scales[:, None]).view(-1)[:count])
        return data

    def decode(self, data: Tensor, out: Tensor, add: bool = False) -> None:
        check_size(data, self.size(len(out)))
        scales, levels = self.split(data, len(out))
        values = _blocks(self._unpack(levels).float())
        if not add and values.numel() == len(out):
            torch.mul(values, scales[:, None], out=out.view(values.shape))
        else:
            decoded = values.mul_(scales[:, None]).view(-1)[: len(out)]
            (out.add_ if add else out.copy_)(decoded)

    def size(self, count: int) -> int:
        return _scale_bytes(count) + -(-count // self.per_byte)

    def split(self, data: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The scales, and the bytes of the levels."""
        boundary = _scale_bytes(count)
        scales = data[:boundary].view(torch.float32) if count else data.float()
        return scales, data[boundary:].view(torch.int8)

    def cut(self, data: memoryview, count: int, start: int, stop: int) -> memoryview:
        """The bytes of some of the `count` values. `start` is the first of a block."""
        levels = data[_scale_bytes(count) :][start // self.per_byte : -(-stop // self.per_byte)]
        return memoryview(b"".join((data[_scale_bytes(start) : _scale_bytes(stop)], levels)))

    def _pack(self, levels: Tensor, out: Tensor) -> None:
        out.copy_(levels)

    def _unpack(self, data: Tensor) -> Tensor:
        return data


class Int8(Levels):
    id, top, per_byte = pb.CODEC_INT8, 127, 1


class Int4(Levels):
    id, top, per_byte = pb.CODEC_INT4, 7, 2

    def _pack(self, levels: Tensor, out: Tensor) -> None:
        pairs = levels.to(torch.int8).add_(8).view(torch.int16) if len(levels) else out
        out.copy_(pairs.bitwise_or_(pairs >> 4))

    def _unpack(self, data: Tensor) -> Tensor:
        pairs = data.view(torch.uint8).to(torch.int16)
        return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.int8).sub_(8)


class TopK:
    """The largest values as int8, with their positions packed."""

    id = pb.CODEC_PACKED_TOPK
    _values: Codec = Int8()

    def __init__(self, fraction: float = 1.0) -> None:
        self.fraction = fraction

    def encode(self, values: Tensor, residual: Tensor | None = None) -> Tensor:
        total = _with_feedback(values, residual)
        return self._encode_largest(total, total.abs(), residual)

    def decode(self, data: Tensor, out: Tensor, add: bool = False) -> None:
        check_size(data[:4], 4)
        kept = int(data[:4].view(torch.int32))
        if not 0 <= kept <= len(out):
            raise SpecError(f"a topk chunk keeps {kept} of its {len(out)} values")
        boundary = 4 + 4 * positions.words(kept, len(out))
        check_size(data, boundary + Int8().size(kept))
        if not add:
            out.zero_()
        if kept:
            chosen = positions.unpack(data[4:boundary], kept, len(out))
            self._values.decode(data[boundary:], values := out.new_empty(kept))
            out.index_add_(0, chosen, values)

    def _encode_largest(self, total: Tensor, sizes: Tensor, residual: Tensor | None) -> Tensor:
        chosen = _largest(sizes, self.fraction).sort().values
        head = chosen.new_full([1], len(chosen), dtype=torch.int32).view(torch.uint8)
        if not len(chosen):
            return head
        values = self._values.encode(total[chosen], rest := total.new_zeros(len(chosen)))
        if residual is not None:
            residual[chosen] = rest
        return torch.cat([head, self._pack(chosen, len(total)), values])

    def _pack(self, chosen: Tensor, count: int) -> Tensor:
        return positions.pack(chosen, count)


class PlainTopK:
    """The largest values at 8 bytes each, which is all that the first release reads and writes."""

    id = pb.CODEC_TOPK

    def __init__(self, fraction: float = 1.0) -> None:
        self._fraction = fraction

    def encode(self, values: Tensor, residual: Tensor | None = None) -> Tensor:
        total = _with_feedback(values, residual)
        chosen = _largest(total.abs(), self._fraction)
        data = torch.cat([chosen.int(), total[chosen].view(torch.int32)]).view(torch.uint8)
        if residual is not None:
            residual[chosen] = 0
        return data

    def decode(self, data: Tensor, out: Tensor, add: bool = False) -> None:
        check_size(data, len(data) // 8 * 8)
        if not add:
            out.zero_()
        if len(data):
            chosen, values = data.view(torch.int32).chunk(2)
            if chosen.min() < 0 or chosen.max() >= len(out):
                raise SpecError(f"a topk chunk points outside its {len(out)} values")
            out.index_add_(0, chosen, values.view(torch.float32))


def push_codec(spec: RunSpec) -> Codec | None:
    topk = TopK(spec.topk_fraction)
    codecs: dict[str, Codec] = {"bf16": Bf16(), "int8": Int8(), "int4": Int4(), "topk": topk}
    return codecs.get(spec.compression)


def unpacked(codec: Codec | None) -> Codec | None:
    """The form in which a server of the first release can read it."""
    return PlainTopK(codec.fraction) if isinstance(codec, TopK) else codec


def pull_codec(spec: RunSpec) -> Codec | None:
    """For the change in the weights, which momentum spreads over more values than were pushed.

    Gradients need the most room, since each is computed at weights that lack what is held back.
    """
    return _with_room_for((4 if spec.mode.sends_gradients else 2) * spec.workers, spec)


def mean_codec(spec: RunSpec) -> Codec | None:
    """For a step's mean gradient."""
    return _with_room_for(spec.workers, spec)


def _with_room_for(pushes: int, spec: RunSpec) -> Codec | None:
    if spec.compression != "topk":
        return push_codec(spec)
    fraction = spec.topk_fraction * pushes
    return TopK(fraction) if fraction <= _MOST_SELECTED else Int4()


DECODERS: dict[int, Codec] = {
    codec.id: codec for codec in (Bf16(), Int8(), Int4(), TopK(), PlainTopK())
}


def check_size(data: Tensor, expected: int) -> None:
    if len(data) != expected:
        raise SpecError(f"an encoded chunk has {len(data)} bytes where {expected} belong")


def _with_feedback(values: Tensor, residual: Tensor | None) -> Tensor:
    return values if residual is None else residual.add_(values)


def _scale_bytes(count: int) -> int:
    return 4 * -(-count // BLOCK)


def _blocks(values: Tensor) -> Tensor:
    if short := -len(values) % BLOCK:
        values = torch.nn.functional.pad(values, (0, short))
    return values.view(-1, BLOCK)


def _largest(sizes: Tensor, fraction: float) -> Tensor:
    """Where that share of the largest is. A threshold from a sample first rules most out.

    Not on a GPU, where counting the candidates would make the host wait.
    """
    keep = min(max(round(len(sizes) * fraction), 1), len(sizes))
    stride = len(sizes) // _TOPK_SAMPLES | 1  # odd, so as not to follow one column of a matrix
    if sizes.is_cpu and stride > 1 and 4 * keep < len(sizes):
        sample = sizes[::stride]
        threshold = sample.topk(2 * keep // stride + 8, sorted=False).values.min()
        candidates = sizes.gt(threshold).nonzero().view(-1)
        if len(candidates) >= keep:
            return candidates[sizes[candidates].topk(keep, sorted=False).indices]
        if threshold == 0:  # the rest are zeros, which need not be sent
            return candidates
    return sizes.topk(keep, sorted=False).indices
