"""A group in a synchronous run. To the servers it is one worker with larger leases.

The head deals each lease out, pushes the mean of all the shares, and passes each sealed step on.
Every process applies every step, so each has the run's whole state.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from rainband.errors import ModelError, RainbandError, StateError
from rainband.job.plan import Plan
from rainband.job.position import RunPosition
from rainband.tensors import wire
from rainband.tensors.amendments import Amendments, merge
from rainband.tensors.flat import Flat, bytes_of, tensor_of
from rainband.trainer.device.flat import DeviceFlat
from rainband.trainer.group.follower import Head
from rainband.trainer.group.push import GroupPush
from rainband.trainer.link.collectives import Collectives
from rainband.trainer.link.crew import Order
from rainband.trainer.link.paced import SessionLost
from rainband.trainer.link.results import Result
from rainband.trainer.link.session import SentTurn, Session
from rainband.trainer.link.uplink import Uplink
from rainband.trainer.model.checksum import first_difference
from rainband.trainer.model.replica import Replica
from rainband.trainer.modes.incoming import MeanOfBatches
from rainband.trainer.modes.summing import SummingExchange
from rainband.trainer.optim.stepper import Stepper
from rainband.trainer.state import RunState
from rainband.v1 import shard_pb2 as pb


class _Rest(NamedTuple):
    """What a follower has only once its batches' last code has run."""

    amendments: list[tuple[int, bytes, int]]
    """Each with its batch, and that batch's samples."""
    effects: dict[int, bytes]
    checksum: bytes


class _Mean(NamedTuple):
    """Goes with a sealed step. The gradient itself is broadcast, unless all have it already."""

    parameters: list[int]
    is_broadcast: bool
    amendments: bytes
    buffers: bytes
    buffers_share: float


@dataclass
class _Offer:
    """Passes each parameter's mean on to the servers as soon as the group has it."""

    uplink: Uplink
    flat: DeviceFlat
    message: pb.Offer

    def begin(self, weight: float) -> None:
        self.uplink.announce(self.message, lambda: [weight], self.flat, is_whole=False)

    def offer(self, parameter: int) -> None:
        self.uplink.offer(wire.GRADIENT, self.flat, parameter)


class _Member(SummingExchange):
    def __init__(
        self,
        plan: Plan,
        replica: Replica,
        stepper: Stepper,
        state: RunState,
        collectives: Collectives,
    ) -> None:
        self._plan, self._collectives, self._crew = plan, collectives, collectives.crew
        self._group = GroupPush(plan, replica, collectives)
        super().__init__(self._group, replica, stepper, state)
        self._amendments: list[tuple[int, Amendments, int]] = []
        self._samples = 0

    def amend(self, amendments: Amendments) -> None:
        if amendments:
            self._amendments.append((self._batch, amendments, self._samples))

    def _absorb(self, result: Result, is_last: bool) -> bool:
        """As `GroupPush.add_up`, after the last."""
        self._samples = result.samples
        try:
            self._group.absorb(result, is_last)
            return is_last and self._group.add_up(is_void=self._is_spoilt)
        finally:
            self._replica.clear_gradients()

    def _has_company(self, step: pb.SealedStep) -> bool:
        return True

    def _own_checksum(self) -> bytes:
        return self._checksum().values if self._checksum else b""

    def _mean_in(self, flat: Flat, mean: _Mean) -> MeanOfBatches:
        views, buffers = self._replica.views(flat), self._replica.buffers
        held = Flat(buffers.span, tensor_of(mean.buffers).to(self._replica.device.torch))
        amendments = Amendments.decode(mean.amendments) if mean.amendments else None
        gradients = {index: views[index] for index in mean.parameters}
        return MeanOfBatches(gradients, amendments, held, mean.buffers_share)


