"""One process's share of a group's lease, and the gradient that all the shares come to."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from rainband.job.plan import Plan
from rainband.tensors.buffers import BufferMean
from rainband.tensors.flat import Flat, bytes_of, tensor_of
from rainband.tensors.pushes import union_of_masks
from rainband.trainer.code.objective import check_weight
from rainband.trainer.device.device import Number
from rainband.trainer.device.flat import DeviceFlat
from rainband.trainer.group.mean import GroupMean, Listener
from rainband.trainer.link.collectives import Collectives
from rainband.trainer.link.crew import Dissolved
from rainband.trainer.link.results import Result
from rainband.trainer.link.session import Session
from rainband.trainer.model.replica import Replica
from rainband.trainer.modes.incoming import users_of
from rainband.trainer.modes.lease_push import LeasePush


class Share(NamedTuple):
    """What one process's batches have come to, besides their gradient."""

    results: list[Result]
    mask: bytes
    buffers: bytes
    needs_redoing: bool
    """What it gave during the backward pass has proved to be wrong."""


class GroupPush(LeasePush):
    """Whichever way a lease ends, every process takes part in its sum exactly once."""

    def __init__(self, plan: Plan, replica: Replica, collectives: Collectives) -> None:
        super().__init__(plan, replica)
        self.collectives, self._crew = collectives, collectives.crew
        self.shares: list[Share] = []
        """Of the latest sum, by process."""
        self._listener: Listener | None = None
        self._into: Flat | None = None
        """While this process owes its part in a sum."""
        self._is_for_all = False
        self._kept: tuple[DeviceFlat, int] | None = None

    def open(self, is_for_all: bool, into: Flat | None = None, to: Listener | None = None) -> None:
        """The mean is to go `into` that flat, or else into the one that is `kept`."""
        self._into, self._is_for_all, self._listener = into or self.kept(True), is_for_all, to
        self.begin(is_alone=False)

    def kept(self, is_to_be_written: bool = False) -> DeviceFlat:
        """Code that has kept a gradient keeps its memory too."""
        if self._kept is None or (is_to_be_written and users_of(self._kept[0]) > self._kept[1]):
            flat = DeviceFlat(self.replica.layout.whole, self.replica.device)
            _ = flat.pieces  # which count as users too
            self._kept = flat, users_of(flat)
        return self._kept[0]

    def expect_backward(
        self, session: Session, batch: int, weight: Number | None, is_final: bool
    ) -> None:
        is_too_late = self._mean.has_begun or self._crew.is_dissolved
        if is_too_late or weight is None or (self.results and not is_final):
            return
        share, total = self._adding(weight, is_last=True)
        if share and self._gradient.finish_early(self._mean.offer, is_final):
            self._gradient.share = share
            self._begin_mean(self._reader(total))

    def forget_backward(self) -> None:
        """Of a lease's only batch, whose pass has raised. What has left of it is summed again."""
        self._gradient.clear()
        self._gradient.reopened = True

    def add_up(self, is_void: bool = False) -> bool:
        """After this process's last batch. True if the listener has heard of the mean as it is.

        Each process then has the group's `results`, and its module the group's buffers.
        """
        crew, into, gradient = self._crew, self._into, self._gradient
        assert into is not None
        if is_void:
            self.results, self._weight = [], 0.0
        else:
            gradient.finish()
        weight = self._reader(self._weight)
        try:
            with crew.awaiting():
                is_heard = self._add_up_together(weight)
        except Dissolved:
            self.shares, is_heard = [self._share(needs_redoing=False)], False
            into.assign(gradient.flat) if weight() else into.raw.zero_()
        finally:
            self._into = None
        crew.note_sum()
        results = [result for share in self.shares for result in share.results]
        self.results = sorted(results, key=lambda result: result.batch)
        self._merge_buffers([each for each in self.shares if each.results])
        return is_heard

    @property
    def mask(self) -> bytes:
        """As in `Push`."""
        masks = [s.mask for s in self.shares if any(result.weight for result in s.results)]
        return union_of_masks(masks) if masks else bytes(len(self.replica.parameters))

    def close(self) -> None:
        if self._into is not None:
            self._gradient.expect_nothing()
            self.add_up(is_void=True)
        super().close()

    @cached_property
    def _mean(self) -> GroupMean:
        return GroupMean(self.collectives, self._gradient.flat)

    def _reader(self, weight: Number) -> Callable[[], float]:
        read = self.replica.device.fetch([weight])
        return lambda: check_weight(read()[0])

    def _begin_mean(self, weight: Callable[[], float]) -> None:
        assert self._into is not None
        self._mean.begin(weight, self._into, self._is_for_all, self._listener)

    def _add_up_together(self, weight: Callable[[], float]) -> bool:
        mean, was_early = self._mean, self._mean.has_begun
        if not was_early:
            if self._crew.is_dissolved:  # the collectives' thread may be stuck for good
                raise Dissolved
            self._begin_mean(weight)
        mean.finish()
        is_wrong = was_early and (self._gradient.reopened or mean.weight != weight())
        self.shares = self._crew.exchange(self._share(is_wrong))
        if not any(share.needs_redoing for share in self.shares):
            return True
        self._listener = None
        self._begin_mean(weight)
        mean.finish()
        return False

    def _share(self, needs_redoing: bool) -> Share:
        own, buffers = self.results, self.replica.buffers
        numbers = iter(self.replica.device.fetch([n for r in own for n in (r.loss, r.weight)])())
        results = [
            Result(r.batch, next(numbers), next(numbers), r.rate, r.samples, r.scale) for r in own
        ]
        held = bytes(bytes_of(buffers.gather().raw)) if own and buffers.span.size else b""
        return Share(results, self._gradient.mask, held, needs_redoing)

    def _merge_buffers(self, shares: Sequence[Share]) -> None:
        if shares and (buffers := self.replica.buffers).span.size:
            mean = BufferMean(self._buffers)
            for share in shares:
                theirs = Flat(buffers.span, tensor_of(share.buffers).to(self._buffers.raw.device))
                mean.add(theirs, sum(result.samples for result in share.results))
            buffers.load(self._buffers)
