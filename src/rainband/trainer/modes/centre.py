"""What the modes have in common in which the servers hold the model, as the centre.

A worker's step is then one batch of its own, and it needs nothing but its lease and a pull.
"""

import json
import math
from collections.abc import Sequence
from functools import partial
from typing import Protocol

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rainband.job.plan import Plan
from rainband.tensors import wire
from rainband.tensors.amendments import Amendments
from rainband.tensors.codecs import pull_codec
from rainband.tensors.flat import bytes_of, tensor_of
from rainband.tensors.optimizers import GroupValues
from rainband.trainer.device.device import Number
from rainband.trainer.device.flat import DeviceFlat
from rainband.trainer.link.downlink import Destination
from rainband.trainer.link.results import Result
from rainband.trainer.link.session import SentTurn, Session
from rainband.trainer.link.uplink import Difference
from rainband.trainer.model.replica import Replica
from rainband.trainer.modes.edited import EditedWeights
from rainband.trainer.modes.exchange import Exchange, OnEvaluation, Outcome
from rainband.trainer.modes.gradient import Gradient
from rainband.trainer.modes.optimizer_state import OptimizerState
from rainband.trainer.modes.pusher import Pusher
from rainband.trainer.optim.stepper import Stepper
from rainband.trainer.placement import check_no_step_hooks
from rainband.v1 import shard_pb2 as pb


class CentreExchange(Pusher, Exchange):
    def __init__(
        self, plan: Plan, replica: Replica, stepper: Stepper, centre: DeviceFlat | None
    ) -> None:
        """Pulled weights go to `centre`, or else straight into the model."""
        super().__init__(replica)
        self._plan, self.stepper, self.centre = plan, stepper, centre or replica.weights
        self.destination = Destination(
            {wire.WEIGHTS: self.centre, wire.BUFFERS: self.common_buffers}, replica.new_flat
        )
        self.amendments: Amendments | None = None
        """For the next push."""
        self._served, self._has_pulled = Amendments(), False

    def start_afresh(self) -> None:
        self.results, self.amendments = [], None
        self._served, self._has_pulled = Amendments(), False
        self.destination.blobs.clear()

    def ask(self, session: Session, turn: pb.Turn) -> SentTurn:
        return session.send_turn(turn, self.destination)

    def finish(self, session: Session, sent: SentTurn) -> pb.Reply:
        reply = session.finish_turn(sent)
        if sent.into:
            self._become_centre()
        return reply

    def take_served(self) -> Amendments | None:
        has_pulled, self._has_pulled = self._has_pulled, False
        return self._served if has_pulled else None

    def catch_up(self, session: Session, on_evaluation: OnEvaluation) -> None:
        for point in session.new_evaluations():
            on_evaluation(dict(point.values), point.step)

    def begin_step(self, lease: pb.Work.Train) -> tuple[int, int]:
        return self._plan.step_of(lease.batches[0]), lease.rate_drops

    def absorb(self, session: Session, result: Result, is_last: bool) -> None:
        self.results.append(result)

    def amend(self, amendments: Amendments) -> None:
        self.amendments = amendments

    @property
    def has_results(self) -> bool:
        return bool(self.results)

    @property
    def has_unsent(self) -> bool:
        return bool(self.results)

    def send(
        self,
        session: Session,
        part: str,
        flat: DeviceFlat,
        source: Difference | None = None,
        fragments: Sequence[int] = (),
    ) -> pb.Push:
        amendments, self.amendments = self.amendments, None
        push = super().send(session, part, flat, source, fragments)
        if amendments is not None and not push.diverged:
            if state := self.replica.kept.encode():
                amendments.untrained[wire.KEPT] = tensor_of(state)
            session.uplink.amend(amendments)
        return push

    def send_final_changes(self, session: Session, turn: pb.Turn) -> SentTurn:
        amendments, self.amendments = self.amendments, None
        turn.final_changes.SetInParent()
        if amendments:
            session.uplink.amend(amendments)
            turn.final_changes.push.SetInParent()
        return session.send_turn(turn)

    def pull_result(self, session: Session) -> bool:
        session.pulls_exactly = True
        session.forget_weights()
        self.pull(session)
        tables = self.replica.tables
        return all(map(tables.pull_whole, range(len(tables.parameters))))

    def pull(self, session: Session) -> None:
        """Makes the replica equal to the centre."""
        session.turn(pb.Turn(), self.destination)
        self._become_centre()

    def _become_centre(self) -> None:
        self.replica.weights.assign(self.centre)
        self.replica.buffers.load(self.common_buffers)
        if (served := self.destination.take_amendments()) is not None:
            self._served = served
        self._has_pulled = True


