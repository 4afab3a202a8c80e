"""Synchronous SGD: push each batch's gradient, and pull the weights of the next batch's step."""

from rainband.job.plan import Plan
from rainband.spec import Synchronous
from rainband.trainer.link.session import SentTurn, Session
from rainband.trainer.model.replica import Replica
from rainband.trainer.modes.centre import GradientExchange
from rainband.trainer.optim.stepper import Stepper
from rainband.v1 import shard_pb2 as pb


class SynchronousExchange(GradientExchange):
    def __init__(self, mode: Synchronous, plan: Plan, replica: Replica, stepper: Stepper) -> None:
        super().__init__(plan, replica, stepper)

    def hand_in(self, session: Session, turn: pb.Turn) -> SentTurn:
        turn.push.CopyFrom(self.send_gradient(session, self.stepper.values()))
        return session.send_turn(turn, self.destination)
