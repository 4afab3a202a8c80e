"""Finds the state that a generation starts from: the most advanced that anyone still holds."""

from rainband.job.position import RunPosition
from rainband.records import Point
from rainband.rpc import decode
from rainband.v1.node_pb2 import ShardAssignment
from rainband.v1.shard_pb2 import Hello
from rainband_ps.decide.validation import read_position

LATECOMER_SECONDS = 10.0
"""How long the others are waited for, once a worker with more than the checkpoint is here."""
SEARCH_SECONDS = 120.0
"""The same until then. A worker hears of a new generation only when its batch is done."""


class Recovery:
    def __init__(self, checkpoint: RunPosition, now: float) -> None:
        self.checkpoint = self.position = checkpoint
        self.best = Hello()
        """Of the worker that has come as far as `position`; empty for the checkpoint."""
        self.arrivals: dict[int, Hello] = {}
        """By seat."""
        self._deadline = self._search_ends = now + SEARCH_SECONDS

    @property
    def points(self) -> list[Point]:
        """Those up to `position` that a lost server may not have reported."""
        return list(map(decode.point, self.best.points))

    def add(self, hello: Hello, now: float) -> None:
        position = read_position(hello.position_json)
        self.arrivals[hello.seat] = hello
        if position and position.rank > self.position.rank:
            self.best, self.position = hello, position
            self._deadline = min(self._deadline, now + LATECOMER_SECONDS)

    def awaited(self, assignment: ShardAssignment, now: float) -> list[int]:
        """The seats that may yet bring something better. With none, `position` is final.

        One that is away is awaited only if the run would otherwise go back.
        """
        old = [seat for seat in assignment.seats if seat <= assignment.last_old_seat]
        missing, away = [seat for seat in old if seat not in self.arrivals], assignment.away
        has_state = any(self.arrivals[seat].position_json for seat in old if seat in self.arrivals)
        if not has_state or self.position.frontier < assignment.reached:
            return [seat for seat in missing if seat in away or now < self._search_ends]
        if assignment.is_healing:
            return [seat for seat in missing if seat in away or now < self._deadline]
        return [seat for seat in missing if seat not in away and now < self._deadline]