class GradientExchange(CentreExchange):
    """Pushes gradients, for the optimizer on the servers."""

    def __init__(self, plan: Plan, replica: Replica, stepper: Stepper) -> None:
        # A compressed pull adds to the last one, which must have been kept as it came.
        centre = replica.new_flat() if pull_codec(plan.spec) else None
        super().__init__(plan, replica, stepper, centre)
        self.gradient = Gradient(plan, replica)

    def leave_steps_to_loop(self) -> None:
        raise AssertionError("the servers take this run's steps")

    def begin_batch(self, session: Session, batch: int, lease: pb.Work.Train) -> None:
        if not self.results:
            self.gradient.clear()
            self.replica.tables.clear()

    def expect_backward(self, session: Session, weight: Number | None, is_final: bool) -> None:
        if session.uplink.has_sent(wire.GRADIENT):
            offer = partial(session.uplink.offer, wire.GRADIENT, self.gradient.flat)
            self.gradient.finish_early(offer, is_final)

    def absorb(self, session: Session, result: Result, is_last: bool) -> None:
        check_no_step_hooks(self.stepper.solver)
        super().absorb(session, result, is_last)

    def await_outcome(self, session: Session | None) -> Outcome:
        return Outcome(has_gradient=False)

    def abandon_step(self, session: Session | None) -> None:
        self.gradient.expect_nothing()
        if session:
            session.uplink.withdraw()

    def send_gradient(self, session: Session, values: list[GroupValues]) -> pb.Push:
        with session.stopwatch.timing("encoding"):
            tables = self.replica.tables
            self.gradient.finish()
            tables.collect()
            if self.gradient.reopened:
                session.uplink.withdraw()
            push = self.send(session, wire.GRADIENT, self.gradient.flat)
            if tables.parameters and not push.diverged:
                for shard, rows in enumerate(tables.encode(len(session.streams.main))):
                    session.uplink.send_blob(wire.ROWS, shard, rows)
        push.mask, push.groups_json = self.gradient.mask, json.dumps(values)
        return push


class Team(Protocol):
    """The processes of a group that is one replica."""

    has_new_weights: bool
    """To be set when anything but a step changes them."""
    is_dealt: bool

    def deal(self, batch: int, lease: pb.Work.Train, revision: int) -> None:
        """Takes the other processes' batches out of the lease. `revision` rises whenever the
        optimizer or the untrained tensors have been given another state."""

    def expect_backward(self, session: Session, weight: Number | None, is_final: bool) -> None: ...

    def give_up_backward(self) -> None: ...

    def absorb(self, result: Result) -> list[Result]:
        """Puts the mean of all their gradients on the parameters, and gives all their results."""

    def abandon(self) -> None: ...


class ReplicaExchange(CentreExchange):
    """Trains the replica with an optimizer of its own.

    Of what a loop keeps, optimizers are treated as the mode treats the run's own, and schedulers
    follow the run's step. The rest goes with each push, for the workers that join.
    """

    def __init__(
        self, plan: Plan, replica: Replica, stepper: Stepper, centre: DeviceFlat | None
    ) -> None:
        super().__init__(plan, replica, stepper, centre)
        self.optimizer_state = OptimizerState(replica, stepper, self.destination)
        self._kept_at_first: bytes | None = None
        self._is_joining = self._awaits_optimizer = False
        self.team: Team | None = None
        self.edited: EditedWeights | None = None
        """If an outer step follows."""
        self._pulls = 0
        self._latest: list[Result] = []
        """The batches of the latest step: one, unless there is a team."""

    def start_afresh(self) -> None:
        super().start_afresh()
        if self._kept_at_first is None:
            self._kept_at_first = self.replica.kept.encode()
        self.destination.kept, self._is_joining = None, True
        if self.team:
            self.team.abandon()

    def finish(self, session: Session, sent: SentTurn) -> pb.Reply:
        reply = super().finish(session, sent)
        if self._is_joining:
            served, self._is_joining = self.destination.kept, False
            first = self._kept_at_first or b""
            self.replica.kept.decode(first if served is None else bytes(bytes_of(served)))
        return reply

    def leave_steps_to_loop(self) -> None:
        kept = self.replica.kept
        optimizers = list(kept.remove(Optimizer).values())
        self.stepper.leave_replica_to_loop(optimizers, kept.remove(LRScheduler))
        self.optimizer_state = OptimizerState(self.replica, self.stepper, self.destination)

    def begin_batch(self, session: Session, batch: int, lease: pb.Work.Train) -> None:
        if self.team:
            self.team.deal(batch, lease, self.optimizer_state.revision + self._pulls)

    def expect_backward(self, session: Session, weight: Number | None, is_final: bool) -> None:
        if self.team:
            self.team.expect_backward(session, weight, is_final)

    @property
    def expects_each_backward(self) -> bool:
        return self.team is not None

    def give_up_backward(self) -> None:
        if self.team:
            self.team.give_up_backward()

    def absorb(self, session: Session, result: Result, is_last: bool) -> None:
        self._latest = self.team.absorb(result) if self.team else [result]
        self.results += self._latest
        self._awaits_optimizer = True

    @property
    def is_dealt(self) -> bool:
        return bool(self.team and self.team.is_dealt)

    def await_outcome(self, session: Session | None) -> Outcome:
        if len(self._latest) == 1:
            return Outcome(self._latest[0].loss)
        weighted = [(float(r.loss), float(r.weight)) for r in self._latest if r.weight]
        total = sum(weight for _, weight in weighted)
        return Outcome(
            sum(loss * weight for loss, weight in weighted) / total if total else math.nan
        )

    def end_step(self, session: Session | None, is_whole: bool) -> None:
        self._awaits_optimizer = False

    def abandon_step(self, session: Session | None) -> None:
        if self.team:
            self.team.abandon()
        if self._awaits_optimizer:
            self._awaits_optimizer = False
            del self.results[len(self.results) - len(self._latest) :]

    def _become_centre(self) -> None:
        super()._become_centre()
        self._pulls += 1
        if self.edited:
            self.edited.rebase()

    def _note_new_weights(self) -> None:
        if self.team:
            self.team.has_new_weights = True
