"""Elastic averaging, the worker's half: d = alpha·(x − centre), x −= d, and d is pushed.

Zhang, Choromanska and LeCun, "Deep Learning with Elastic Averaging SGD", 2015, algorithms 1 and 2.
"""

from collections.abc import Sequence

from rainband import wire
from rainband.plan import AUTO_ELASTIC_BETA
from rainband.spec import Elastic
from rainband.v1 import shard_pb2 as pb
from rainband_worker import kernels
from rainband_worker.modes.exchange import ReplicaExchange
from rainband_worker.replica import Replica
from rainband_worker.session import Session
from rainband_worker.solver import Solver


class ElasticExchange(ReplicaExchange):
    def __init__(self, mode: Elastic, replica: Replica, solver: Solver) -> None:
        super().__init__(replica, solver)
        self._alpha = mode.alpha
        self._centre = replica.new_flat()
        self._has_trained = False

    def join(self, session: Session) -> None:
        super().join(session)
        self.updater.reset()
        self._has_trained = False

    def ask(self, scores: Sequence[pb.Score] = ()) -> None:
        if self._has_trained:
            self.session.turn(pb.Turn(scores=scores, want=pb.WANT_WORK))
        else:
            super().ask(scores)

    def hand_in(self, want: pb.Want.ValueType) -> None:
        session = self.session
        session.forget_weights()
        session.turn(pb.Turn(want=pb.WANT_EXCHANGE), pull_into=self._centre_target)
        alpha = self._alpha or AUTO_ELASTIC_BETA / session.live_workers
        kernels.elastic_exchange(self.replica.weights, self._centre, alpha)
        push, parts = self.wrap(wire.CHANGE, self._centre)
        verdict = session.turn(pb.Turn(push=push, want=want), parts).verdict
        self._has_trained = True
        if verdict != pb.VERDICT_ACCEPTED:
            self.updater.reset()
            session.forget_weights()
            self.pull(pb.Turn())

    def _centre_target(self, part: str, size: int) -> memoryview:
        return self._centre.memory if part == wire.WEIGHTS else self.target(part, size)
