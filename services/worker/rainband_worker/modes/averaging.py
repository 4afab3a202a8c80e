"""Parameter averaging, the worker's half: train from the centre, then push the replica.

Compressed, it pushes the replica's change instead, which is small enough to survive rounding.
"""

from collections.abc import Sequence

from rainband.job.plan import Plan
from rainband.spec import Averaging
from rainband.tensors import wire
from rainband.v1 import shard_pb2 as pb
from rainband_worker.link.uplink import Difference
from rainband_worker.model.solver import Solver
from rainband_worker.modes.exchange import ReplicaExchange
from rainband_worker.modes.replica import Replica


class AveragingExchange(ReplicaExchange):
    def __init__(self, mode: Averaging, plan: Plan, replica: Replica, solver: Solver) -> None:
        compressed = plan.spec.compression != "none"
        super().__init__(replica, solver, centre=replica.new_flat() if compressed else None)
        self._change = replica.new_flat() if compressed else None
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
                push = self.send(wire.WEIGHTS, self.replica.weights)
            else:
                change = Difference(self.replica.weights, self.centre)
                push = self.send(wire.CHANGE, self._change, change)
            if self._save_updater and not push.diverged:
                for part, value in self.optimizer_state.parts().items():
                    self.session.uplink.send(part, value)
        self._restart(pb.Turn(push=push, want=want))

    def _restart(self, turn: pb.Turn) -> None:
        """Every lease starts from the centre: even a second one within the same round, which
        makes up for a worker that was lost."""
        if self._change is None:
            self.session.forget_weights()
        if not self.pull(turn).parts:  # the centre is as we have it, but not its state
            self.session.forget_weights()
            self.pull(pb.Turn())
        self.optimizer_state.adopt()
