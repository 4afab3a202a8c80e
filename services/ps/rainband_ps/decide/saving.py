"""When a checkpoint is due, and what the run asks of whoever takes it."""

from typing import Protocol

from rainband_ps.decide.evaluation import crosses

CHECKPOINT_SECONDS = 60.0


class SaveTimer:
    def __init__(self, interval: int | None, step: int, now: float) -> None:
        self._interval, self._time = interval, now
        self.step = step
        """Of the latest checkpoint that was begun."""

    def is_due(self, step: int, now: float) -> bool:
        if self._interval is None:
            return now - self._time >= CHECKPOINT_SECONDS
        return crosses(self._interval, self.step, step)

    def restart(self, step: int, now: float) -> None:
        self.step, self._time = step, now


class Saver(Protocol):
    """Until the coordinator has one checkpoint no other is taken, to bound memory."""

    def save(self, now: float) -> None:
        """Of the current step, when that is next possible."""

    def save_urgently(self, now: float) -> None:
        """Of the current step, even if another is on its way to the coordinator."""

    def end(self, complete: bool, stopped: bool) -> None:
        """The generation's last."""
