"""Which bytes of the weights each shard holds, and in which of its fragments.

Streaming DiLoCo's fragments are whole layers. These are about equal in size, because one layer may
be half of a model, and would then hold up its round.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from rainband.spec import Mode
from rainband.tensors.layout import TENSOR_ALIGNMENT, Layout, Span, byte_size

_SMALLEST_BLOCK = 4 << 20
"""Thinner blocks would spread a round better over the servers, but train a worse model."""


class Holding(NamedTuple):
    span: Span
    fragments: list[Span]


def holdings(layout: Layout, mode: Mode, shards: int, shares: Sequence[int] = ()) -> list[Holding]:
    """By shard. They are even, or in proportion to `shares`, as far as the mode lets them be."""
    count = mode.fragment_count
    if mode.needs_whole_matrices:
        return list(_of_whole_matrices(layout, shares or [1] * shards, count))
    spans = (layout.shard(shard, shards, shares) for shard in range(shards))
    return [Holding(span, layout.fragments(span, count)) for span in spans]


def as_matrix(shape: Sequence[int]) -> tuple[int, int]:
    """Its rows and columns. A convolution has a row for each filter, and a vector one column."""
    rows, *rest = [size for size in shape if size != 1] or [1]
    return rows, math.prod(rest)


def _of_whole_matrices(layout: Layout, shares: Sequence[int], count: int) -> Iterator[Holding]:
    """A shard is one stretch of the buffer, and each cut moves to the nearest edge of a block.

    A fragment that this leaves short on one shard gets more of the next, so the rounds stay level.
    """
    size, shards = layout.size, len(shares)
    largest = min(size // max(count, shards), max(size // (count * shards), _SMALLEST_BLOCK))
    edges = [*_block_starts(layout, max(largest, 1)), size]

    def nearest(ideal: int) -> int:
        at = bisect_left(edges, min(ideal, size))
        return min(edges[max(at - 1, 0) : at + 1], key=lambda edge: abs(edge - ideal))

    bounds = [0, *(nearest(size * share // sum(shares)) for share in accumulate(shares))]
    placed = [0] * count  # the bytes that earlier shards have in each fragment and those before it
    for low, high in pairwise(bounds):
        cuts = [low]
        for number in range(count):
            cut = nearest(low + high * (number + 1) // count - placed[number])
            cuts.append(min(max(cut, cuts[-1]), high))
            placed[number] += cuts[-1] - low
        fragments = [layout.between(start, stop, start - low) for start, stop in pairwise(cuts)]
        yield Holding(layout.between(low, high), fragments)


def _block_starts(layout: Layout, largest: int) -> list[int]:
    """A tensor of more than `largest` bytes is cut into blocks of rows, and any other is one."""
    starts = set()
    for tensor, origin in zip(layout.tensors, layout.origins, strict=True):
        starts.add(origin)
        if (size := byte_size(tensor)) > largest:
            grain = math.lcm(size // as_matrix(tensor.shape)[0], TENSOR_ALIGNMENT)
            blocks = -(-size // largest)
            starts.update(origin + size * n // blocks // grain * grain for n in range(blocks))
    return sorted(starts)
