"""DOWNPOUR: push every `n_push` batches and fetch every `n_fetch`, without waiting for anyone.

Dean et al., "Large Scale Distributed Deep Networks", 2012.
"""

from rainband.job.plan import Plan
from rainband.spec import Downpour
from rainband.tensors.optimizers import GroupValues
from rainband.trainer.link.results import Result
from rainband.trainer.link.session import SentTurn, Session
from rainband.trainer.model.replica import Replica
from rainband.trainer.modes.damping import Damping
from rainband.trainer.modes.exchange import GradientExchange
from rainband.trainer.optim.solver import Solver
from rainband.v1 import shard_pb2 as pb


class DownpourExchange(GradientExchange):
    def __init__(self, mode: Downpour, plan: Plan, replica: Replica, solver: Solver) -> None:
        super().__init__(replica, solver)
        self._n_fetch = mode.n_fetch
        self._damping = None
        if mode.damping == "auto" and plan.spec.workers > 1:
            self._damping = Damping(plan, replica, solver)
            self.gradient.momentum = self._damping.momentum
        self._since_fetch = 0
        self._oldest_version = self._batch = 0

    def start_afresh(self) -> None:
        super().start_afresh()
        if self._damping:
            self._damping.reset()

    def begin(self, session: Session, batch: int, left: int) -> None:
        if not self.results:
            self._oldest_version = session.version
        self._batch = batch
        super().begin(session, batch, left)

    def expect_backward(self, session: Session, is_final: bool) -> None:
        if not self.solver.clips:
            self._values(session)
            super().expect_backward(session, is_final)

    def absorb(self, session: Session, result: Result, is_last: bool) -> None:
        super().absorb(session, result, is_last)
        self.solver.clip(self.replica.trained)
        self._since_fetch += 1
        if not is_last:
            self.gradient.add()
            self.replica.tables.collect()
            self.replica.clear_gradients()
            if self._since_fetch >= self._n_fetch:
                # The module keeps its buffers, which have yet to be pushed.
                with self.replica.changes.set_aside(audit=False):
                    session.turn(pb.Turn(), self.destination)
                    self.replica.weights.assign(self.centre)
                self._since_fetch = 0

    def hand_in(self, session: Session, want: pb.Want.ValueType) -> SentTurn:
        push = self.send_gradient(session, self._values(session))
        push.version = self._oldest_version
        if self._damping and push.diverged:
            self._damping.reset()
        into = self.destination if self._since_fetch >= self._n_fetch else None
        return session.send_turn(pb.Turn(push=push, want=want), into)

    def finish(self, session: Session, sent: SentTurn) -> pb.Reply:
        reply = super().finish(session, sent)
        if sent.into or reply.verdict != pb.VERDICT_ACCEPTED:
            self._since_fetch = 0
            if not sent.into:
                self.pull(session)
        return reply

    def _values(self, session: Session) -> list[GroupValues]:
        """For the servers. This also settles what the damping does to the gradient."""
        values = self.solver.values()
        if self._damping:
            return self._damping.adapt(values, self._batch, session.live_workers)
        return values
