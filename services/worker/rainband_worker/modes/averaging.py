"""Parameter averaging, the worker's half: train from the centre, then push the replica."""

from collections.abc import Sequence

from rainband import wire
from rainband.spec import Averaging
from rainband.v1 import shard_pb2 as pb
from rainband_worker.modes.exchange import ReplicaExchange
from rainband_worker.replica import Replica
from rainband_worker.solver import Solver


class AveragingExchange(ReplicaExchange):
    def __init__(self, mode: Averaging, replica: Replica, solver: Solver) -> None:
        super().__init__(replica, solver)
        self._save_updater = mode.save_updater

    def ask(self, scores: Sequence[pb.Score] = ()) -> None:
        self._restart(pb.Turn(scores=scores, want=pb.WANT_WORK))

    def hand_in(self, want: pb.Want.ValueType) -> None:
        if want == pb.WANT_WORK and self.session.work.more:
            self.session.turn(pb.Turn(want=pb.WANT_MORE))
            if self.session.leased:
                return
        push, parts = self.wrap(wire.WEIGHTS, self.replica.weights)
        if self._save_updater and not push.diverged:
            parts |= self.updater.parts()
        self._restart(pb.Turn(push=push, want=want), parts)

    def target(self, part: str, size: int) -> memoryview:
        if part in (wire.WEIGHTS, wire.BUFFERS):
            return super().target(part, size)
        return self.updater.target(part, size)

    def _restart(self, turn: pb.Turn, parts: dict[str, memoryview] | None = None) -> None:
        """Every lease starts from the centre: even a second one within the same round, which
        makes up for a worker that was lost."""
        self.session.forget_weights()
        self.pull(turn, parts)
        self.updater.adopt()
