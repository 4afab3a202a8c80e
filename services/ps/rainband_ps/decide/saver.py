"""When a checkpoint is taken: now and then during training, and once at a generation's end."""

from collections.abc import Callable
from dataclasses import dataclass

from rainband.job.position import RunPosition
from rainband.spec import Checkpoint
from rainband_ps.decide import log as commits
from rainband_ps.decide.evaluation import crosses

CHECKPOINT_SECONDS = 60.0


@dataclass(frozen=True)
class SavePoint:
    """What shard 0 adds to the checkpoint at a `Save` commit."""

    position: RunPosition
    last: bool = False
    complete: bool = False
    stopped: bool = False


class Saver:
    def __init__(
        self,
        settings: Checkpoint,
        log: commits.Log,
        position: Callable[[], RunPosition],
        step: int,
        now: float,
    ) -> None:
        self._interval, self._log, self._position = settings.interval, log, position
        self._is_resumable = settings.resumable
        self._step, self._time = step, now
        self._unconfirmed: int | None = None
        self.pending: dict[int, SavePoint] = {}
        """By commit, for the caller to take."""

    def confirm(self, commit: int) -> None:
        """The coordinator has that checkpoint. Until then none is taken, to bound memory."""
        if self._unconfirmed is not None and commit >= self._unconfirmed:
            self._unconfirmed = None

    def save_if_due(self, step: int, now: float) -> None:
        if self._interval is None:
            due = now - self._time >= CHECKPOINT_SECONDS
        else:
            due = crosses(self._interval, self._step, step)
        if due:
            self._save(step, now)

    def save_if_older(self, wanted: int, step: int, now: float) -> None:
        """For an export, which wants the weights of that step or a later one."""
        if self._step < wanted <= step:
            self._save(step, now)

    def save_now(self, step: int, now: float) -> None:
        """Even if another is on its way to the coordinator."""
        if self._step < step:
            self._unconfirmed = None
            self._save(step, now)

    def end(self, complete: bool, stopped: bool) -> None:
        commit = self._log.emit(commits.Save(complete and not self._is_resumable, is_last=True))
        self.pending[commit] = SavePoint(self._position(), True, complete, stopped)

    def _save(self, step: int, now: float) -> None:
        if self._unconfirmed is None:
            self._unconfirmed = self._log.emit(commits.Save())
            self.pending[self._unconfirmed] = SavePoint(self._position())
            self._step, self._time = step, now
