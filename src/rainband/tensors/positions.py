"""Rising positions in Elias-Fano code, whose bits `shard.proto` defines.

A position takes about 2 + log2(count ÷ kept) bits, within a bit of the least possible. The size
follows from those two numbers alone, so a GPU packs them without making the host wait.
"""

import numpy as np
import torch
from torch import Tensor

from rainband.errors import SpecError


def low_bits(kept: int, count: int) -> int:
    """How many bits of each position are written as they are. The rest go in unary."""
    return (count // kept).bit_length() - 1


def words(kept: int, count: int) -> int:
    """The size of the code, in words of 32 bits."""
    if not kept:
        return 0
    width = low_bits(kept, count)
    return -(-(kept * (width + 1) + ((count - 1) >> width)) // 32)


def pack(chosen: Tensor, count: int) -> Tensor:
    """The bytes for one or more rising int64 positions below `count`."""
    kept, width = len(chosen), low_bits(len(chosen), count)
    ranks = torch.arange(kept, device=chosen.device)
    starts = torch.cat([ranks * width, kept * width + (chosen >> width) + ranks])
    fields = torch.cat([chosen & ((1 << width) - 1), torch.ones_like(chosen)])
    # No two fields share a bit, so their sum is their union. One may spill into the next word.
    sums = chosen.new_zeros(words(kept, count)).index_add_(0, starts >> 5, fields << (starts & 31))
    sums[1:] += sums[:-1] >> 32
    return sums.to(torch.int32).view(torch.uint8)


def unpack(data: Tensor, kept: int, count: int) -> Tensor:
    """On the host. Raises SpecError unless the bytes hold `kept` positions below `count`."""
    width, bits = low_bits(kept, count), np.unpackbits(data.numpy(), bitorder="little")
    marks = np.flatnonzero(bits[kept * width :].view(bool))
    if len(marks) != kept:
        raise SpecError(f"a topk chunk has {len(marks)} positions for {kept} values")
    chosen = marks - np.arange(kept)
    for bit in reversed(range(width)):
        chosen <<= 1
        chosen |= bits[bit : kept * width : width]
    if chosen.max() >= count:
        raise SpecError(f"a topk chunk points outside its {count} values")
    return torch.from_numpy(chosen)
