"""Shares out the disk under `--state`, so that what one run stores cannot fail another.

A checkpoint goes only once the next is whole, so each active run has a claim to room for two.
Nothing else may use that room, and a run's further checkpoints stay only while there is more.
"""

import errno
import shutil
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile

from rainband.errors import LimitError, RainbandError
from rainband.records import Point
from rainband_coordinator.decide.cluster import Cluster
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import Event, Failure, Run
from rainband_coordinator.store.state_folder import StateFolder

NO_ROOM = "No space left on device, but for what is kept for checkpoints"
_ROW_BYTES = 40
_LOG_BYTES = 4 << 20
"""What SQLite lets its log grow to."""
_MOST_LEFT_BYTES = 10**9
_ESTIMATE_SECONDS = 1.0
_BLAMELESS_BYTES = 10**6
"""A run that has stored less is not what has filled the disk."""
_STATE_FACTOR = 3
"""Until a run has a checkpoint, one is taken to be so many times its model, as with Adam."""


class Room:
    def __init__(self, folder: StateFolder, cluster: Cluster) -> None:
        self._folder, self._cluster = folder, cluster
        self._counted: dict[str, tuple[int, int]] = {}
        """By run, how many checkpoints it has, and the bytes of one."""
        self._arrived: Counter[str] = Counter()
        """By run, the bytes of its next one that are on the disk."""
        self._recorded: Counter[str] = Counter()
        """By run, roughly the bytes of its metrics and output since the start."""
        self._told: set[str] = set()
        self._estimate, self._estimate_expires = 0, 0.0
        """The spare bytes as last measured, less all that has been asked for since."""

    def check(self, size: int, held: int) -> None:
        """For anything but a checkpoint. Raises LimitError unless `size` more bytes may be written
        by someone who then has `held`.

        Whoever has much must leave as much free, up to a limit. So the one who fills the disk is
        the first to be refused, while others still have room for their logs.
        """
        if self._is_ample(size):
            return
        if self._spare(self._cluster.active) - size < min(held, _MOST_LEFT_BYTES):
            raise LimitError(f"the coordinator cannot use its --state folder: {NO_ROOM}")

    def take(self, life: Lifecycle, what: str, size: int, held: int) -> None:
        """The same for a run, which is saved and then fails if it is to blame."""
        try:
            self.check(size, held)
        except LimitError as error:
            if held >= _BLAMELESS_BYTES:
                advice = "delete other runs or make room, and resume it"
                life.give_up(Failure(message=f"cannot store {what}: {error}; {advice}"))
            raise

    def admitted(
        self, life: Lifecycle, points: Iterable[Point], events: Iterable[Event]
    ) -> tuple[list[Point], list[Event]]:
        """A run's metrics and output, or else one notice that they are lost."""
        run, points, events = life.run, list(points), list(events)
        size = sum(_ROW_BYTES + len(event.text) for event in events)
        size += sum(_ROW_BYTES + len(name) for point in points for name in point.values)
        try:
            if size:
                self.take(life, "its metrics and output", size, self._recorded[run.id] + size)
        except LimitError as error:
            text = f"some metrics or output are lost: {error}"
            notices = [] if run.id in self._told else [Event(run.id, "notice", text)]
            self._told.add(run.id)
            return [], notices
        self._recorded[run.id] += size
        return points, events

    def is_tight(self, life: Lifecycle, size: int) -> bool:
        """Whether a run's older checkpoints should make way for so many more bytes of its next."""
        if self._is_ample(size):
            return False
        count, each = self._checkpoints(life.run)
        others = (other for other in self._cluster.active if other is not life)
        return count > 1 and self._spare(others) - size < min(count * each, _MOST_LEFT_BYTES)

    def check_checkpoint(self, life: Lifecycle, size: int) -> None:
        """Where the claims cannot all be met, those of earlier runs come first."""
        if self._is_ample(size):
            return
        earlier = list(takewhile(lambda each: each is not life, self._cluster.active))
        if self._spare(earlier) + _LOG_BYTES < size <= self._spare([]) + _LOG_BYTES:
            raise OSError(errno.ENOSPC, f"{NO_ROOM} of earlier runs")

    def note_arrived(self, run: Run, size: int) -> None:
        """Bytes of a checkpoint, or with a negative `size` of one that broke off."""
        if run.origin:
            self._arrived[run.id] = max(self._arrived[run.id] + size, 0)

    def recount(self, run: Run, is_whole: bool = False) -> None:
        """Its checkpoints have changed. With `is_whole`, by the one that was arriving."""
        self._counted.pop(run.id, None)
        self._estimate_expires = 0.0
        if is_whole:
            del self._arrived[run.id]

    def forget(self, run: Run) -> None:
        self.recount(run, is_whole=True)
        del self._recorded[run.id]
        self._told.discard(run.id)

    def _is_ample(self, size: int) -> bool:
        """Whether so much would be left that no rule applies. That is the usual case, and then a
        report or a chunk costs neither a system call nor a walk through the runs."""
        if (now := time.monotonic()) >= self._estimate_expires:
            self._estimate = self._spare(self._cluster.active)
            self._estimate_expires = now + _ESTIMATE_SECONDS
        self._estimate -= size
        return self._estimate >= _MOST_LEFT_BYTES

    def _spare(self, claimants: Iterable[Lifecycle]) -> int:
        claims = sum(self._claim(life.run) for life in claimants)
        return shutil.disk_usage(self._folder.root).free - _LOG_BYTES - claims

    def _claim(self, run: Run) -> int:
        count, each = self._checkpoints(run)
        return max((2 - count) * each - self._arrived[run.id], 0)

    def _checkpoints(self, run: Run) -> tuple[int, int]:
        if not (run.origin and run.saved):
            return 0, 0
        if not run.saved.name:
            return 0, _STATE_FACTOR * (run.origin.model_bytes + run.origin.table_bytes)
        if run.id not in self._counted:
            files, each = self._folder.files(run), 0
            with suppress(RainbandError, OSError):  # whoever needs it will say what is wrong
                each = sum(part.size for part in files.checkpoints.manifest(run.saved.name).shards)
            self._counted[run.id] = len(files.restorable()), each
        return self._counted[run.id]
