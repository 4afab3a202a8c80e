"""Synchronous SGD with the optimizer on the workers: push a mean gradient, and get the step's."""

import time
from functools import partial

import torch

from rainband.job.plan import Plan
from rainband.tensors import wire
from rainband.tensors.amendments import Amendments, merge
from rainband.tensors.flat import Flat, blend
from rainband.v1 import shard_pb2 as pb
from rainband_worker.device.flat import DeviceFlat
from rainband_worker.link.downlink import Destination
from rainband_worker.link.results import Number, Result
from rainband_worker.link.session import Session
from rainband_worker.model.objective import check_weight
from rainband_worker.modes.exchange import Pusher
from rainband_worker.modes.gradient import Gradient
from rainband_worker.modes.replica import Replica


class StepPush(Pusher):
    """One push for all of a lease: the weighted mean of its batches, each from the same buffers."""

    def __init__(self, plan: Plan, replica: Replica) -> None:
        super().__init__(replica)
        self._plan = plan
        self._gradient = Gradient(replica)
        self._buffers = DeviceFlat(replica.buffer_span, replica.device)
        self._offer: pb.Offer | None = None
        self._weight = self._began = 0.0
        self._samples = self._latest = 0
        self.is_open = False
        self._amendments: list[tuple[Amendments, int]] = []

    def begin(self) -> None:
        if not self.results:
            self._gradient.clear()
            self._amendments = []
            self._offer, self._weight, self._samples = None, 0.0, 0
            self._began, self.is_open = time.perf_counter(), True
            self.replica.served_buffers.assign(self.replica.gather_buffers())

    def expect_backward(self, session: Session, batch: int, weight: Number) -> None:
        """Of the lease's last batch, whose gradients may then leave as they are finished."""
        if session.uplink.has_sent(wire.GRADIENT) and (weight := check_weight(float(weight))):
            self._gradient.share = weight / (self._weight + weight)
            self._announce(session, self._weight + weight, batch)
            offer = partial(session.uplink.offer, wire.GRADIENT, self._gradient.flat)
            self._gradient.finish_early(offer)

    def absorb(self, result: Result, is_last: bool) -> None:
        self.results.append(result)
        self._latest = result.samples
        weight = check_weight(float(result.weight))
        self._weight += weight
        self._gradient.share = weight and weight / self._weight
        if not weight:
            self.replica.clear_gradients()
        if not is_last:
            self._gradient.add()
        if self.replica.buffer_span.size and not (is_last and len(self.results) == 1):
            self._average_buffers(result.samples)
            self.replica.load_buffers(self._buffers if is_last else self.replica.served_buffers)

    def finish(self, session: Session) -> pb.Push:
        """After the last batch."""
        with session.stopwatch.timing("encoding"):
            mask = self._gradient.finish()
            if self._gradient.reopened:
                session.uplink.withdraw()
            if self._gradient.reopened or self._offer is None:
                self._announce(session, self._weight)
            push = self.send(session, wire.GRADIENT, self._gradient.flat)
            if self._offer and not push.diverged:
                session.uplink.announce(self._offer, self._gradient.flat, is_whole=True)
            self.close()
        push.mask, push.compute_seconds = mask, time.perf_counter() - self._began
        return push

    def finish_alone(self, into: Destination) -> tuple[bytes, bool]:
        """For a step that has no other push. Gives the mask, and whether the mean is finite."""
        mask, flat = self._gradient.finish(), self._gradient.flat
        into.flat(wire.GRADIENT).assign(flat)
        into.flat(wire.BUFFERS).assign(self.replica.gather_buffers())
        self.close()
        return mask, all(region.isfinite().all() for region in flat.regions)

    @property
    def changes(self) -> Amendments:
        return merge(self._amendments)

    def take_changes(self) -> None:
        """Once the user's code is through with it. Each batch begins with the run's own model."""
        if amendments := self.replica.changes.take_back(after_batch=True):
            self._amendments.append((amendments, self._latest))

    def send_changes(self, session: Session, push: pb.Push) -> None:
        if self._amendments and not push.diverged:
            session.uplink.amend(self.changes, everywhere=False)

    def close(self) -> None:
        """Forgets the batches, and leaves the module's buffers as the step found them."""
        if self.is_open:
            self.results, self.is_open = [], False
            self.replica.load_buffers(self.replica.served_buffers)

    def _announce(self, session: Session, weight: float, *more: int) -> None:
        batches = [*(result.batch for result in self.results), *more]
        self._offer = pb.Offer(step=self._plan.step_of(batches[0]), batches=batches, weight=weight)
        session.uplink.announce(self._offer, self._gradient.flat, is_whole=False)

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
        self._lends, self.has_amended = True, False
        self._allocate()

    def hand_out(self, step: pb.Step, buffers_share: float) -> None:
        replica = self._replica
        if amendments := self.destination.take_amendments():
            replica.changes.apply(amendments)
            self.has_amended = True
        if step.has_gradient:
            for index, (parameter, view) in enumerate(
                zip(replica.parameters, self._views, strict=True)
            ):
                if not step.mask or step.mask[index]:
                    parameter.grad = view.detach() if self._lends else view.clone()
        if buffers_share == 1:
            replica.load_buffers(self.destination.flat(wire.BUFFERS))
        elif buffers_share:
            own = replica.gather_buffers()
            _blend(own, self.destination.flat(wire.BUFFERS), buffers_share)
            replica.load_buffers(own)

    def take_back(self) -> None:
        """Code that has kept a gradient keeps this memory too, and gets copies from then on."""
        self._replica.clear_gradients()
        if self._lends and self._users() > self._own_users:
            self._replica.disown(self.destination.flat(wire.GRADIENT))
            self._lends = False
            self._allocate()

    def _allocate(self) -> None:
        replica = self._replica
        gradient, buffers = replica.new_flat(), DeviceFlat(replica.buffer_span, replica.device)
        self.destination = Destination({wire.GRADIENT: gradient, wire.BUFFERS: buffers})
        self._views = replica.views(gradient)
        _ = gradient.memory  # which counts as a user too
        self._own_users = self._users()

    def _users(self) -> int:
        storage = self.destination.flat(wire.GRADIENT).raw.untyped_storage()
        return torch._C._storage_Use_Count(storage._cdata)


def _blend(own: Flat, theirs: Flat, fraction: float) -> None:
    for mine, other in zip(own.regions, theirs.regions, strict=True):
        blend(mine, other, fraction)
