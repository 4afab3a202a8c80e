"""Which workers hold the run's state, and how long the rest may hold up the run to get it."""

from collections.abc import Collection
from dataclasses import dataclass

from rainband_ps.decide.on_workers.step_log import StepLog
from rainband_ps.decide.roster import Roster

_HOLD_UP_SECONDS = 2.0
_LONGEST_HOLD_UP = 60.0
_LONGEST_REST = 300.0
_FORGIVEN_SECONDS = 60.0


@dataclass
class Holder:
    """One seat. It outlasts a session, as the worker's state does."""

    step: int | None = None
    """How many steps its state has had; None if it has none that is of any use."""
    in_step: bool = False
    leaving: bool = False
    has_drifted: bool = False
    digest: int | None = None
    """Of its model, once training is over."""
    is_joining: bool = False
    """From its asking for the whole state until it has caught up."""
    loading: int | None = None
    """The step of the checkpoint that it has been sent to fetch."""
    attempts: int = 0
    rests_until: float = 0.0


class Holders:
    def __init__(self, log: StepLog, roster: Roster) -> None:
        self._log, self._roster = log, roster
        self.by_seat: dict[int, Holder] = {}
        self._seats: Collection[int] = ()
        self._held_up_since: float | None = None

    def reseat(self, seats: Collection[int], last_seat: int) -> None:
        self._seats = set(seats)
        self.by_seat = {k: v for k, v in self.by_seat.items() if k in self._seats or k > last_seat}

    def current(self) -> list[Holder]:
        return [self.by_seat[seat] for seat in self.current_seats()]

    def current_seats(self) -> list[int]:
        """Those that are here, and whose state is the run's or can be brought up to it."""
        absent, holders = self._roster.absent, self.by_seat.items()
        return [seat for seat, h in holders if self._log.reaches(h.step) and seat not in absent]

    @property
    def is_one_absent(self) -> bool:
        """With a state that it may bring back."""
        absent = (self.by_seat.get(seat) for seat in self._roster.absent)
        return any(holder and holder.step is not None for holder in absent)

    def is_only(self, seat: int) -> bool:
        """No other worker has a seat, so none will ask for the mean of the open step."""
        return {*self._seats, *self.by_seat} == {seat}

    def leave_behind(self, seat: int) -> None:
        """All but this one, which has taken a step alone although others came meanwhile."""
        for other, holder in self.by_seat.items():
            if other != seat:
                holder.step = holder.loading = None

    def hear(self, seat: int, step: int | None, now: float) -> Holder:
        holder = self.by_seat.setdefault(seat, Holder())
        holder.step, holder.loading = None if holder.has_drifted else step, None
        if holder.step is not None and holder.step >= self._log.next - 1:
            holder.is_joining = False
            if now > holder.rests_until + _FORGIVEN_SECONDS:
                holder.attempts = 0
        return holder

    def may_join(self, holder: Holder, now: float) -> bool:
        """One that keeps falling behind is let back in ever more rarely, unless it is needed."""
        holder.is_joining = now >= holder.rests_until or not self.current()
        return holder.is_joining

    def count_attempt(self, holder: Holder, now: float) -> None:
        holder.rests_until = now + min(2.0**holder.attempts - 1, _LONGEST_REST)
        holder.attempts = min(holder.attempts + 1, 10)

    def needed_from(self, checkpoint: int | None) -> int:
        """The oldest step that anyone may yet apply, where newcomers start from `checkpoint`."""
        steps = [self._need(holder, checkpoint) for holder in self.by_seat.values()]
        if len(steps) < len(self._seats):
            steps.append(checkpoint)
        return min((step for step in steps if step is not None), default=self._log.next)

    def hold_up(self, checkpoint: int | None, step_seconds: float, now: float) -> bool:
        """Whether to wait, because the next step would drop a mean that a joiner still needs.

        Each failure doubles the wait, so that even a slow link or disk gets there in the end.
        """
        last_chance = self._log.next - self._log.most
        late = [
            holder
            for holder in self.by_seat.values()
            if holder.is_joining and self._need(holder, checkpoint) == last_chance
        ]
        if not late:
            self._held_up_since = None
            return False
        self._held_up_since = self._held_up_since or now
        doubled = _HOLD_UP_SECONDS * 2 ** max(holder.attempts for holder in late)
        if now - self._held_up_since < min(doubled, _LONGEST_HOLD_UP) + 10 * step_seconds:
            return True
        for holder in late:
            holder.is_joining = False
            self.count_attempt(holder, now)
        return False

    def _need(self, holder: Holder, checkpoint: int | None) -> int | None:
        return next(filter(self._log.reaches, (holder.step, holder.loading, checkpoint)), None)
