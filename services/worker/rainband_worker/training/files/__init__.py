"""`run.files`: a folder on every worker, of which the coordinator keeps the lead's."""

import hashlib
import math
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rainband.errors import LimitError, NotFoundError, RainbandError, StateError, UnreachableError
from rainband.job.returned import Listing, ReturnedFile, earlier_names, name_fault
from rainband.node.attachment import RunFiles
from rainband.text import printable
from rainband_worker.training.files import reading
from rainband_worker.training.files.reading import Stamp

_WAIT_SECONDS = 1.0
_SCANNING_SHARE, _WAITING_SHARE = 0.01, 0.1
"""Of the trainer's time, in the long run."""
_BURST_SECONDS = 60.0
_RETRY_SECONDS = 30.0
_FLUSH_PASSES = 5


class ReturnedFiles:
    """For one thread to call. A file that cannot travel gets a printed line, and nothing raises."""

    def __init__(self, folder: Path, remote: RunFiles) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder.resolve()
        self._remote = remote
        self._is_lead = False
        self._stored = Listing()
        """What the coordinator has, as far as we know."""
        self._shared: dict[str, Stamp | None] = {}
        """Those of them that are here too, each with the stamp that says it has not changed."""
        self._refused: dict[str, tuple[Stamp | None, float]] = {}
        """Until when each is not tried again, unless it changes."""
        self._said: set[str] = set()
        self._sender: threading.Thread | None = None
        self._rested_at = -math.inf
        """When the time that `send` has taken will have been made up for."""

    def take_over(self) -> None:
        """This trainer has become the lead. Fetches what the leads before it have written."""
        self._await_sender()
        self.path.mkdir(parents=True, exist_ok=True)
        before, shared, self._is_lead = self._stored, self._shared, True
        with self._reporting(".", "was not fetched"):
            self._stored, self._shared = Listing(self._remote.list_returned()), {}
            untouched = {name for name in shared if self._holds(before[name])}
            for name in untouched - self._stored.keys():
                (self.path / name).unlink()
            for stored in list(self._stored.values()):
                with self._reporting(stored.name, "was not fetched"):
                    self._merge(stored, gives_way=stored.name in untouched)

    def step_down(self) -> None:
        self._is_lead = False

    def send(self) -> None:
        """Starts on what has changed, and waits a little, so that small files are safe."""
        start = time.monotonic()
        if not self._is_lead or self._is_sending or start < self._rested_at - _BURST_SECONDS:
            return
        changes = self._changes()
        scanned = time.monotonic()
        if changes:
            self._sender = threading.Thread(target=self._pass_on, args=[changes], daemon=True)
            self._sender.start()
            self._sender.join(_WAIT_SECONDS)
        cost = (scanned - start) / _SCANNING_SHARE + (time.monotonic() - scanned) / _WAITING_SHARE
        self._rested_at = max(self._rested_at, start) + cost

    def flush(self) -> None:
        """Returns once the coordinator has everything, or has been given up on."""
        self._await_sender()
        self._refused.clear()
        for _ in range(_FLUSH_PASSES):
            if not (self._is_lead and (changes := self._changes())):
                return
            if not self._pass_on(changes):
                return
        for name in self._changes():
            if not (name in self._stored and self._holds(self._stored[name])):
                self._refuse(name, "it was still being written")

    @property
    def _is_sending(self) -> bool:
        return self._sender is not None and self._sender.is_alive()

    def _await_sender(self) -> None:
        if self._sender:
            self._sender.join()

    def _changes(self) -> dict[str, Stamp | None]:
        """None stands for a file that has been deleted."""
        found, now = reading.scan(self.path, self._refuse), time.monotonic()
        changes: dict[str, Stamp | None] = {
            name: stamp for name, stamp in found.items() if self._shared.get(name) != stamp
        }
        for name in self._shared.keys() - found.keys():
            if reading.is_gone(self.path / name):
                changes[name] = None
        for name, (stamp, until) in self._refused.items():
            if name in changes and changes[name] == stamp and now < until:
                del changes[name]
        return changes

    def _pass_on(self, changes: dict[str, Stamp | None]) -> bool:
        """False if the coordinator has been given up on."""

        def turn(name: str) -> tuple[int, int]:
            # An old file goes only after its successor has come, unless that needs its room.
            if (stamp := changes[name]) is None:
                return 1, 0
            return 2 if self._stored.refusal(name, stamp.size) else 0, stamp.size

        for name in sorted(changes, key=turn):
            if not self._is_lead:
                break
            try:
                if stamp := changes[name]:
                    self._upload(name, stamp)
                else:
                    self._remote.remove_returned(self._stored[name])
                    self._stored.discard(name)
                    del self._shared[name]
            except (FileNotFoundError, StateError):
                pass  # it has changed meanwhile, as the next scan will show
            except (OSError, RainbandError) as error:
                self._refuse(name, _cause(error))
                self._refused[name] = changes[name], time.monotonic() + _RETRY_SECONDS
                if isinstance(error, UnreachableError):
                    return False
        return True

    def _upload(self, name: str, stamp: Stamp) -> None:
        if refusal := self._stored.refusal(name, stamp.size):
            raise LimitError(refusal)
        old, is_fresh, sent = self._stored.get(name), stamp.is_fresh, list[ReturnedFile]()

        def pieces() -> Iterator[bytes | str]:
            digest = hashlib.sha256()
            with suppress(OSError, ValueError):  # the latter once a refusal has closed the file
                for chunk in reading.chunks(file, stamp.size):
                    if not self._is_lead:
                        return
                    digest.update(chunk)
                    yield chunk
                sent.append(ReturnedFile(name, stamp.size, digest.hexdigest()))
                if self._is_lead and reading.is_intact(file, stamp, sent[-1], old):
                    yield digest.hexdigest()

        with (self.path / name).open("rb") as file:
            while not (name in self._shared and old and reading.holds(file, old)):
                old = self._remote.put_returned(name, stamp.size, old.sha256 if old else "", pieces)
                if old == sent[-1]:
                    break
                # A former lead has stored this since we took over.
                if not reading.begins_with(file, old):
                    self._keep_beside(old)
        assert old is not None
        self._stored.add(old)
        self._shared[name] = None if is_fresh else stamp

    def _merge(self, stored: ReturnedFile, gives_way: bool) -> None:
        """Leaves the comparing of our file with the stored one to the next scan."""
        if fault := name_fault(stored.name):
            raise RainbandError(fault)
        path = self.path / stored.name
        if not path.exists() or (gives_way and not self._holds(stored)):
            self._stored.add(self._fetch(stored.name, path))
        else:
            with path.open("rb") as file:
                is_contained = reading.begins_with(file, stored)
            if not is_contained:
                # Should this fail, the coordinator will refuse to replace a file that we omit.
                self._stored.discard(stored.name)
                self._keep_beside(stored)
                self._stored.add(stored)
        self._shared[stored.name] = None

    def _keep_beside(self, stored: ReturnedFile) -> None:
        """Stores it under another name, before our own file takes its place."""
        free = (name for name in earlier_names(stored.name) if name not in self._stored)
        name = next(name for name in free if not os.path.lexists(self.path / name))
        if refusal := self._stored.refusal(name, stored.size):
            raise LimitError(f"an earlier lead's file has its name, and cannot move: {refusal}")
        with suppress(NotFoundError):  # it is damaged, or has gone
            self._fetch(stored.name, self.path / name)
            self._upload(name, Stamp.of((self.path / name).stat()))

    def _fetch(self, name: str, target: Path) -> ReturnedFile:
        with tempfile.TemporaryDirectory(dir=self.path.parent) as scratch:
            fetched = self._remote.fetch_returned(name, draft := Path(scratch, "draft"))
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.exists() and not target.is_symlink():
                shutil.copyfile(draft, target)  # in place, since the user's code may have it open
            else:
                draft.replace(target)
        return fetched

    def _holds(self, content: ReturnedFile) -> bool:
        with suppress(OSError), (self.path / content.name).open("rb") as file:
            return reading.holds(file, content)
        return False

    @contextmanager
    def _reporting(self, name: str, outcome: str) -> Iterator[None]:
        try:
            yield
        except (OSError, RainbandError) as error:
            self._say(name, outcome, _cause(error))

    def _refuse(self, name: str, why: str) -> None:
        self._say(name, "is not sent back", why)

    def _say(self, name: str, outcome: str, why: str) -> None:
        shown = "run.files" if name == "." else f"run.files/{name}".replace("\n", "\\n")
        if (line := printable(f"{shown} {outcome}: {why}")) not in self._said:
            self._said.add(line)
            print(line, flush=True)


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
