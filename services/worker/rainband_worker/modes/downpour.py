"""DOWNPOUR: push every `n_push` batches and fetch every `n_fetch`, without waiting for anyone.

Dean et al., "Large Scale Distributed Deep Networks", 2012.
"""

from collections.abc import Sequence

from rainband.job.plan import Plan
from rainband.spec import Downpour
from rainband.tensors.optimizers import GroupValues
from rainband.v1 import shard_pb2 as pb
from rainband_worker.link.results import Result
from rainband_worker.link.session import Session
from rainband_worker.model.solver import Solver
from rainband_worker.modes.damping import Damping
from rainband_worker.modes.exchange import GradientExchange
from rainband_worker.modes.replica import Replica


class DownpourExchange(GradientExchange):
    def __init__(self, mode: Downpour, plan: Plan, replica: Replica, solver: Solver) -> None:
        super().__init__(replica, solver)
        self._n_fetch = mode.n_fetch
        self._damping = None
        if mode.damping == "auto" and plan.spec.workers > 1:
            self._damping = Damping(plan, replica, solver)
            self.gradient.momentum = self._damping.momentum
        self._since_fetch = 0
        self._oldest_version = 0

    def join(self, session: Session) -> None:
        super().join(session)
        if self._damping:
            self._damping.reset()

    def ask(self, scores: Sequence[pb.Score] = ()) -> None:
        super().ask(scores)
        self._since_fetch = 0

    def begin(self, batch: int, values: list[GroupValues]) -> None:
        if not self.results:
            self._oldest_version = self.session.version
        if self._damping:
            values = self._damping.adapt(values, batch, self.session.live_workers)
        super().begin(batch, values)

    def expect_backward(self) -> None:
        if not self.solver.clips:
            super().expect_backward()

    def absorb(self, result: Result) -> None:
        super().absorb(result)
        self.solver.clip(self.replica.trained)
        self._since_fetch += 1
        if self.session.leased:
            self.gradient.add()
            self.replica.tables.collect()
            self.replica.clear_gradients()
            if self._since_fetch >= self._n_fetch:
                # The module keeps its buffers, which have yet to be pushed.
                self.session.turn(pb.Turn(), into=self.destination)
                self.replica.weights.assign(self.centre)
                self._since_fetch = 0

    def hand_in(self, want: pb.Want.ValueType) -> None:
        push = self.send_gradient()
        push.version = self._oldest_version
        if self._damping and push.diverged:
            self._damping.reset()
        turn = pb.Turn(push=push, want=want)
        if self._since_fetch >= self._n_fetch:
            self.pull(turn)
            self._since_fetch = 0
        elif self.session.turn(turn).verdict != pb.VERDICT_ACCEPTED:
            self.pull(pb.Turn())
            self._since_fetch = 0
