"""Lossy encodings of float32 values, in PyTorch. `shard.proto` defines their bytes.

`encode` takes a residual for error feedback (Seide et al., 2014): what one message leaves out is
added to the next, so that nothing is lost for good.
"""

from typing import Protocol

import torch
from torch import Tensor

from rainband.errors import SpecError
from rainband.spec import RunSpec
from rainband.v1 import shard_pb2 as pb

INT8_BLOCK = 256
SMALLEST_SCALE = 2.0**-126  # its inverse is still finite
_TOPK_SAMPLES = 16_384
_MOST_OF_A_MEAN = 0.25  # with their positions, that is half the bytes of sending all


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


class Int8:
    id = pb.CODEC_INT8

    def encode(self, values: Tensor, residual: Tensor | None = None) -> Tensor:
        count, blocks = len(values), _blocks(_with_feedback(values, residual))
        data = values.new_empty(int8_size(count), dtype=torch.uint8)
        scales, levels = split_int8(data, count)
        work = blocks.abs()
        torch.amax(work, dim=1, out=scales).div_(127).clamp_(min=SMALLEST_SCALE)
        torch.mul(blocks, scales.reciprocal()[:, None], out=work).round_()
        levels.copy_(work.view(-1)[:count])
        if residual is not None:
            residual.sub_(work.mul_(scales[:, None]).view(-1)[:count])
        return data

    def decode(self, data: Tensor, out: Tensor, add: bool = False) -> None:
        check_size(data, int8_size(len(out)))
        scales, levels = split_int8(data, len(out))
        values = _blocks(levels.float())
        if not add and values.numel() == len(out):
            torch.mul(values, scales[:, None], out=out.view(values.shape))
        else:
            decoded = values.mul_(scales[:, None]).view(-1)[: len(out)]
            (out.add_ if add else out.copy_)(decoded)


class TopK:
    id = pb.CODEC_TOPK

    def __init__(self, fraction: float = 1.0) -> None:
        self._fraction = fraction

    def encode(self, values: Tensor, residual: Tensor | None = None) -> Tensor:
        total = _with_feedback(values, residual)
        keep = min(max(round(len(total) * self._fraction), 1), len(total))
        chosen = _largest(total.abs(), keep)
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
    codecs: dict[str, Codec] = {"bf16": Bf16(), "int8": Int8(), "topk": TopK(spec.topk_fraction)}
    return codecs.get(spec.compression)


def pull_codec(spec: RunSpec) -> Codec | None:
    """The sum of several workers' sparse pushes is not sparse, so `topk` leaves pulls whole."""
    return None if spec.compression == "topk" else push_codec(spec)


def mean_codec(spec: RunSpec) -> Codec | None:
    """For a step's mean gradient. Under `topk`, it has room for what every worker chose."""
    if spec.compression == "topk":
        return TopK(min(spec.topk_fraction * spec.workers, _MOST_OF_A_MEAN))
    return push_codec(spec)


DECODERS: dict[int, Codec] = {codec.id: codec for codec in (Bf16(), Int8(), TopK())}


def int8_size(count: int) -> int:
    return 4 * -(-count // INT8_BLOCK) + count


def split_int8(data: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The scales and the levels."""
    boundary = len(data) - count
    scales = data[:boundary].view(torch.float32) if count else data.float()
    return scales, data[boundary:].view(torch.int8)


def check_size(data: Tensor, expected: int) -> None:
    if len(data) != expected:
        raise SpecError(f"an encoded chunk has {len(data)} bytes where {expected} belong")


def _with_feedback(values: Tensor, residual: Tensor | None) -> Tensor:
    return values if residual is None else residual.add_(values)


def _blocks(values: Tensor) -> Tensor:
    if short := -len(values) % INT8_BLOCK:
        values = torch.nn.functional.pad(values, (0, short))
    return values.view(-1, INT8_BLOCK)


def _largest(sizes: Tensor, keep: int) -> Tensor:
    """Where the `keep` largest are. A threshold from a sample first rules most of them out.

    Not on a GPU, where counting the candidates would make the host wait.
    """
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
