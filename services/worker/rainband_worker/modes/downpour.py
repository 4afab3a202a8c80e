"""DOWNPOUR: push every `n_push` batches and fetch every `n_fetch`, without waiting for anyone.

Dean et al., "Large Scale Distributed Deep Networks", 2012.
"""

import json
from collections.abc import Sequence

from rainband import wire
from rainband.optimizers import GroupValues
from rainband.plan import Plan
from rainband.spec import Downpour
from rainband.v1 import shard_pb2 as pb
from rainband_worker.damping import Damping
from rainband_worker.modes.exchange import GradientExchange
from rainband_worker.replica import Replica
from rainband_worker.session import Session
from rainband_worker.solver import Solver


class DownpourExchange(GradientExchange):
    def __init__(self, mode: Downpour, plan: Plan, replica: Replica, solver: Solver) -> None:
        super().__init__(replica, solver)
        self._n_fetch = mode.n_fetch
        damped = mode.damping == "auto" and plan.spec.workers > 1
        self._damping = Damping(plan, replica, solver, self.gradient) if damped else None
        self._since_fetch = 0
        self._oldest_version = 0

    def join(self, session: Session) -> None:
        super().join(session)
        if self._damping:
            self._damping.reset()

    def ask(self, scores: Sequence[pb.Score] = ()) -> None:
        super().ask(scores)
        self._since_fetch = 0

    def absorb(self, result: pb.BatchResult, values: list[GroupValues]) -> None:
        if not self.results:
            self._oldest_version = self.session.version
        self.solver.clip(self.replica.parameters)
        super().absorb(result, values)
        self._since_fetch += 1
        if self._since_fetch >= self._n_fetch and self.session.leased:
            # The module keeps its buffers, which have yet to be pushed.
            self.session.turn(pb.Turn(), pull_into=self.target)
            self._since_fetch = 0

    def hand_in(self, want: pb.Want.ValueType) -> None:
        mask, values, batch = self.gradient.finish(), self.values, self.results[-1].batch
        push, parts = self.wrap(wire.GRADIENT, self.gradient.flat)
        if self._damping and not push.diverged:
            values = self._damping.apply(values, batch, self.session.live_workers)
        push.mask, push.groups_json, push.version = mask, json.dumps(values), self._oldest_version
        turn = pb.Turn(push=push, want=want)
        if self._since_fetch >= self._n_fetch:
            self.pull(turn, parts)
            self._since_fetch = 0
        elif self.session.turn(turn, parts).verdict != pb.VERDICT_ACCEPTED:
            self.pull(pb.Turn())
            self._since_fetch = 0
