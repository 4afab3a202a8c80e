"""Keeps the mirror current. Only its own thread ever waits for the bucket."""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple, TypeVar

import structlog

from rainband import stores
from rainband.hosting.restoring import SIGNPOST
from rainband.records import Mirror
from rainband_coordinator.operate.backup import prepare_copy
from rainband_coordinator.operate.coordinator import Coordinator, cause_of
from rainband_coordinator.store.mirror import MirrorFolder, Note
from rainband_coordinator.store.snapshot import snapshot
from rainband_coordinator.store.state_folder import StateFolder

log = structlog.get_logger()
T = TypeVar("T")

_POLL_SECONDS, _RETRY_SECONDS = 0.25, 5.0
_HISTORY_SECONDS = 30.0
"""Metrics, output and returned files wait this long. A decision or a checkpoint does not."""
_IDLE_SECONDS = 600.0
_SIGNING_SECONDS = 3_600.0
_DATABASE_SHARE = 0.1
"""Of the time, for copying and sending the database, which always goes whole."""


def take_over(folder: StateFolder) -> str:
    """Before the database is opened: if the folder is a fresh copy of a mirror, it becomes ours.

    Gives the URL of the mirror that the folder has, or has come from.
    """
    if (folder.root / SIGNPOST).exists():
        prepare_copy(folder.database, keeps_workers=True)
        Note.of_successor(folder.root).write(folder.root)
        (folder.root / SIGNPOST).unlink()
    return Note.read(folder.root).url


class _Moment(NamedTuple):
    time: float
    decisions: int
    changes: int


class Mirroring:
    def __init__(self, coordinator: Coordinator, url: str, address: str, has_tls: bool) -> None:
        """Nodes are sent after the next head only under TLS, where it must prove who it is."""
        self._coordinator, self._has_tls = coordinator, has_tls
        self._mirror = MirrorFolder(url, coordinator.folder.root, address)
        self._copied: _Moment | None = None
        """The one whose state the mirror has."""
        self._current_at = 0.0
        """When it was last known to have all of the state."""
        self._fault, self._signed_at = "", -math.inf
        coordinator.mirror_status = self.status

    def status(self) -> Mirror:
        now, copied, lag = self._now(), self._copied, None
        if copied:
            lag = 0.0 if now.changes == copied.changes else now.time - self._current_at
        is_behind = not copied or now.decisions != copied.decisions
        return Mirror(stores.shown(self._mirror.url), lag, self._fault, is_behind)

    async def keep_current(self) -> None:
        while True:
            rest = _POLL_SECONDS
            try:
                if self._is_due():
                    rest = max(rest, await self._copy() / _DATABASE_SHARE)
                    self._fault = ""
            except Exception as error:
                if cause_of(error) != self._fault:
                    log.error("cannot update the mirror", why=cause_of(error))
                self._fault, rest = cause_of(error), _RETRY_SECONDS
            await asyncio.sleep(rest)

    async def catch_up(self, seconds: float) -> None:
        """Before shutting down."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.status().is_behind and not self._fault:  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)

    def _now(self) -> _Moment:
        database = self._coordinator.database
        return _Moment(time.monotonic(), database.decisions, database.changes)

    def _is_due(self) -> bool:
        now, copied = self._now(), self._copied
        if copied and now.changes == copied.changes:
            self._current_at = now.time
        if not copied or self._fault or now.decisions != copied.decisions:
            return True
        is_busy = now.changes != copied.changes or self._coordinator.cluster.active
        return now.time > copied.time + (_HISTORY_SECONDS if is_busy else _IDLE_SECONDS)

    async def _copy(self) -> float:
        """Gives the seconds that were spent on the database."""
        coordinator, mirror = self._coordinator, self._mirror
        await _in_a_thread(mirror.claim)
        if self._has_tls and time.monotonic() > self._signed_at + _SIGNING_SECONDS:
            coordinator.signposts = await _in_a_thread(mirror.signposts)
            self._signed_at = time.monotonic()
            coordinator.reassigned.fire()
        moment = self._now()
        async with snapshot(coordinator.folder, coordinator.token, mirror.sent) as taken:
            coordinator.database.erase()
            seconds = time.monotonic() - moment.time
            seconds += await _in_a_thread(lambda: mirror.update(taken))
        self._copied, self._current_at = moment, moment.time
        return seconds


async def _in_a_thread(work: Callable[[], T]) -> T:
    """One of its own, since the loop's would be waited for at the end."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
