"""A trainer's streams to the shards. Each call yields wherever a real one could be held up."""

from rainband.errors import StateError
from rainband.v1 import shard_pb2 as pb
from tests.simulation.nodes import SessionLost


class Session:
    def __init__(self, world, trainer):
        self.world, self.trainer = world, trainer
        self.placement = trainer.assignment.placement
        self.generation, self.shards = self.placement.generation, len(self.placement.addresses)
        self.first = self.number = None
        self.is_closed = False
        self.mean_asked = None
        """The step whose mean is on its way."""

    def open(self, position_json, steps):
        seat, name = self.trainer.assignment.seat, self.trainer.name
        hello = pb.Hello(seat=seat, worker=name, position_json=position_json)
        hello.processes = self.trainer.worker.lanes
        self.first = yield from self._reach(0)
        self.first.arrive(hello, steps)
        while not self.first.has_begun():
            yield from self._reach(0)
        try:
            self.number = self.first.open(hello)
        except StateError:
            raise SessionLost from None
        for index in range(1, self.shards):
            while (yield from self._reach(index)).commit < self.number:
                pass

    def close(self):
        if self.number and not self.is_closed:
            self.first.close(self.number)
        self.is_closed = True

    def turn(self, turn, gradient, idle_seconds):
        for index in reversed(range(self.shards if gradient and not gradient.is_alone else 1)):
            yield from self._reach(index, pause=not index)
        for _ in self.first.hand_in(self.number, turn, gradient):
            yield from self._reach(0)
        give_up_at = self.world.now + idle_seconds
        trainer = self.trainer
        while not (self._is_linked() and (answer := self.first.answers.pop(self.number, None))):
            yield
            is_impatient = trainer.must_leave_at_once if turn.state.leaving else trainer.is_leaving
            if trainer.uploads and turn.state.leaving:
                give_up_at = self.world.now + idle_seconds
            if is_impatient and self.world.now > give_up_at:
                raise SessionLost
            self._check()
        return answer

    def _is_linked(self):
        return self.world.is_linked(self.trainer.name, self.first.name)

    def finish_mean(self):
        """None if a shard no longer keeps it."""
        step, is_gone = self.mean_asked, False
        for index in range(self.shards):
            while (kept := (yield from self._reach(index, pause=not index)).kept).stop <= step:
                yield
            is_gone |= step not in kept
        self.mean_asked = None
        return None if is_gone else self.first.steps[step]

    def _reach(self, index, pause=True):
        if pause:
            yield
        self._check()
        while not (shard := self.world.shard_at(self.placement, index, self.trainer.name)):
            yield
            self._check()
        return shard

    def _check(self):
        is_fenced = self.number and self.number not in self.first.leader.run.roster.members
        if self.is_closed or is_fenced or self.trainer.generation != self.generation:
            raise SessionLost
