"""Synchronous SGD with the optimizer on the workers: push a mean gradient, and get the step's.

The servers only sum. Every worker applies every step, also those in which it had no batch, and so
each holds a copy of the run's whole state.
"""

import math
from collections import deque
from collections.abc import Callable

from rainband.errors import StateError
from rainband.job.position import RunPosition
from rainband.rpc import decode
from rainband.tensors.amendments import Amendments
from rainband.trainer.device.device import Number
from rainband.trainer.link.paced import SessionLost
from rainband.trainer.link.results import Result
from rainband.trainer.link.session import SentTurn, Session
from rainband.trainer.model.checksum import start_checksum
from rainband.trainer.model.replica import Replica
from rainband.trainer.modes.exchange import Exchange, OnEvaluation, Outcome
from rainband.trainer.modes.incoming import IncomingGradient, MeanOfBatches
from rainband.trainer.modes.lease_push import LeasePush
from rainband.trainer.optim.stepper import Stepper
from rainband.trainer.state import RunState
from rainband.v1 import shard_pb2 as pb


class SummingExchange(Exchange):
    def __init__(
        self, push: LeasePush, replica: Replica, stepper: Stepper, state: RunState
    ) -> None:
        self._replica, self._stepper, self._state = replica, stepper, state
        self._push, self._incoming = push, IncomingGradient(replica)
        self._batch, self._unsent = 0, pb.Push()
        self._effects: dict[int, bytes] = {}
        self._sealed: deque[pb.SealedStep] = deque()
        """Those that are yet to be applied here. The lease is for after them."""
        self._applying: pb.SealedStep | None = None
        self._told: RunPosition | None = None
        """The run's position after those. None unless shard 0 has accepted our state."""
        self._is_next_shared = False
        """As far as the lease shows, the step after those will have a mean on the servers."""
        self._checksum: Callable[[], pb.Checksum] | None = None
        self._loop_steps = self._is_in_step = False
        self._sends_early, self._is_spoilt = True, False
        """A push is spoilt once it holds part of a backward pass that raised."""

    def start_afresh(self) -> None:
        self._push.close()
        self._sealed.clear()
        self._told, self._is_spoilt = None, False

    def hello(self) -> pb.Hello:
        points = map(decode.encode_point, self._state.points)
        return pb.Hello(position_json=self._state.position_json, points=points)

    def describe_state(self) -> pb.WorkerState:
        return pb.WorkerState(
            position_json=self._state.position_json,
            checksum=self._checksum() if self._checksum else None,
            in_step=self._is_in_step and self._loop_steps,
        )

    @property
    def holds_trained_state(self) -> bool:
        return self._state.step > 0

    def ask(self, session: Session, turn: pb.Turn) -> SentTurn:
        return session.send_turn(turn)

    def finish(self, session: Session, sent: SentTurn) -> pb.Reply:
        reply = session.finish_turn(sent)
        task, position = reply.work.WhichOneof("task"), reply.catch_up.position_json
        self._sealed = deque(reply.catch_up.steps)
        self._told = RunPosition.from_json(position) if position else None
        self._is_next_shared = task in ("train", None) and not reply.work.train.is_alone
        if task == "load":
            self._checksum = None
        self._ask_for_mean(session)
        return reply

    def catch_up(self, session: Session, on_evaluation: OnEvaluation) -> None:
        told = RunPosition.from_json(self._sealed[0].position_json) if self._sealed else self._told
        if told:
            self._state.observe(told, on_evaluation)

    @property
    def has_sealed_step(self) -> bool:
        return bool(self._sealed)

    def leave_steps_to_loop(self) -> None:
        self._loop_steps = True

    def begin_step(self, lease: pb.Work.Train) -> tuple[int, int]:
        self._is_in_step = True
        return self._state.step, self._state.rate_drops

    def begin_batch(self, session: Session, batch: int, lease: pb.Work.Train) -> None:
        self._batch = batch
        self._push.begin(lease.is_alone)

    def expect_backward(self, session: Session, weight: Number | None, is_final: bool) -> None:
        if self._sends_early:
            self._push.expect_backward(session, self._batch, weight, is_final)

    def give_up_backward(self) -> None:
        self._is_spoilt |= self._push.give_up_backward()
        self._sends_early &= not self._is_spoilt  # so that the second try gets through

    def absorb(self, session: Session, result: Result, is_last: bool) -> None:
        try:
            self._push.absorb(result, is_last)
            if self._is_spoilt:  # the lease is then handed out again
                raise SessionLost(StateError("part of a failed backward pass has been sent"))
            if is_last:
                self._unsent = self._push.finish(session)
        finally:
            self._replica.clear_gradients()

    def amend(self, amendments: Amendments) -> None:
        self._push.amend(amendments)

    def add_effects(self, batch: int, effects: bytes) -> None:
        self._effects[batch] = effects

    @property
    def has_results(self) -> bool:
        return bool(self._push.results)

    def hand_in(self, session: Session, turn: pb.Turn) -> SentTurn:
        turn.push.CopyFrom(self._unsent)
        for result in turn.push.batches:
            result.effects = self._effects.pop(result.batch, b"")
        turn.push.groups_json = self._stepper.changed_values()
        self._push.send_changes(session, turn.push)
        return session.send_turn(turn)

    def await_outcome(self, session: Session | None) -> Outcome | None:
        if not (session and self._sealed):
            return None
        with session.stopwatch.timing("network"):
            # One that was asked for before the step proved to be ours alone is empty.
            buffers_share = session.means.finish() if session.means.is_waiting else None
        step = self._applying = self._sealed.popleft()
        mean = self._take_mean(step, buffers_share)
        mean.put_on(self._replica, step.has_gradient)
        loss = step.point.values.get("loss", math.nan)
        return Outcome(loss, step.has_gradient, mean.amendments, step.groups_json, step.effects)

    def end_step(self, session: Session | None, is_whole: bool) -> None:
        step, replica, self._is_in_step = self._applying, self._replica, False
        assert step is not None
        self._incoming.take_back()
        point = decode.point(step.point) if step.HasField("point") else None
        self._state.advance(RunPosition.from_json(step.position_json), point)
        # One that is catching up will have moved on before anyone sees it, and the code after a
        # loop need not do the same on every worker.
        is_voted = is_whole and self._has_company(step) and not self._sealed
        self._checksum = start_checksum(replica.parameters, replica.device) if is_voted else None
        if session:
            self._ask_for_mean(session)

    def abandon_step(self, session: Session | None) -> None:
        self._is_in_step = False
        self._push.close()
        if session:
            session.uplink.withdraw()

    def send_final_changes(self, session: Session, turn: pb.Turn) -> SentTurn:
        """They stay in this worker's model, which shard 0 compares with the others'."""
        turn.final_changes.digest = self._state.digest()
        return session.send_turn(turn)

    def _take_mean(self, step: pb.SealedStep, buffers_share: float | None) -> MeanOfBatches:
        if step.is_alone:
            return self._push.take_mean()
        if buffers_share is None:
            raise SessionLost(StateError("the servers no longer have the next step's mean"))
        return self._incoming.take_mean(step.mask, buffers_share)

    def _has_company(self, step: pb.SealedStep) -> bool:
        """Whether another process has taken it, whose weights can be compared with ours."""
        return not step.is_alone

    def _ask_for_mean(self, session: Session) -> None:
        """Of the next step to be applied, so that it can arrive while the pushes still leave."""
        is_shared = not self._sealed[0].is_alone if self._sealed else self._is_next_shared
        if self._told and is_shared and not session.means.is_waiting:
            session.means.request(self._state.step, self._incoming.destination)
