"""The weighted mean of a group's gradients, taken bucket by bucket behind the backward pass."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Protocol

import torch
from torch import Tensor

from rainband.tensors.flat import DTYPES, Flat
from rainband.tensors.layout import CUT_ALIGNMENT
from rainband.trainer.link.collectives import Collectives
from rainband.trainer.link.crew import Dissolved

_BUCKETS, _SMALLEST_BUCKET, _LARGEST_BUCKET = 16, 256 << 10, 32 << 20


class Listener(Protocol):
    """It is called in the collectives' thread."""

    def begin(self, weight: float) -> None:
        """The whole group's."""

    def offer(self, parameter: int) -> None:
        """Its mean is final."""


@dataclass
class _Bucket:
    start: int
    stop: int
    dtype: torch.dtype
    needs: set[int] = field(default_factory=set)
    """The parameters that have bytes in it."""
    completes: list[int] = field(default_factory=list)
    """Those that have none in a later one."""

    def of(self, flat: Flat) -> Tensor:
        return flat.raw[self.start : self.stop].view(self.dtype)


class GroupMean:
    """Each process `begin`s and `finish`es it once for each of the head's leases."""

    def __init__(self, collectives: Collectives, own: Flat) -> None:
        """`own` holds this process's mean over its batches."""
        self._collectives, self._own, self._buckets = collectives, own, _cut(own)
        self._future: Future[None] | None = None
        self._final: set[int] = set()
        self._released = 0
        self._marks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.weight = 0.0
        """This process's, as it has gone into the mean."""

    @property
    def has_begun(self) -> bool:
        return self._future is not None

    def begin(
        self, weight: Callable[[], float], into: Flat, is_for_all: bool, listener: Listener | None
    ) -> None:
        collectives, marks = self._collectives, SimpleQueue[Callable[[], object]]()
        self._final, self._released, self._marks = set(), 0, marks

        def average() -> None:
            own = self.weight = weight()
            total = sum(collectives.crew.exchange(own))
            if listener:
                listener.begin(total)
            for bucket in self._buckets:
                marks.get()()
                with collectives.device.apart():
                    if own:  # or else it is a mean over nothing, which is usually NaN
                        torch.mul(bucket.of(self._own), own / total, out=bucket.of(into))
                    else:
                        bucket.of(into).zero_()
                    collectives.add_up(bucket.of(into), is_for_all)
                    if listener:
                        for parameter in bucket.completes:
                            listener.offer(parameter)

        self._future = collectives.start(average)

    def offer(self, parameter: int) -> None:
        """Its gradient is in `own`. All processes go through the buckets in the same order."""
        self._final.add(parameter)
        while self._released < len(self._buckets) and self._buckets[self._released].needs <= (
            self._final
        ):
            self._release()

    def finish(self) -> None:
        """All of the gradient is in `own`. Raises Dissolved."""
        while self._released < len(self._buckets):
            self._release()
        future, self._future = self._future, None
        assert future is not None
        if not self._collectives.finish(future):
            raise Dissolved

    def _release(self) -> None:
        self._marks.put(self._collectives.device.mark())
        self._released += 1


def _cut(flat: Flat) -> list[_Bucket]:
    """Last first, as a backward pass goes."""
    size = min(max(flat.span.size // _BUCKETS, _SMALLEST_BUCKET), _LARGEST_BUCKET)
    stride = size // CUT_ALIGNMENT * CUT_ALIGNMENT
    buckets = [
        _Bucket(start, min(start + stride, region.start + region.size), DTYPES[region.dtype])
        for region in flat.span.regions
        for start in range(region.start, region.start + region.size, stride)
    ]
    for index, piece in enumerate(flat.pieces):
        start = piece.storage_offset() * piece.element_size()
        own = [each for each in buckets if each.start < start + piece.nbytes and start < each.stop]
        for bucket in own:
            bucket.needs.add(index)
        for first in own[:1]:
            first.completes.append(index)
    return buckets[::-1]
