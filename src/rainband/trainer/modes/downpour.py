"""DOWNPOUR: push every `n_push` batches and fetch every `n_fetch`, without waiting for anyone.

Dean et al., "Large Scale Distributed Deep Networks", 2012.
"""

from rainband.job.plan import Plan
from rainband.spec import Downpour
from rainband.tensors.optimizers import GroupValues
from rainband.trainer.device.device import Number
from rainband.trainer.link.results import Result
from rainband.trainer.link.session import SentTurn, Session
from rainband.trainer.model.replica import Replica
from rainband.trainer.modes.centre import GradientExchange
from rainband.trainer.modes.damping import Damping
from rainband.trainer.optim.clipping import clip, clips
from rainband.trainer.optim.stepper import Stepper
from rainband.v1 import shard_pb2 as pb


class DownpourExchange(GradientExchange):
    def __init__(self, mode: Downpour, plan: Plan, replica: Replica, stepper: Stepper) -> None:
        super().__init__(plan, replica, stepper)
        self._n_fetch, self._settings = mode.n_fetch, plan.spec.solver
        self._damping = None
        if mode.damping == "auto" and plan.spec.workers > 1:
            self._damping = Damping(plan, replica, stepper.solver)
            self.gradient.momentum = self._damping.momentum
        self._since_fetch = 0
        self._oldest_version = self._batch = 0

    def start_afresh(self) -> None:
        super().start_afresh()
        if self._damping:
            self._damping.reset()

    def begin_batch(self, session: Session, batch: int, lease: pb.Work.Train) -> None:
        if not self.results:
            self._oldest_version = session.version
        self._batch = batch
        super().begin_batch(session, batch, lease)

    def expect_backward(self, session: Session, weight: Number | None, is_final: bool) -> None:
        if not clips(self._settings):
            self._values(session)
            super().expect_backward(session, weight, is_final)

    def absorb(self, session: Session, result: Result, is_last: bool) -> None:
        super().absorb(session, result, is_last)
        clip(self._settings, self.replica.trained)
        self._since_fetch += 1
        if not is_last:
            self.gradient.add()
            self.replica.tables.collect()
            self.replica.clear_gradients()

    @property
    def is_fetch_due(self) -> bool:
        return self._since_fetch >= self._n_fetch

    def fetch(self, session: Session) -> None:
        """The module keeps its buffers, which have yet to be pushed."""
        session.turn(pb.Turn(), self.destination)
        self.replica.weights.assign(self.centre)
        self._since_fetch = 0

    def hand_in(self, session: Session, turn: pb.Turn) -> SentTurn:
        turn.push.CopyFrom(self.send_gradient(session, self._values(session)))
        turn.push.version = self._oldest_version
        if self._damping and turn.push.diverged:
            self._damping.reset()
        return session.send_turn(turn, self.destination if self.is_fetch_due else None)

    def finish(self, session: Session, sent: SentTurn) -> pb.Reply:
        reply = super().finish(session, sent)
        if sent.into or reply.verdict != pb.VERDICT_ACCEPTED:
            self._since_fetch = 0
            if not sent.into:
                self.pull(session)
        return reply

    def _values(self, session: Session) -> list[GroupValues]:
        """For the servers. This also settles what the damping does to the gradient."""
        values = self.stepper.values()
        if self._damping:
            return self._damping.adapt(values, self._batch, session.live_workers)
        return values