class SummingHead(_Member):
    _offer: _Offer | None = None
    _is_dealt = _is_alone = False
    _alone: _Mean
    """Of the latest step that the group took alone."""

    def start_afresh(self) -> None:
        super().start_afresh()
        self._is_dealt = False

    def abandon_step(self, session: Session | None) -> None:
        super().abandon_step(session)
        self._is_dealt = False

    def begin_step(self, lease: pb.Work.Train) -> tuple[int, int]:
        """The followers begin it too, since a loop may have code ahead of its batches."""
        told = self._sealed[0].position_json if self._sealed else self._state.position_json
        for follower in self._followers():
            self._crew.answer(follower, Order(pb.Reply(catch_up=pb.CatchUp(position_json=told))))
        return super().begin_step(lease)

    def begin_batch(self, session: Session, batch: int, lease: pb.Work.Train) -> None:
        """At a lease's first batch, the followers' are taken out of it."""
        self._batch = batch
        if self._is_dealt:
            return
        self._is_dealt, self._is_alone, self._amendments = True, lease.is_alone, []
        batches, upcoming = [batch, *lease.batches], list(lease.upcoming)
        followers = self._followers()
        size = len(followers) + 1
        for follower in followers:
            own = slice(follower + 1, None, size)
            train = pb.Work.Train(batches=batches[own], upcoming=upcoming[own])
            self._crew.answer(follower, Order(pb.Reply(work=pb.Work(train=train)), lease.is_alone))
        lease.batches[:], lease.upcoming[:] = batches[size::size], upcoming[::size]
        self._offer = None
        if not lease.is_alone and session.uplink.has_sent(wire.GRADIENT):
            offer = pb.Offer(step=self._plan.step_of(batch), batches=batches)
            self._offer = _Offer(session.uplink, self._pushed, offer)
        self._group.open(lease.is_alone, None if lease.is_alone else self._pushed, self._offer)

    def absorb(self, session: Session, result: Result, is_last: bool) -> None:
        is_heard = self._absorb(result, is_last)
        if self._is_spoilt:  # the lease is then handed out again
            raise SessionLost(StateError("part of a failed backward pass has been sent"))
        if is_last and self._offer:
            batches = [each.batch for each in self._group.results]
            if not is_heard or batches != list(self._offer.message.batches):
                self._offer = None
                session.uplink.withdraw()

    @property
    def is_dealt(self) -> bool:
        return self._is_dealt

    def hand_in(self, session: Session, turn: pb.Turn) -> SentTurn:
        group, self._is_dealt = self._group, False
        amendments = self._take_the_rest()
        batches = [result.batch for result in group.results]
        with session.stopwatch.timing("encoding"):
            if self._is_alone and self._plan.is_step(batches):
                push = self._keep(amendments)
            else:
                push = self._send(session, batches, amendments)
        turn.push.CopyFrom(group.closed(push))
        turn.push.mask, turn.push.groups_json = group.mask, self._stepper.changed_values()
        for result in turn.push.batches:
            result.effects = self._effects.pop(result.batch, b"")
        return session.send_turn(turn)

    @cached_property
    def _pushed(self) -> DeviceFlat:
        return self._replica.new_flat()

    def _followers(self) -> list[int]:
        followers = self._crew.idle()
        for follower, turn in self._crew.turns().items():
            if _frontier(turn.state.position_json) != self._state.position.frontier:
                raise RainbandError(f"process {follower + 1} of the group has missed a step")
        return followers

    def _take_the_rest(self) -> Amendments:
        rests: list[_Rest] | None = self._crew.gather() if self._group.shares[1:] else []
        if rests is None:
            raise SessionLost(StateError("a process of the group has left its batches"))
        self._compare([rest.checksum for rest in rests])
        for rest in rests:
            self._effects |= rest.effects
            self._amendments += [(b, Amendments.decode(data), n) for b, data, n in rest.amendments]
        ordered = sorted(self._amendments, key=lambda each: each[0])
        return merge([(amendments, samples) for _, amendments, samples in ordered])

    def _compare(self, checksums: list[bytes]) -> None:
        """Shard 0 compares only the head's weights with other workers'. If nobody is there to bear
        them out, the run cannot go on. Otherwise it goes on without this group."""
        own, sizes = self._own_checksum(), [each.numel() for each in self._replica.parameters]
        tensors = (first_difference(own, each, sizes) for each in checksums)
        if odd := {n: tensor for n, tensor in enumerate(tensors, 1) if tensor is not None}:
            number, tensor = next(iter(odd.items()))
            has_no_witness = self._is_alone and len(odd) == len(checksums)
            raise (ModelError if has_no_witness else RainbandError)(
                f"process {number} of the group has another "
                f"{self._replica.layout.tensors[tensor].name} than its first after step "
                f"{self._state.step:,}; change the weights alike on every process, and not only "
                "on the lead"
            )

    def _send(self, session: Session, batches: list[int], amendments: Amendments) -> pb.Push:
        group, uplink, flat = self._group, session.uplink, self._pushed
        if self._is_alone:  # it has come to less than the whole step
            flat.assign(group.kept())
        offer = pb.Offer(step=self._plan.step_of(batches[0]), batches=batches)
        weight = [sum(float(result.weight) for result in group.results)]
        if self._offer is None:
            uplink.announce(offer, lambda: weight, flat, is_whole=False)
        push = group.send(session, wire.GRADIENT, flat)
        if not push.diverged:
            uplink.announce(offer, lambda: weight, flat, is_whole=True)
            uplink.amend(amendments, everywhere=False)
        return push

    def _keep(self, amendments: Amendments) -> pb.Push:
        """The servers get no tensor of a step that has no other push."""
        group, replica = self._group, self._replica
        squares = list(map(replica.device.kernels.squared_norm, group.kept().regions))
        push, _ = group.describe(wire.GRADIENT, squares)
        push.is_alone, mask = True, group.mask
        present = [index for index in range(len(replica.parameters)) if not mask or mask[index]]
        buffers = bytes(bytes_of(replica.buffers.gather().raw))
        changes = amendments.encode() if amendments else b""
        self._alone = _Mean(present, False, changes, buffers, 1)
        if push.diverged:  # it leaves no trace
            self._alone = _Mean([], False, b"", buffers, 0)
        return push

    def _take_mean(self, step: pb.SealedStep, buffers_share: float | None) -> MeanOfBatches:
        if step.is_alone:
            word, flat = self._alone, self._group.kept()
            mean = self._mean_in(flat, word)
        else:
            mean = super()._take_mean(step, buffers_share)
            flat, buffers = self._incoming.destination.flat(wire.GRADIENT), mean.buffers.raw
            changes = mean.amendments.encode() if mean.amendments else b""
            present, held = list(mean.gradients), bytes(bytes_of(buffers))
            word = _Mean(present, step.has_gradient, changes, held, mean.buffers_share)
        reply = pb.Reply(catch_up=pb.CatchUp(steps=[step], position_json=step.position_json))
        for follower in self._followers():
            self._crew.answer(follower, Order(reply, word))
        if word.is_broadcast:
            self._collectives.share(flat.raw)
        return mean


