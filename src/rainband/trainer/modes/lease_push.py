"""One push for all of a lease, in a step that the workers take together."""

import math
import time
from collections.abc import Callable
from functools import partial

import torch

from rainband.job.plan import Plan
from rainband.tensors import wire
from rainband.tensors.amendments import Amendments, merge
from rainband.tensors.buffers import BufferMean
from rainband.trainer.code.objective import check_weight
from rainband.trainer.device.device import Number
from rainband.trainer.link.results import Result
from rainband.trainer.link.session import Session
from rainband.trainer.model.replica import Replica
from rainband.trainer.modes.gradient import Gradient
from rainband.trainer.modes.incoming import MeanOfBatches
from rainband.trainer.modes.pusher import Pusher
from rainband.v1 import shard_pb2 as pb


class LeasePush(Pusher):
    """It is the weighted mean of the lease's batches, each from the same buffers.

    The weight of a lease's only batch may stay on the device, since no arithmetic here needs it.
    """

    def __init__(self, plan: Plan, replica: Replica) -> None:
        super().__init__(replica)
        self._plan = plan
        self._gradient = Gradient(plan, replica)
        self._buffers = replica.buffers.new_flat()
        self._offer: tuple[pb.Offer, Callable[[], list[float]]] | None = None
        self._offered: Number = 0.0
        self._weight: Number = 0.0
        self._began = 0.0
        self._buffer_mean, self._latest = BufferMean(self._buffers), 0
        self._is_open = self._has_diverged = False
        self._amendments: list[tuple[Amendments, int]] = []

    def begin(self, is_alone: bool) -> None:
        """`is_alone`: no other worker has a part in the step, or will need its mean."""
        if not self.results:
            self._gradient.clear(stays=is_alone)
            self._amendments = []
            self._offer, self._weight, self._buffer_mean = None, 0.0, BufferMean(self._buffers)
            self._began, self._is_open = time.perf_counter(), True
            self.common_buffers.assign(self.replica.buffers.gather())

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
        if self.replica.buffers.span.size and not (is_last and len(self.results) == 1):
            self._buffer_mean.add(self.replica.buffers.gather(), result.samples)
            self.replica.buffers.load(self._buffers if is_last else self.common_buffers)

    def finish(self, session: Session) -> pb.Push:
        """After the last batch."""
        results = self.results
        with session.stopwatch.timing("encoding"):
            if self._gradient.stays and self._plan.is_step([result.batch for result in results]):
                return self._finish_alone()
            push = self._send_gradient(session)
            if self._gradient.totals and not any(batch.weight for batch in push.batches):
                # Only now is it known to be a mean over nothing, which is usually NaN.
                session.uplink.withdraw()
                self.replica.clear_gradients()
                self._gradient.clear()
                self.results, self._offer = results, None
                push = self._send_gradient(session)
        return self.closed(push)

    def take_mean(self) -> MeanOfBatches:
        """Of the step that it has finished alone. One that is not finite leaves no trace."""
        gradients, self._gradient.totals = self._gradient.totals, {}
        if self._has_diverged:
            return MeanOfBatches({}, None, self._buffers, 0)
        return MeanOfBatches(gradients, merge(self._amendments), self._buffers, 1)

    def amend(self, amendments: Amendments) -> None:
        """What the latest batch has changed in the model."""
        if amendments:
            self._amendments.append((amendments, self._latest))

    def send_changes(self, session: Session, push: pb.Push) -> None:
        if self._amendments and not (push.diverged or push.is_alone):
            session.uplink.amend(merge(self._amendments), everywhere=False)

    def close(self) -> None:
        """Forgets the batches, and leaves the module's buffers as the step found them."""
        if self._is_open:
            self.results, self._is_open = [], False
            self._gradient.expect_nothing()
            self.replica.buffers.load(self.common_buffers)

    def _finish_alone(self) -> pb.Push:
        """For a step that has no other push. Its gradients stay where they are."""
        self._gradient.finish()
        self._buffers.assign(self.replica.buffers.gather())
        totals = list(self._gradient.totals.values())
        norms = [torch.stack(torch._foreach_norm(totals, 2)).double()] if totals else []
        push, _ = self.describe(wire.GRADIENT, [each.dot(each) for each in norms])
        if not any(batch.weight for batch in push.batches):
            self._gradient.totals, push.diverged, push.norm = {}, False, 0.0
        elif math.isinf(push.norm):  # as it is after an overflow too
            push.diverged = not all(total.isfinite().all() for total in totals)
        push.is_alone = True
        return self.closed(push)

    def closed(self, push: pb.Push) -> pb.Push:
        self.close()
        self._has_diverged = push.diverged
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
