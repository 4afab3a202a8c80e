"""How long each seat has been away from shard 0, and whether that is longer than its work takes."""

import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

OVERDUE_SECONDS = 15.0
_OVERDUE_FACTOR = 3
SILENCE_SECONDS = 5.0
"""Long enough for two heartbeats."""


@dataclass
class _Seat:
    away_since: float | None
    batches: int = 0
    paces: deque[float] = field(default_factory=lambda: deque(maxlen=5))
    """Seconds a batch, in its latest absences."""
    extended_at: float = -math.inf
    heard_at: float = -math.inf


class Attendance:
    """A seat is present only while it waits for an answer."""

    def __init__(self) -> None:
        self._seats: dict[int, _Seat] = {}

    def reseat(self, seats: Collection[int], last_seat: int, now: float) -> None:
        kept = {number: seat for number, seat in self._seats.items() if number > last_seat}
        self._seats = kept | {number: self._seats.get(number) or _Seat(now) for number in seats}

    def arrive(self, number: int, now: float) -> None:
        seat = self._seats.setdefault(number, _Seat(None))
        if seat.away_since is not None and seat.batches:
            seat.paces.append((now - seat.away_since) / seat.batches)
        seat.away_since, seat.heard_at = None, now

    def depart(self, number: int, batches: int, now: float) -> None:
        """Going away again, as when a session ends, does not restart the time."""
        seat = self._seats.setdefault(number, _Seat(None))
        if seat.away_since is None:
            seat.away_since, seat.batches = now, batches

    def hear(self, number: int, awaits_link: bool, now: float) -> None:
        """A heartbeat."""
        if seat := self._seats.get(number):
            seat.heard_at = now
        if awaits_link:
            self.extend_deadline(number, now)

    def heard(self, now: float) -> list[int]:
        return [n for n, seat in self._seats.items() if now - seat.heard_at <= SILENCE_SECONDS]

    def extend_deadline(self, number: int, now: float) -> None:
        """Its trainer is waiting for its link or for others, which says nothing about its code."""
        if (seat := self._seats.get(number)) and seat.away_since is not None:
            seat.extended_at = now

    def is_deadline_extended(self, number: int, now: float) -> bool:
        seat = self._seats.get(number)
        return seat is not None and now - seat.extended_at <= OVERDUE_SECONDS

    def is_busy(self, number: int, now: float) -> bool:
        """Away, and expected back."""
        seat = self._seats.get(number)
        return bool(seat and seat.away_since is not None) and not self.is_overdue(number, now)

    def is_overdue(self, number: int, now: float) -> bool:
        seat = self._seats.get(number)
        if seat is None or seat.away_since is None:
            return False
        if (away := now - max(seat.away_since, seat.extended_at)) <= OVERDUE_SECONDS:
            return False
        paces = seat.paces or [pace for each in self._seats.values() for pace in each.paces]
        expected = max(paces, default=0) * max(seat.batches, 1)
        return away > _OVERDUE_FACTOR * expected

    def overdue(self, now: float) -> list[int]:
        return [number for number in self._seats if self.is_overdue(number, now)]
