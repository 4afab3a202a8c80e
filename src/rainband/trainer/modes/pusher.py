"""What every mode's push has: one flat of tensors, the buffers, and the batches' losses."""

import math
from collections.abc import Sequence

from torch import Tensor

from rainband.tensors import wire
from rainband.tensors.flat import bytes_of
from rainband.trainer.device.flat import DeviceFlat
from rainband.trainer.link.results import Result, read_results
from rainband.trainer.link.session import Session
from rainband.trainer.link.uplink import Difference
from rainband.trainer.model.replica import Replica
from rainband.v1 import shard_pb2 as pb


class Pusher:
    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.results: list[Result] = []
        """The batches since the last push."""
        self.common_buffers = replica.buffers.new_flat()
        """As the servers or the other workers have them. Ours travel only if they differ."""

    def send(
        self,
        session: Session,
        part: str,
        flat: DeviceFlat,
        source: Difference | None = None,
        fragments: Sequence[int] = (),
    ) -> pb.Push:
        """Sends the push of the batches so far, and takes it back if it proves not to be finite."""
        uplink, replica = session.uplink, self.replica
        for name in [wire.fragment(part, number) for number in fragments] or [part]:
            uplink.send(name, flat, source)
        checked = [*(source.replica if source else flat).regions, *replica.tables.values()]
        squares = list(map(replica.device.kernels.squared_norm, checked))
        if not replica.buffers.span.size:
            push, buffers = self.describe(part, squares)[0], None
        else:
            own = replica.buffers.gather()
            arrival, differs = own.download(0, own.span.size), own.raw != self.common_buffers.raw
            push, (have_changed,) = self.describe(part, squares, differs.any())
            buffers = bytes_of(arrival()) if have_changed else None
        push.version = session.version
        if push.diverged:
            uplink.withdraw()
        elif buffers:
            uplink.send_blob(wire.BUFFERS, 0, buffers)
        return push

    def describe(
        self, part: str, squares: Sequence[Tensor], *others: Tensor
    ) -> tuple[pb.Push, list[float]]:
        """The batches so far, whose push has these squared norms; and the values of the others."""
        results, self.results = self.results, []
        batches, numbers = read_results(self.replica.device, results, [*others, *squares])
        square = sum(numbers[len(others) :])
        push = pb.Push(batches=batches, diverged=math.isnan(square), norm=math.sqrt(square))
        if part == wire.GRADIENT:
            push.batches[-1].push_norm = push.norm = push.norm / results[-1].scale
            push.may_overflow = results[-1].scale > 1
        return push, numbers[: len(others)]
