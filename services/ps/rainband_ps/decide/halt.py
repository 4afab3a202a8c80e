"""A pause or a stop that the coordinator has asked for, from then until it is carried out."""

import math

from rainband.v1 import node_pb2


class Halt:
    """The leader carries it out as soon as nothing in the run's state `delays` it."""

    def __init__(self) -> None:
        self.is_pause = self.is_hurried = self.is_pending = False
        self.since = math.inf
        self.step = -1
        """The one that was open when a stop was first asked for."""

    def ask(self, assignment: node_pb2.ShardAssignment, step: int, now: float) -> None:
        if self.is_pause or self.since == math.inf:
            self.step = step
        self.since = min(self.since, now)
        self.is_pause, self.is_hurried = assignment.halt == node_pb2.HALT_PAUSE, assignment.hurry
        self.is_pending = True
