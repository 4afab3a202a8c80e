"""The trainers of one run that take far too long, and how many spare workers that is worth."""

from collections.abc import Collection, Container
from dataclasses import dataclass

LOADING_SECONDS = 15.0
"""A trainer that has not opened the data by then is late."""
HUNG_SECONDS = 600.0
"""One that is late for so long, while the run goes on without it, is taken to hang."""
ENDING_SECONDS = 30.0
"""How long a run that is to end waits for one that is late."""
STRANDED_SECONDS = 30.0
"""How long one that is late keeps the run's only state from a worker that could go on."""
_PATIENCE_GROWTH = 4


@dataclass(frozen=True)
class _Stall:
    since: float
    step: int


class Stalls:
    def __init__(self) -> None:
        self.late: dict[int, _Stall] = {}
        """By seat, the longest first."""
        self._seated_at: dict[int, float] = {}
        self._ending_since: float | None = None
        self._asked_to_end_at: float | None = None
        self._stranded_since: float | None = None
        self._cut_since: float | None = None
        self._stranded_patience = STRANDED_SECONDS

    def note(
        self,
        seats: Collection[int],
        loading: Collection[int],
        overdue: Collection[int],
        step: int,
        now: float,
    ) -> None:
        self._seated_at = {seat: self._seated_at.get(seat, now) for seat in seats}
        slow = [seat for seat in loading if self.age(seat, now) > LOADING_SECONDS]
        late = dict.fromkeys(seat for seat in (*slow, *overdue) if seat in seats)
        self.late = {seat: stall for seat, stall in self.late.items() if seat in late}
        for seat in late:
            self.late.setdefault(seat, _Stall(now, step))

    def age(self, seat: int, now: float) -> float:
        return now - self._seated_at.get(seat, now)

    def note_links(self, is_cut: bool, now: float) -> None:
        self._cut_since = _since(self._cut_since, is_cut, now)

    def spares(self, now: float) -> int:
        """Each takes longer to earn than the last: if all are late, the work is just slow.

        A cut link is worth one, since only another worker can show whose fault it is.
        """
        count = 0
        for stall in self.late.values():
            if now - stall.since < LOADING_SECONDS * (_PATIENCE_GROWTH**count - 1):
                break
            count += 1
        return max(count, self._cut_since is not None and now - self._cut_since > LOADING_SECONDS)

    def outlived(self, seats: Container[int], seconds: float, step: int, now: float) -> list[int]:
        """Those of `seats` that have been late for so long, while the run went on without them."""
        late = ((seat, at) for seat, at in self.late.items() if seat in seats)
        return [seat for seat, at in late if step > at.step and now - at.since > seconds]

    def ending_for(self, is_ending: bool, now: float) -> float:
        self._asked_to_end_at = since = _since(self._asked_to_end_at, is_ending, now)
        return 0.0 if since is None else now - since

    def outstayed(self, is_ending: bool, is_stranded: bool, now: float) -> bool:
        """Whether the run can wait no longer for those that are late."""
        self._ending_since = _since(self._ending_since, is_ending, now)
        self._stranded_since = _since(self._stranded_since, is_stranded, now)
        if not self.late:
            return False
        stranded = 0 if self._stranded_since is None else now - self._stranded_since
        if stranded > self._stranded_patience:
            self._stranded_patience *= _PATIENCE_GROWTH  # the step may really be that long
            self._stranded_since = None
            return True
        return self._ending_since is not None and now - self._ending_since > ENDING_SECONDS


def _since(since: float | None, holds: bool, now: float) -> float | None:
    return (now if since is None else since) if holds else None
