"""Which workers have the run's state, and how long the rest may hold up the run to get it."""

from collections.abc import Collection
from dataclasses import dataclass

from rainband_ps.decide.on_workers.step_log import StepLog
from rainband_ps.decide.run import Run
from rainband_ps.decide.validation import read_position

_HOLD_UP_SECONDS = 2.0
_LONGEST_HOLD_UP = 60.0
_LONGEST_REST = 300.0
_FORGIVEN_SECONDS = 60.0


@dataclass
class WorkerCopy:
    """One seat's copy of the run's state. It outlasts a session."""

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


class Copies:
    def __init__(self, run: Run, steps: StepLog) -> None:
        self._run, self._roster, self._steps = run, run.roster, steps
        self.by_seat: dict[int, WorkerCopy] = {}
        self._seats: Collection[int] = ()
        self._held_up_since: float | None = None

    def reseat(self, seats: Collection[int], last_seat: int) -> None:
        self._seats = set(seats)
        self.by_seat = {k: v for k, v in self.by_seat.items() if k in self._seats or k > last_seat}

    def of(self, session: int) -> WorkerCopy:
        return self.by_seat[self._roster.members[session].seat]

    def current(self) -> list[WorkerCopy]:
        return [self.by_seat[seat] for seat in self.current_seats()]

    def current_seats(self) -> list[int]:
        """Those that are here, and whose state is the run's or can be brought up to it."""
        absent, copies = self._roster.absent, self.by_seat.items()
        return [seat for seat, c in copies if self._steps.reaches(c.step) and seat not in absent]

    @property
    def is_one_absent(self) -> bool:
        """With a state that it may bring back."""
        absent = (self.by_seat.get(seat) for seat in self._roster.absent)
        return any(copy and copy.step is not None for copy in absent)

    @property
    def is_state_lost(self) -> bool:
        """No worker has the run's state, here or away."""
        return not (self.current_seats() or self.is_one_absent)

    def can_upload(self, session: int) -> bool:
        """One that the coordinator cannot hear is left to try only if no other could."""
        away = self._roster.away
        is_away = self._roster.members[session].seat in away
        return not is_away or all(seat in away for seat in self.current_seats())

    def is_only(self, seat: int) -> bool:
        """No other worker has a seat, so none will ask for the mean of the open step."""
        return {*self._seats, *self.by_seat} == {seat}

    def leave_behind(self, seat: int) -> None:
        """All but this one, which has taken a step alone although others came meanwhile."""
        for other, copy in self.by_seat.items():
            if other != seat:
                copy.step = copy.loading = None

    def hear(self, seat: int, position_json: str, now: float) -> WorkerCopy:
        """Takes in how far its worker says that it has come."""
        position = read_position(position_json)
        is_astray = position and position.reverted and not self._run.tally.position.reverted
        step = None if is_astray else self._steps.step_of(position, seat)
        copy = self.by_seat.setdefault(seat, WorkerCopy())
        copy.step, copy.loading = None if copy.has_drifted else step, None
        if copy.step is not None and copy.step >= self._steps.next - 1:
            copy.is_joining = False
            if now > copy.rests_until + _FORGIVEN_SECONDS:
                copy.attempts = 0
        return copy

    def may_join(self, copy: WorkerCopy, now: float) -> bool:
        """One that keeps falling behind is let back in ever more rarely, unless it is needed."""
        copy.is_joining = now >= copy.rests_until or not self.current()
        return copy.is_joining

    def count_attempt(self, copy: WorkerCopy, now: float) -> None:
        copy.rests_until = now + min(2.0**copy.attempts - 1, _LONGEST_REST)
        copy.attempts = min(copy.attempts + 1, 10)

    def needed_from(self, checkpoint: int | None) -> int:
        """The oldest step that anyone may yet apply, where newcomers start from `checkpoint`."""
        steps = [self._need(copy, checkpoint) for copy in self.by_seat.values()]
        if len(steps) < len(self._seats):
            steps.append(checkpoint)
        return min((step for step in steps if step is not None), default=self._steps.next)

    def hold_up(self, checkpoint: int | None, step_seconds: float, now: float) -> bool:
        """Whether to wait, because the next step would drop a mean that a joiner still needs.

        Each failure doubles the wait, so that even a slow link or disk gets there in the end.
        """
        last_chance = self._steps.next - self._steps.most
        late = [
            copy
            for copy in self.by_seat.values()
            if copy.is_joining and self._need(copy, checkpoint) == last_chance
        ]
        if not late:
            self._held_up_since = None
            return False
        self._held_up_since = self._held_up_since or now
        doubled = _HOLD_UP_SECONDS * 2 ** max(copy.attempts for copy in late)
        if now - self._held_up_since < min(doubled, _LONGEST_HOLD_UP) + 10 * step_seconds:
            return True
        for copy in late:
            copy.is_joining = False
            self.count_attempt(copy, now)
        return False

    def _need(self, copy: WorkerCopy, checkpoint: int | None) -> int | None:
        return next(filter(self._steps.reaches, (copy.step, copy.loading, checkpoint)), None)
