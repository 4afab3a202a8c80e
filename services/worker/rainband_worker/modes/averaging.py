"""Parameter averaging, the worker's half: train from the centre, then push the replica.

Compressed, it pushes the replica's change instead, which is small enough to survive rounding.
"""

from collections.abc import Sequence

from rainband import wire
from rainband.spec import Averaging
from rainband.v1 import shard_pb2 as pb
from rainband_worker import kernels
from rainband_worker.modes.exchange import ReplicaExchange
from rainband_worker.parcel import Parcel
from rainband_worker.replica import Replica
from rainband_worker.solver import Solver


class AveragingExchange(ReplicaExchange):
    def __init__(self, mode: Averaging, compressed: bool, replica: Replica, solver: Solver) -> None:
        super().__init__(replica, solver, centre=replica.new_parcel() if compressed else None)
        self._change = replica.new_parcel() if compressed else None
        self._save_updater = mode.save_updater

    def ask(self, scores: Sequence[pb.Score] = ()) -> None:
        self._restart(pb.Turn(scores=scores, want=pb.WANT_WORK))

    def hand_in(self, want: pb.Want.ValueType) -> None:
        if want == pb.WANT_WORK and self.session.work.more:
            self.session.turn(pb.Turn(want=pb.WANT_MORE))
            if self.session.leased:
                return
        with self.session.stopwatch.timing("encoding"):
            if self._change is None:
                push, parts = self.wrap(wire.WEIGHTS, self.replica.weights)
            else:
                kernels.difference(self.replica.weights, self.centre, self._change)
                push, parts = self.wrap(wire.CHANGE, self._change)
            if self._save_updater and not push.diverged:
                parts |= self.updater.parts()
        self._restart(pb.Turn(push=push, want=want), parts)

    def _restart(self, turn: pb.Turn, parts: dict[str, Parcel | bytes] | None = None) -> None:
        """Every lease starts from the centre: even a second one within the same round, which
        makes up for a worker that was lost."""
        if self._change is None:
            self.session.forget_weights()
        if not self.pull(turn, parts).parts:  # the centre is as we have it, but not its state
            self.session.forget_weights()
            self.pull(pb.Turn())
        self.updater.adopt()
