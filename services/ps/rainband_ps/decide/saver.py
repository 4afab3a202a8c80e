"""When a checkpoint is cut: now and then during training, and once at a generation's end."""

from collections.abc import Callable
from dataclasses import dataclass

from rainband.spec import Checkpoint
from rainband_ps.decide import commits
from rainband_ps.decide.evaluation import crosses
from rainband_ps.decide.tally import Standing

CHECKPOINT_SECONDS = 60.0


@dataclass(frozen=True)
class Cut:
    """What shard 0 adds to the checkpoint at a `Save` commit."""

    standing: Standing
    last: bool = False
    complete: bool = False
    stopped: bool = False


class Saver:
    def __init__(
        self,
        settings: Checkpoint,
        log: commits.Log,
        standing: Callable[[], Standing],
        step: int,
        now: float,
    ) -> None:
        self._interval, self._log, self._standing = settings.interval, log, standing
        self._step, self._time = step, now
        self._unconfirmed: int | None = None
        self.cuts: dict[int, Cut] = {}
        """By commit, for the caller to take."""
        self.has_ended = False

    def confirm(self, commit: int) -> None:
        """The coordinator has that cut, whole. Until then no other is made, to bound memory."""
        if self._unconfirmed is not None and commit >= self._unconfirmed:
            self._unconfirmed = None

    def cut_if_due(self, step: int, now: float) -> None:
        if self._interval is None:
            due = now - self._time >= CHECKPOINT_SECONDS
        else:
            due = crosses(self._interval, self._step, step)
        if due:
            self._cut(step, now)

    def cut_if_older(self, wanted: int, step: int, now: float) -> None:
        """For an export, which wants the weights of that step or a later one."""
        if self._step < wanted <= step and not self.has_ended:
            self._cut(step, now)

    def end(self, complete: bool = False, stopped: bool = False) -> None:
        if not self.has_ended:
            self.has_ended = True
            commit = self._log.emit(commits.Save(weights_only=complete))
            self.cuts[commit] = Cut(self._standing(), True, complete, stopped)

    def _cut(self, step: int, now: float) -> None:
        if self._unconfirmed is None:
            self._unconfirmed = self._log.emit(commits.Save())
            self.cuts[self._unconfirmed] = Cut(self._standing())
            self._step, self._time = step, now
