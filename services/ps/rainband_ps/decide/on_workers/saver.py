"""Checkpoints that a worker takes, when shard 0 asks it to."""

from collections.abc import Container

from rainband.job.position import RunPosition
from rainband_ps.decide.saver import Saver

_NOTHING = RunPosition(generation=-1)


class WorkerSaver(Saver):
    """Where `Saver` would take a checkpoint, this one notes that one is wanted."""

    is_wanted = False
    ending: tuple[bool, bool] | None = None
    """Whether the run is complete, and whether it was stopped, once the generation is over."""
    _taker = 0

    def begin(self, newest: RunPosition) -> None:
        self.newest = newest
        """Of the newest checkpoint that the coordinator has."""
        self.urgent_steps: set[int] = set()
        """Nothing goes on from any of these until it has been saved."""
        self._ordered: dict[int, RunPosition] = {}
        self._count = self._newest_number = 0
        self._numbers: dict[int, list[int]] = {}
        """By seat, its latest two orders."""

    @property
    def under_way(self) -> RunPosition | None:
        return self._ordered[self._unconfirmed] if self._unconfirmed else None

    def order(self, session: int, seat: int, position: RunPosition, step: int, now: float) -> int:
        """Gives the checkpoint's number, which stands for a commit."""
        self._unconfirmed = self._count = self._count + 1
        self._ordered[self._count], self._taker = position, session
        self._numbers[seat] = [*self._numbers.get(seat, ())[-1:], self._count]
        self._step, self._time, self.is_wanted = step, now, False
        return self._count

    def confirm(self, commit: int) -> None:
        super().confirm(commit)
        if commit in self._ordered:
            self.newest, self._newest_number = self._ordered[commit], commit
        self._ordered = {number: each for number, each in self._ordered.items() if number > commit}

    def distrust(self, seat: int) -> None:
        """Its state has proved wrong, so what it has saved is no state of the run's."""
        for number in self._numbers.pop(seat, ()):
            if number == self._newest_number:
                self.newest, self.is_wanted = _NOTHING, True
            elif number in self._ordered:
                self._ordered[number], self.is_wanted = _NOTHING, True

    def give_up_unless_in(self, sessions: Container[int]) -> None:
        if self._unconfirmed and self._taker not in sessions:
            self._unconfirmed, self.is_wanted = None, True

    def save_now(self, step: int, now: float) -> None:
        self.urgent_steps.add(step)

    def end(self, complete: bool, stopped: bool) -> None:
        self.ending = complete, stopped

    def _save(self, step: int, now: float) -> None:
        self.is_wanted = True
