"""Parameter averaging, the worker's half: train from the centre, then push the replica.

Compressed, it pushes the replica's change instead, which is small enough to survive rounding.
"""

from rainband.job.plan import Plan
from rainband.spec import Averaging
from rainband.tensors import wire
from rainband.trainer.link.session import SentTurn, Session
from rainband.trainer.link.uplink import Difference
from rainband.trainer.model.replica import Replica
from rainband.trainer.modes.centre import ReplicaExchange
from rainband.trainer.modes.edited import EditedWeights
from rainband.trainer.optim.stepper import Stepper
from rainband.v1 import shard_pb2 as pb


class AveragingExchange(ReplicaExchange):
    def __init__(self, mode: Averaging, plan: Plan, replica: Replica, stepper: Stepper) -> None:
        compressed = plan.spec.compression != "none"
        super().__init__(plan, replica, stepper, centre=replica.new_flat() if compressed else None)
        self._change = replica.new_flat() if compressed else None
        self._mode = mode
        if mode.has_outer_step:
            self.edited = EditedWeights(replica.parameters, plan.spec, fragments=1)

    def start_afresh(self) -> None:
        super().start_afresh()
        self.optimizer_state.reset()

    def ask(self, session: Session, turn: pb.Turn) -> SentTurn:
        return self._restart(session, turn)

    def hand_in(self, session: Session, turn: pb.Turn) -> SentTurn:
        with session.stopwatch.timing("encoding"):
            if self._change is None:
                push = self.send(session, wire.WEIGHTS, self.replica.weights)
            else:
                change = Difference(self.replica.weights, self.centre)
                push = self.send(session, wire.CHANGE, self._change, change)
            push.edited.extend(self.edited.take([0]) if self.edited else ())
            if self._mode.sends_updater and not push.diverged:
                for part, value in self.optimizer_state.parts().items():
                    session.uplink.send(part, value)
        turn.push.CopyFrom(push)
        return self._restart(session, turn)

    def finish(self, session: Session, sent: SentTurn) -> pb.Reply:
        reply = super().finish(session, sent)
        if self._mode.save_updater == "local":
            if sent.turn.push.diverged:
                self.optimizer_state.reset()
            return reply
        if not reply.parts:  # the centre is as we have it, but not its state
            session.forget_weights()
            self.pull(session)
        self.optimizer_state.adopt()
        return reply

    def _restart(self, session: Session, turn: pb.Turn) -> SentTurn:
        """Every lease starts from the centre: even a second one within the same round, which
        makes up for a worker that was lost."""
        if self._change is None:
            session.forget_weights()
        return session.send_turn(turn, self.destination)
