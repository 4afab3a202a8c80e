"""Finds the state that a generation starts from: the most advanced that anyone still holds."""

from collections.abc import Sequence
from dataclasses import dataclass

from rainband.job.position import RunPosition
from rainband.records import Point
from rainband_ps.decide.leader import Instructions

LATECOMER_SECONDS = 10.0
"""How long the others are waited for, once a worker with more than the checkpoint is here."""
SEARCH_SECONDS = 120.0
"""The same until then. A worker hears of a new generation only when its batch is done."""


@dataclass(frozen=True)
class Arrival:
    name: str
    """Of the worker; empty for the checkpoint."""
    position: RunPosition | None
    points: Sequence[Point] = ()
    was_lead: bool = False


class Muster:
    def __init__(self, checkpoint: RunPosition, now: float) -> None:
        self.checkpoint = self.position = checkpoint
        self.best = Arrival("", checkpoint)
        self.arrivals: dict[int, Arrival] = {}
        """By seat."""
        self._deadline = self._search_ends = now + SEARCH_SECONDS

    def add(self, seat: int, arrival: Arrival, now: float) -> None:
        self.arrivals[seat] = arrival
        if arrival.position and arrival.position.rank > self.position.rank:
            self.best, self.position = arrival, arrival.position
            self._deadline = min(self._deadline, now + LATECOMER_SECONDS)

    def awaited(self, instructions: Instructions, now: float) -> list[int]:
        """The seats that may yet bring something better. With none, `position` is final.

        One that is away is awaited only if the run would otherwise go back.
        """
        old = [seat for seat in instructions.seats if seat <= instructions.last_old_seat]
        missing, away = [seat for seat in old if seat not in self.arrivals], instructions.away
        has_holder = any(self.arrivals[seat].position for seat in old if seat in self.arrivals)
        if not has_holder or self.position.frontier < instructions.reached:
            return [seat for seat in missing if seat in away or now < self._search_ends]
        if instructions.is_healing:
            return [seat for seat in missing if seat in away or now < self._deadline]
        return [seat for seat in missing if seat not in away and now < self._deadline]
