"""Which workers take part in a run: the seats that exist, and the sessions open on them."""

from collections.abc import Collection, Set
from dataclasses import dataclass

from rainband.job.reasons import Waiting
from rainband.spec import RunSpec
from rainband_ps.decide.attendance import Attendance

GATHER_SECONDS = 10.0
"""How long the first step waits for workers that have a seat and are still loading."""


@dataclass
class Member:
    seat: int
    name: str
    evaluations_seen: int
    """How many of the run's evaluations came before it, or have been passed on to it."""
    processes: int = 1
    is_stuck: bool = False
    """It lacks the run's state, and cannot get it before the open step is over."""


class Roster:
    def __init__(self, spec: RunSpec, gather: bool) -> None:
        self.members: dict[int, Member] = {}
        """By session."""
        self.attendance = Attendance()
        self.has_spare = False
        """The coordinator could seat one more worker."""
        self.away: Collection[int] = ()
        """The seats that the coordinator cannot vouch for."""
        self.absent: set[int] = set()
        """Those of them that have fallen silent here too. They may come back."""
        self._min_workers, self._counts_processes = spec.min_workers, spec.group_size == "auto"
        self._seats: Collection[int] = ()
        self._last_seat = 0
        self._gathering = gather
        self._first_arrival: float | None = None

    def admits(self, seat: int) -> bool:
        # A worker may hear of its seat before we do.
        return seat in self._seats or seat > self._last_seat

    def add(self, session: int, member: Member, now: float) -> None:
        self.members[session] = member
        self.attendance.arrive(member.seat, now)
        self.attendance.depart(member.seat, 0, now)
        if self._first_arrival is None:
            self._first_arrival = now

    def sessions_of(self, seat: int) -> list[int]:
        return [session for session, member in self.members.items() if member.seat == seat]

    def note_absences(self, now: float) -> bool:
        """True if `absent` has changed."""
        before = self.absent
        self.absent = set(self.away).difference(self.attendance.heard(now) if self.away else ())
        return self.absent != before

    def is_overdue(self, session: int, now: float) -> bool:
        return self.attendance.is_overdue(self.members[session].seat, now)

    def is_busy(self, session: int, now: float) -> bool:
        return self.attendance.is_busy(self.members[session].seat, now)

    def is_deadline_extended(self, session: int, now: float) -> bool:
        member = self.members.get(session)
        return member is not None and self.attendance.is_deadline_extended(member.seat, now)

    def punctual(self, now: float) -> set[int]:
        """The sessions that are not overdue."""
        return {session for session in self.members if not self.is_overdue(session, now)}

    def expects_another(self, besides: Set[int]) -> bool:
        """Whether a worker that has no session, and none of these seats, may yet turn up."""
        seated = {member.seat for member in self.members.values()}
        return self.has_spare or bool(set(self._seats) - seated - besides - self.absent)

    def reseat(self, seats: Collection[int], last_seat: int, now: float) -> list[int]:
        """Takes the coordinator's list of seats, and returns the sessions that it fences off."""
        self._seats, self._last_seat = set(seats), last_seat
        self.attendance.reseat(seats, last_seat, now)
        return [session for session, m in self.members.items() if not self.admits(m.seat)]

    def shortfall(self, now: float) -> str | None:
        """Why training cannot go on with these workers, if it cannot."""
        present = len(self.members)
        ready = (
            sum(m.processes for m in self.members.values()) if self._counts_processes else present
        )
        if ready < self._min_workers:
            return Waiting(
                f"waiting for workers: {ready} ready, and min_workers is {self._min_workers}"
            )
        if self._gathering and self._first_arrival is not None:
            expected = len(set(self._seats) - self.absent)
            if present < expected and now < self._first_arrival + GATHER_SECONDS:
                return Waiting(f"waiting for workers to load the model: {present} of {expected}")
            self._gathering = False
        return None
