"""Second opinions: whether a result that looks wrong is the batch's doing, or the worker's.

A push that is not finite, or far larger than the others', opens a case. Its batches are withheld
for another seat. If that seat gets the like, the result stands. If not, the first earns a mark.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median_low
from typing import NamedTuple

from rainband.job.reasons import Waiting
from rainband.v1.shard_pb2 import Push
from rainband_ps.decide.ledger import Ledger
from rainband_ps.decide.roster import Roster

OUTLIER = 100
"""Times the largest that the other seats have given lately."""
CONTRADICTION = 10
"""Times what another seat gets from the same batches."""
UNSOUND_MARKS = 2.5
"""Three marks, allowing for their fading. If the others have marks too, it takes more."""
SPARE_SECONDS = 60.0
"""A worker that is on its way is waited for so long, and kept for so long after the last case."""
_FIRST_WAIT_SECONDS = 1.0
_ENOUGH_OPINIONS = _MOST_OPEN_CASES = 3
_MARKS_FADE, _PEAKS_FADE = 0.99, 0.999
_PEAKS_KEPT = 16


class Size(NamedTuple):
    """Of a push. A zero says nothing."""

    norm: float
    loss: float

    @classmethod
    def of(cls, push: Push) -> "Size":
        losses = (abs(result.loss) for result in push.batches if math.isfinite(result.loss))
        return cls(math.nan if push.diverged else push.norm, max(losses, default=0.0))

    def dwarfs(self, other: "Size", factor: float) -> bool:
        pairs = zip(self, other, strict=True)
        return math.isnan(self.norm) or any(0 < factor * theirs < ours for ours, theirs in pairs)


@dataclass(eq=False)
class _Case:
    since: float
    """Its latest opinion."""
    batches: set[int] = field(default_factory=set)
    opinions: dict[int, Size] = field(default_factory=dict)
    """By seat."""
    has_good_witness: bool = False


class Referee:
    def __init__(self, ledger: Ledger, roster: Roster) -> None:
        self._ledger, self._roster = ledger, roster
        self._cases: list[_Case] = []
        self._peaks: dict[int, Size] = {}
        """By seat, the latest last. Those of seats that have gone still set a standard."""
        self._first_sizes: dict[int, Size] = {}
        self._first_deadline: float | None = None
        self._spare_until = -math.inf
        self.marks: defaultdict[int, float] = defaultdict(float)
        self.unsound: dict[int, str] = {}
        """By seat: what is wrong with its results."""

    def can_judge(self, seat: int, push: Push, took: float, is_alone: bool, now: float) -> bool:
        """A generation's first push waits a little for a second, to be compared with."""
        if self._peaks or push.diverged:
            return True
        self._first_sizes[seat] = Size.of(push)
        self._first_deadline = self._first_deadline or now + max(took, _FIRST_WAIT_SECONDS)
        return is_alone or len(self._first_sizes) > 1 or now >= self._first_deadline

    def stands(self, seat: int, push: Push, now: float) -> bool:
        """If not, the push must not count, and its batches go to whoever asks for a `case`."""
        size, batches = Size.of(push), {result.batch for result in push.batches}
        cases = [case for case in self._open_cases() if case.batches & batches]
        if not size.dwarfs(self._standard(seat), OUTLIER):
            for case in (case for case in cases if case.batches <= batches):
                self._mark_contradicted(case, seat, size)
            self.marks[seat] *= _MARKS_FADE
            self._raise_peaks([seat], size)
            return True
        case = cases[0] if cases else _Case(now)
        case.has_good_witness |= self._is_trusted(seat, besides=case)
        if seat not in case.opinions:
            case.opinions[seat], case.since = size, now
        is_confirmed = len(case.opinions) >= (2 if case.has_good_witness else _ENOUGH_OPINIONS)
        if is_confirmed or not self._has_judge(case, now):
            if not push.diverged:
                self._raise_peaks([*self._peaks, seat], size)
            return True
        case.batches |= batches
        self._ledger.withhold(batches)
        self._cases += [] if cases else [case]
        return False

    def case(self, seat: int, now: float) -> list[int]:
        """The batches that this seat should compute before any others."""
        for case in self._open_cases() if seat not in self.unsound else ():
            waiting = sorted(batch for batch in case.batches if not self._is_in_hand(batch, now))
            if waiting and not (seat in case.opinions and self._has_judge(case, now)):
                return waiting
        return []

    def doubted(self, seat: int) -> list[int]:
        """The batches of the open cases in which it has spoken."""
        return [b for case in self._open_cases() if seat in case.opinions for b in case.batches]

    def is_sidelined(self, seat: int) -> bool:
        cases = sum(seat in case.opinions for case in self._open_cases())
        return seat in self.unsound or cases >= _MOST_OPEN_CASES

    def wants_spare(self, now: float) -> bool:
        for case in self._open_cases():
            if now < self._spare_until or not self._judges(case, now):
                self._spare_until = now + SPARE_SECONDS
        return now < self._spare_until

    def reason(self, now: float) -> str:
        for case in self._open_cases():
            if not self._judges(case, now):
                return Waiting(f"waiting for another worker to check batch {min(case.batches)}")
        return ""

    def _open_cases(self) -> list[_Case]:
        for case in self._cases:
            case.batches = {b for b in case.batches if not self._ledger.is_settled(b)}
        self._cases = [case for case in self._cases if case.batches]
        return self._cases

    def _is_in_hand(self, batch: int, now: float) -> bool:
        return not all(self._roster.is_overdue(s, now) for s in self._ledger.holders(batch))

    def _judges(self, case: _Case, now: float) -> set[int]:
        members = map(self._roster.members.__getitem__, self._roster.punctual(now))
        seats = {member.seat for member in members if not member.is_stuck}
        return seats - case.opinions.keys() - self.unsound.keys()

    def _has_judge(self, case: _Case, now: float) -> bool:
        roster, judges = self._roster, self._judges(case, now)
        if now > case.since + SPARE_SECONDS:
            return any(roster.attendance.is_busy(seat, now) for seat in judges)
        return bool(judges) or roster.expects_another(besides={*case.opinions, *self.unsound})

    def _is_trusted(self, seat: int, besides: _Case) -> bool:
        has_case = any(seat in case.opinions for case in self._cases if case is not besides)
        return seat in self._peaks and self.marks[seat] < 0.5 and not has_case

    def _standard(self, seat: int) -> Size:
        known = self._peaks if self._peaks.keys() - {seat} else self._first_sizes | self._peaks
        sizes = [size for other, size in known.items() if other != seat] or [*self._peaks.values()]
        columns = [size.norm for size in sizes], [size.loss for size in sizes]
        return Size(
            *(median_low([value for value in column if value] or [0]) for column in columns)
        )

    def _raise_peaks(self, seats: Iterable[int], size: Size) -> None:
        for seat in seats:
            norm, loss = self._peaks.pop(seat, size)
            self._peaks[seat] = Size(
                max(norm * _PEAKS_FADE, size.norm), max(loss * _PEAKS_FADE, size.loss)
            )
        if len(self._peaks) > _PEAKS_KEPT:
            del self._peaks[next(iter(self._peaks))]

    def _mark_contradicted(self, case: _Case, judge: int, sound: Size) -> None:
        for seat, size in case.opinions.items():
            if seat != judge and size.dwarfs(sound, CONTRADICTION):
                self.marks[seat] += 1
                others = (m.seat for m in self._roster.members.values() if m.seat != seat)
                if self.marks[seat] >= UNSOUND_MARKS + 2 * min(self.marks[s] for s in others):
                    what = "NaN or infinity" if math.isnan(size.norm) else "wildly large results"
                    self.unsound[seat] = f"it keeps getting {what} where other workers do not"
                    self._spare_until = -math.inf
