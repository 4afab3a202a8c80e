"""Synchronous SGD with the optimizer on the workers: push a mean gradient, and get the step's."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from rainband.job.plan import Plan
from rainband.tensors import wire
from rainband.tensors.amendments import Amendments, merge
from rainband.tensors.flat import Flat, blend
from rainband.trainer.code.objective import check_weight
from rainband.trainer.device.device import Number
from rainband.trainer.device.flat import DeviceFlat
from rainband.trainer.link.downlink import Destination
from rainband.trainer.link.results import Result
from rainband.trainer.link.session import Session
from rainband.trainer.model.replica import Replica
from rainband.trainer.modes.exchange import Pusher
from rainband.trainer.modes.gradient import Gradient
from rainband.v1 import shard_pb2 as pb


@dataclass(frozen=True)
class Outcome:
    """All that a step's batches have come to."""

    gradients: Mapping[int, Tensor]
    """By parameter."""
    amendments: Amendments | None
    buffers: Flat
    buffers_share: float
    """Of the step's samples, in the batches that changed them."""


class StepPush(Pusher):
    """One push for all of a lease: the weighted mean of its batches, each from the same buffers.

    The weight of a lease's only batch may stay on the device, since no arithmetic here needs it.
    """

    def __init__(self, plan: Plan, replica: Replica) -> None:
        super().__init__(replica)
        self._plan = plan
        self._gradient = Gradient(replica)
        self._buffers = DeviceFlat(replica.buffer_span, replica.device)
        self._offer: tuple[pb.Offer, Callable[[], list[float]]] | None = None
        self._offered: Number = 0.0
        self._weight: Number = 0.0
        self._began = 0.0
        self._samples = self._latest = 0
        self.is_open = False
        self._amendments: list[tuple[Amendments, int]] = []

    def begin(self, is_alone: bool) -> None:
        """`is_alone`: no other worker has a part in the step, or will need its mean."""
        if not self.results:
            self._gradient.clear(stays=is_alone)
            self._amendments = []
            self._offer, self._weight, self._samples = None, 0.0, 0
            self._began, self.is_open = time.perf_counter(), True
            self.replica.served_buffers.assign(self.replica.gather_buffers())

    def expect_backward(
        self, session: Session, batch: int, weight: Number | None, is_final: bool
    ) -> None:
        """Of the lease's last batch, whose gradients may then leave as they are finished."""
        gradient, uplink = self._gradient, session.uplink
        if gradient.stays or not uplink.has_sent(wire.GRADIENT) or (self.results and not is_final):
            return
        share, total = (1.0, None) if weight is None else self._adding(weight, is_last=True)
        offer = partial(uplink.offer, wire.GRADIENT, gradient.flat)
        if share and gradient.finish_early(offer, is_final):
            gradient.share = share
            if total is not None:
                self._announce(session, total, batch)

    def give_up_backward(self) -> bool:
        """True if some of that pass is in the push already."""
        self._gradient.expect_nothing()
        return self._gradient.has_finished_some

    def absorb(self, result: Result, is_last: bool) -> None:
        self._gradient.share, self._weight = self._adding(result.weight, is_last)
        self.results.append(result)
        self._latest = result.samples
        if not self._gradient.share:
            self.replica.clear_gradients()
        if not is_last:
            self._gradient.add()
        if self.replica.buffer_span.size and not (is_last and len(self.results) == 1):
            self._average_buffers(result.samples)
            self.replica.load_buffers(self._buffers if is_last else self.replica.served_buffers)

    def finish(self, session: Session) -> pb.Push:
        """After the last batch."""
        results = self.results
        with session.stopwatch.timing("encoding"):
            if self._gradient.stays and self._plan.is_step([result.batch for result in results]):
                return self.finish_alone()
            push = self._send_gradient(session)
            if self._gradient.totals and not any(batch.weight for batch in push.batches):
                # Only now is it known to be a mean over nothing, which is usually NaN.
                session.uplink.withdraw()
                self.replica.clear_gradients()
                self._gradient.clear()
                self.results, self._offer = results, None
                push = self._send_gradient(session)
        return self._closed(push)

    def finish_alone(self) -> pb.Push:
        """For a step that has no other push. Its gradients stay where they are."""
        self._gradient.finish()
        self._buffers.assign(self.replica.gather_buffers())
        totals = list(self._gradient.totals.values())
        norms = [torch.stack(torch._foreach_norm(totals, 2)).double()] if totals else []
        push, _ = self.describe(wire.GRADIENT, [each.dot(each) for each in norms])
        if not any(batch.weight for batch in push.batches):
            self._gradient.totals, push.diverged, push.norm = {}, False, 0.0
        elif math.isinf(push.norm):  # as it is after an overflow too
            push.diverged = not all(total.isfinite().all() for total in totals)
        push.is_alone = True
        return self._closed(push)

    def take_outcome(self) -> Outcome:
        """Of the step that it has finished alone."""
        gradients, self._gradient.totals = self._gradient.totals, {}
        return Outcome(gradients, merge(self._amendments), self._buffers, 1)

    def take_changes(self) -> None:
        """Once the user's code is through with it. Each batch begins with the run's own model."""
        if amendments := self.replica.changes.take_back(after_batch=True):
            self._amendments.append((amendments, self._latest))

    def send_changes(self, session: Session, push: pb.Push) -> None:
        if self._amendments and not (push.diverged or push.is_alone):
            session.uplink.amend(merge(self._amendments), everywhere=False)

    def close(self) -> None:
        """Forgets the batches, and leaves the module's buffers as the step found them."""
        if self.is_open:
            self.results, self.is_open = [], False
            self._gradient.expect_nothing()
            self.replica.load_buffers(self.replica.served_buffers)

    def _closed(self, push: pb.Push) -> pb.Push:
        self.close()
        push.mask, push.compute_seconds = self._gradient.mask, time.perf_counter() - self._began
        return push

    def _adding(self, weight: Number, is_last: bool) -> tuple[float, Number]:
        """The next batch's share of the weight so far, and that weight."""
        device = self.replica.device
        if is_last and not self.results and device.holds(weight):
            return 1.0, weight
        own, earlier = map(check_weight, device.fetch([weight, self._weight])())
        return own and own / (earlier + own), earlier + own

    def _send_gradient(self, session: Session) -> pb.Push:
        gradient, uplink, weight = self._gradient, session.uplink, self._weight
        if gradient.stays:
            gradient.move_out()
        gradient.finish()
        if gradient.reopened:
            uplink.withdraw()
        is_offered = weight is self._offered or (
            isinstance(weight, float)
            and isinstance(self._offered, float)
            and weight == self._offered
        )
        if gradient.reopened or not (self._offer and is_offered):
            self._announce(session, weight)
        push = self.send(session, wire.GRADIENT, gradient.flat)
        if self._offer and not push.diverged:
            uplink.announce(*self._offer, gradient.flat, is_whole=True)
        return push

    def _announce(self, session: Session, weight: Number, *more: int) -> None:
        batches = [*(result.batch for result in self.results), *more]
        offer = pb.Offer(step=self._plan.step_of(batches[0]), batches=batches)
        self._offer, self._offered = (offer, self.replica.device.fetch([weight])), weight
        session.uplink.announce(*self._offer, self._gradient.flat, is_whole=False)

    def _average_buffers(self, samples: int) -> None:
        own = self.replica.gather_buffers()
        if not self._samples:
            self._buffers.assign(own)
        self._samples += samples
        _blend(self._buffers, own, samples / self._samples)


