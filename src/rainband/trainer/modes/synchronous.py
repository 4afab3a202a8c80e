"""Synchronous SGD: push each batch's gradient, and pull the weights of the next batch's step."""

from rainband.job.plan import Plan
from rainband.spec import Synchronous
from rainband.trainer.link.session import SentTurn, Session
from rainband.trainer.model.replica import Replica
from rainband.trainer.modes.exchange import GradientExchange
from rainband.trainer.optim.solver import Solver
from rainband.v1 import shard_pb2 as pb


class SynchronousExchange(GradientExchange):
    def __init__(self, mode: Synchronous, plan: Plan, replica: Replica, solver: Solver) -> None:
        super().__init__(replica, solver)

    def hand_in(self, session: Session, want: pb.Want.ValueType) -> SentTurn:
        turn = pb.Turn(push=self.send_gradient(session, self.solver.values()), want=want)
        self.replica.changes.weights.undo()  # the next batch may be of the same step
        return session.send_turn(turn, self.destination)