class SummingFollower(_Member):
    _word: _Mean
    _may_begin = False

    @property
    def has_sealed_step(self) -> bool:
        """Or has been told to begin the next, which it also does without a lease."""
        return self._may_begin or super().has_sealed_step

    def begin_step(self, lease: pb.Work.Train) -> tuple[int, int]:
        self._may_begin = False
        return super().begin_step(lease)

    def describe_state(self) -> pb.WorkerState:
        """Its checksum goes with its batches, when the device has long been through with it."""
        return pb.WorkerState(position_json=self._state.position_json)

    def finish(self, session: Session, sent: SentTurn) -> pb.Reply:
        reply, head = super().finish(session, sent), session.shard_0
        assert isinstance(head, Head)
        if reply.catch_up.steps:
            self._word = head.detail
        elif reply.work.HasField("train"):
            self._amendments = []
            self._group.open(is_for_all=head.detail)
            if not reply.work.train.batches:
                self._group.add_up(is_void=True)
                self._send_the_rest()
        elif not reply.HasField("work"):
            self._may_begin = not self._is_in_step  # the head may have had to begin it again
        return reply

    def begin_batch(self, session: Session, batch: int, lease: pb.Work.Train) -> None:
        self._batch = batch

    def absorb(self, session: Session, result: Result, is_last: bool) -> None:
        self._absorb(result, is_last)

    def hand_in(self, session: Session, turn: pb.Turn) -> SentTurn:
        self._send_the_rest()
        return session.send_turn(turn)

    def _send_the_rest(self) -> None:
        own = [] if self._is_spoilt else self._amendments
        amendments = [(batch, each.encode(), samples) for batch, each, samples in own]
        self._crew.send(_Rest(amendments, self._effects, self._own_checksum()))
        self._effects, self._is_spoilt = {}, False
        self._group.close()

    def _take_mean(self, step: pb.SealedStep, buffers_share: float | None) -> MeanOfBatches:
        flat = self._group.kept(is_to_be_written=self._word.is_broadcast)
        if self._word.is_broadcast:
            self._collectives.share(flat.raw)
        return self._mean_in(flat, self._word)

    def _ask_for_mean(self, session: Session) -> None:
        return


def _frontier(position_json: str) -> int | None:
    return RunPosition.from_json(position_json).frontier if position_json else None