class StepMean:
    """Where a step's mean lands. The parameters' gradients are views of it, as a rule."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._lends, self._has_lent, self.has_amended = True, False, False

    @cached_property
    def destination(self) -> Destination:
        """A worker that is always alone never needs one."""
        replica = self._replica
        gradient, buffers = replica.new_flat(), DeviceFlat(replica.buffer_span, replica.device)
        self._views = replica.views(gradient)
        if not replica.device.staged:
            _ = gradient.memory  # which then counts as a user too
        self._own_users = _users(gradient)
        return Destination({wire.GRADIENT: gradient, wire.BUFFERS: buffers})

    def outcome(self, mask: bytes, buffers_share: float) -> Outcome:
        """Once the servers have sent all of it."""
        into, self._has_lent = self.destination, self._lends
        gradients = {
            index: view.detach() if self._lends else view.clone()
            for index, view in enumerate(self._views)
            if not mask or mask[index]
        }
        return Outcome(gradients, into.take_amendments(), into.flat(wire.BUFFERS), buffers_share)

    def hand_out(self, outcome: Outcome, has_gradient: bool) -> None:
        replica = self._replica
        if outcome.amendments:
            replica.changes.apply(outcome.amendments)
            self.has_amended = True
        for index, gradient in outcome.gradients.items() if has_gradient else ():
            replica.parameters[index].grad = gradient
        if outcome.buffers_share == 1:
            replica.load_buffers(outcome.buffers)
        elif outcome.buffers_share:
            own = replica.gather_buffers()
            _blend(own, outcome.buffers, outcome.buffers_share)
            replica.load_buffers(own)

    def take_back(self) -> None:
        """Code that has kept a gradient keeps this memory too, and gets copies from then on."""
        self._replica.clear_gradients()
        has_lent, self._has_lent = self._has_lent, False
        if has_lent and _users(gradient := self.destination.flat(wire.GRADIENT)) > self._own_users:
            self._replica.disown(gradient)
            self._lends = False
            del self.destination


def _users(flat: Flat) -> int:
    return torch._C._storage_Use_Count(flat.raw.untyped_storage()._cdata)


def _blend(own: Flat, theirs: Flat, fraction: float) -> None:
    for mine, other in zip(own.regions, theirs.regions, strict=True):
        blend(mine, other, fraction)
