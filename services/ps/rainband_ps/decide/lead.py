"""Which worker is the lead: the one whose code does what should happen once."""

from rainband_ps.decide.roster import Roster

_EXPECTED_SECONDS = 2.0
PATIENCE_SECONDS = 60.0


class Lead:
    """It stays the lead for as long as it has a session, however slow it is.

    Shard 0 hears first of a worker's death, so the very next step has a lead again.
    """

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self.seat: int | None = None
        self._expected_until = 0.0
        self.is_minded = False
        """The run's code has asked who the lead is."""
        self.behind_since: float | None = None
        self.has_wound_up = False
        """Its code has ended, and the coordinator has its files and its result."""

    def expect(self, seat: int, now: float) -> None:
        """The last generation's, which is about to open its session."""
        self.seat, self._expected_until = seat, now + _EXPECTED_SECONDS

    def falls_to(self, session: int, now: float) -> bool:
        """Whether this session has the lead, which it gets if that is free."""
        seat = self._roster.members[session].seat
        if self.seat == seat:
            self._expected_until = 0.0
        elif not (self.has_wound_up or now < self._expected_until or self._is_present()):
            self.seat = seat
        return self.seat == seat

    def give_way(self) -> None:
        if not self.has_wound_up:
            self.seat, self._expected_until = None, 0.0

    def holds_up(self, is_behind: bool, now: float) -> bool:
        """If it died, nobody would do its part in the steps that the others had already passed."""
        if not (self.is_minded and is_behind and self._is_present()):
            self.behind_since = None
            return False
        self.behind_since = self.behind_since or now
        return now < self.behind_since + PATIENCE_SECONDS

    def _is_present(self) -> bool:
        return any(member.seat == self.seat for member in self._roster.members.values())
