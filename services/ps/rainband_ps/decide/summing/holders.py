"""Which workers hold the run's state, and how long the rest may hold up the run to get it."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from rainband_ps.decide.summing.step_log import StepLog

DRIFT = 1e-3
"""The share by which a worker's sample of the weights may differ from another's."""
_HOLD_UP_SECONDS = 2.0
_LONGEST_HOLD_UP = 60.0
_LONGEST_REST = 300.0
_FORGIVEN_SECONDS = 60.0
_FINGERPRINTS = 8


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
    def __init__(self, log: StepLog) -> None:
        self._log = log
        self.by_seat: dict[int, Holder] = {}
        self._seats: Collection[int] = ()
        self._fingerprints: dict[int, Sequence[float]] = {}
        self._held_up_since: float | None = None

    def reseat(self, seats: Collection[int], last_seat: int) -> None:
        self._seats = set(seats)
        self.by_seat = {k: v for k, v in self.by_seat.items() if k in self._seats or k > last_seat}

    def current(self) -> list[Holder]:
        """Those whose state is the run's, or can be brought up to it."""
        return [holder for holder in self.by_seat.values() if self._log.reaches(holder.step)]

    def current_seats(self) -> list[int]:
        return [seat for seat, holder in self.by_seat.items() if self._log.reaches(holder.step)]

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

    def compare(self, holder: Holder, fingerprint: Sequence[float]) -> None:
        """The first fingerprint of each step that is finite sets the standard."""
        is_finite = all(map(math.isfinite, fingerprint))
        if holder.step is not None and (is_finite or holder.step in self._fingerprints):
            first = self._fingerprints.setdefault(holder.step, fingerprint)
            if len(self._fingerprints) > _FINGERPRINTS:
                del self._fingerprints[min(self._fingerprints)]
            alike = is_finite and len(first) == len(fingerprint)
            if not alike or math.dist(first, fingerprint) > DRIFT * math.hypot(*first):
                holder.step, holder.has_drifted = None, True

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
