"""One rank's part in one collective, which is a buffer that it gives to and takes from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from rainband.tensors.chunks import Bucket, covered
from rainband.tensors.flat import bytes_of
from rainband.tensors.layout import CUT_ALIGNMENT
from rainband.trainer.device.device import Arrival
from rainband.trainer.device.flat import DeviceFlat
from rainband.trainer.link.downlink import Destination
from rainband.v1 import shard_pb2 as pb
from rainband.v1.node_pb2 import ByteRange

_SMALLEST_STRIPE = 32 << 10
"""With less, another shard costs more in messages than it takes off the transfer."""


class Given(NamedTuple):
    """Some of the buffer's bytes, on their way to the host. They must stay as they are."""

    bucket: Bucket
    arrival: Arrival

    def within(self, stripe: ByteRange) -> Bucket | None:
        start = max(self.bucket.offset, stripe.offset)
        stop = min(self.bucket.offset + self.bucket.size, stripe.offset + stripe.size)
        return Bucket(start, stop - start, self.bucket.codec) if start < stop else None

    def data_of(self, chunk: Bucket) -> memoryview:
        return self.bucket.data_of(chunk, bytes_of(self.arrival()))


@dataclass(eq=False)
class Collective:
    message: pb.Collective
    """All but its number, its part and the stripe, which the link fills in."""
    size: int
    """Of the whole buffer."""
    given: Sequence[Given]
    result: DeviceFlat
    """For the range that it wants."""
    deliver: Callable[[Tensor], object]
    """Puts the result where the script wants it."""
    grain: int = CUT_ALIGNMENT
    """Its stripes are multiples of this."""
    future: torch.futures.Future[None] = field(default_factory=torch.futures.Future)
    was_sent: bool = False

    def number(self, count: int, part: str) -> None:
        """`count` came before it in its channel, and no other has this `part`."""
        self.message.channel.count, self.message.part = count, part
        self._missing = self.result.span.size
        self._destination = Destination({part: self.result})

    @property
    def is_held(self) -> bool:
        return not self._missing

    def stripes(self, shares: Sequence[int]) -> Iterator[tuple[int, ByteRange]]:
        """By shard, in proportion to their shares. Shard 0 always has one, if only an empty one."""
        shares = shares[: max(self.size // _SMALLEST_STRIPE, 1)]
        grains, total = -(-self.size // self.grain), sum(shares)
        cuts = (min(grains * n // total * self.grain, self.size) for n in accumulate(shares))
        for shard, (start, stop) in enumerate(pairwise([0, *cuts])):
            if start < stop or not shard:
                yield shard, ByteRange(offset=start, size=stop - start)

    def room(self, chunk: pb.Chunk, size: int) -> memoryview:
        return self._destination.room(self.result.span, chunk, size)

    def take(self, chunk: pb.Chunk, data: memoryview) -> None:
        """Several threads may, but only one at a time may then `count` it."""
        self._destination.take(self.result.span, chunk, data)

    def count(self, chunk: pb.Chunk, data: memoryview) -> None:
        self._missing -= covered(chunk, len(data))

    def forget_result(self) -> None:
        self._destination.flush()
        self._missing = self.result.span.size

    def finish(self) -> None:
        """Returns once the result is in place, whichever stream the script goes on to use."""
        self._destination.flush()
        device = self.result.device
        with torch.inference_mode(), device.uploading():
            self.deliver(self.result.raw)
        device.await_uploads()
