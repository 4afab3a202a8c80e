"""Shard 0 holds the lead's files that the coordinator has yet to get, and passes them on.

So they outlive the lead, and the next lead can start from them without the coordinator.
"""

import hashlib
import threading
from collections.abc import Callable, Iterator
from contextlib import closing

import structlog

from rainband.errors import LimitError, RainbandError
from rainband.job import returned
from rainband.job.returned import Change, includes
from rainband.node.run_files import RunFiles
from rainband.rpc.channels import CHUNK_BYTES

log = structlog.get_logger()


class Relay:
    """It goes on after its shard has been closed, since it may have the last copy of a file."""

    def __init__(self, connect: Callable[[], RunFiles]) -> None:
        self._connect = connect
        self._lock = threading.Lock()
        self._held: list[Change] = []
        """Oldest first. Two of one name are by leads that did not know of each other's."""
        self._is_sending = False

    def hold(self, change: Change) -> None:
        if fault := returned.name_fault(change.name):
            raise LimitError(fault)
        with self._lock:
            if any(_replaces(each, change) for each in self._held):
                return
            held = [each for each in self._held if not _replaces(change, each)] + [change]
            size = sum(len(each.data or b"") for each in held)
            if size > returned.MAX_RELAYED_BYTES or len(held) > returned.MAX_FILES:
                raise LimitError(
                    f"a server holds at most {returned.MAX_RELAYED_BYTES / 1e6:g} MB, in "
                    f"{returned.MAX_FILES:,} files"
                )
            self._held = held
            if not self._is_sending:
                self._is_sending = True
                threading.Thread(target=self._pass_on, daemon=True).start()

    def held(self) -> list[Change]:
        with self._lock:
            return list(self._held)

    def _pass_on(self) -> None:
        with closing(self._connect()) as remote:
            while change := self._next():
                try:
                    _deliver(change, remote)
                except RainbandError as error:  # a lead gets the same refusal, and prints it
                    log.warning("a run's file was refused", file=change.name, why=str(error))
                with self._lock:
                    self._held = [each for each in self._held if each is not change]

    def _next(self) -> Change | None:
        with self._lock:
            self._is_sending = bool(self._held)
            return next(iter(self._held), None)


def _replaces(new: Change, old: Change) -> bool:
    return new.name == old.name and includes(new.history, old.history)


def _deliver(change: Change, remote: RunFiles) -> None:
    if (data := change.data) is None:
        remote.remove_returned(change.name, change.history)
        return

    def pieces() -> Iterator[bytes | str]:
        yield from (data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES))
        yield hashlib.sha256(data).hexdigest()

    remote.put_returned(change.name, len(data), change.history, pieces)
