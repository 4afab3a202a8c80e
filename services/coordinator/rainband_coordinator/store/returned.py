"""The files that one run has sent back, on disk.

No name that a run chose becomes a path here. Each file has a folder under the SHA-256 of its name,
with its bytes under their own SHA-256 and a receipt that gives both. Replacing the receipt is what
replaces the file, and a folder is `.partial` until it has one and while it is being removed.

A file is replaced only by one that was made from it or begins with it. Otherwise both are kept.
"""

import hashlib
import shutil
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from io import BufferedReader
from pathlib import Path

from rainband.disk.sealed import seal, unseal
from rainband.errors import LimitError, NotFoundError
from rainband.job.returned import (
    MAX_FILES,
    History,
    Listing,
    ReturnedFile,
    begins_with,
    earlier_names,
    includes,
)
from rainband.text import abridged
from rainband_coordinator.store.checkpoints import PARTIAL
from rainband_coordinator.store.durable import Draft, link, make_folder, rename, write_small
from rainband_coordinator.store.integrity import DamagedError, reading

_RECEIPT = "receipt.json"


class Returned:
    """Making one reads every receipt. Its calls wait for the disk, and must not overlap."""

    def __init__(self, folder: Path, owner: str) -> None:
        self._folder, self._owner = folder, owner
        self.listing = Listing()
        self.histories: dict[str, History] = {}
        """Also of the files that were removed last, so that no late copy brings one back."""
        self.damage: dict[Path, DamagedError] = {}
        """By the folder of each file whose receipt is lost."""
        self.sorted_out: object = None
        """Of a torchrun script: what was known when its captures were last sorted out."""
        for home in (path for path in folder.glob("*") if path.suffix != PARTIAL):
            try:
                file, history = self._read_receipt(home)
                self.listing.add(file)
                self.histories[file.name] = history
            except DamagedError as error:
                self.damage[home] = error

    def owner_of(self, name: str) -> str:
        return f"{name} of {self._owner}"

    def check_room(self, name: str, size: int) -> int:
        """Gives the bytes that the run's files would come to."""
        if refusal := self.listing.refusal(name, size):
            raise LimitError(refusal)
        return self.listing.bytes_with(name, size)

    def has(self, name: str, history: History) -> bool:
        """Whether this version has come already, or a later one."""
        return name in self.histories and includes(self.histories[name], history)

    def put(self, name: str, draft: Draft, history: History) -> None:
        if self.has(name, history):
            return
        self.check_room(name, draft.size)
        old = self.listing.get(name)
        if old and not (includes(history, self.histories[name]) or _begins(draft.path, old)):
            self._keep_beside(old)
        self._store(ReturnedFile(name, draft.size, draft.sha256), history, draft.keep)

    def remove(self, name: str, history: History) -> None:
        """Unless the stored version is one that the remover did not know."""
        if includes(history, self.histories.get(name, {})):
            self._remove(name)
            self.histories.pop(name, None)
            self.histories[name] = history
            if len(self.histories) > 2 * MAX_FILES:
                del self.histories[next(old for old in self.histories if old not in self.listing)]

    def copy(self, name: str, target: str, history: History) -> None:
        """In the place of whatever has that name."""
        file = self.listing[name]
        self.check_room(target, file.size)
        source, new = self._home(name) / file.sha256, ReturnedFile(target, file.size, file.sha256)
        self._store(new, history, lambda path: None if path.exists() else link(source, path))

    def discard(self, name: str) -> None:
        """Whichever version it is."""
        self._remove(name)
        self.histories.pop(name, None)

    def open(self, name: str) -> tuple[ReturnedFile, BufferedReader]:
        """It is yet to be verified, and stays readable even if it is replaced meanwhile."""
        if (file := self.listing.get(name)) is None:
            raise NotFoundError(f"{self._owner} has no file {abridged(name, 200)!r}")
        path = self._home(name) / file.sha256
        with reading(self.owner_of(name), path):
            return file, path.open("rb")

    def _remove(self, name: str) -> None:
        if name in self.listing:
            home = self._home(name)
            shutil.rmtree(leftover := home.with_suffix(PARTIAL), ignore_errors=True)
            rename(home, leftover)
            self.listing.discard(name)
            shutil.rmtree(leftover)

    def _keep_beside(self, old: ReturnedFile) -> None:
        path = self._home(old.name) / old.sha256
        if not (path.exists() and _begins(path, old)):
            return  # it is damaged
        name = next(name for name in earlier_names(old.name) if name not in self.listing)
        if refusal := self.listing.refusal(name, old.size):
            raise LimitError(f"an earlier lead's file has its name, and cannot move: {refusal}")
        moved = ReturnedFile(name, old.size, old.sha256)
        self._store(moved, {old.sha256: 1}, partial(link, path))

    def _store(self, new: ReturnedFile, history: History, fill: Callable[[Path], None]) -> None:
        home = place = self._home(new.name)
        if not home.exists():
            shutil.rmtree(place := home.with_suffix(PARTIAL), ignore_errors=True)
        make_folder(self._folder)
        make_folder(place)
        fill(place / new.sha256)
        write_small(place / _RECEIPT, seal(asdict(new) | {"history": dict(history)}))
        if place != home:
            rename(place, home)
        self.listing.add(new)
        self.histories[new.name] = history
        self.damage.pop(home, None)
        for path in home.iterdir():
            if path.name not in (new.sha256, _RECEIPT):
                path.unlink()

    def _home(self, name: str) -> Path:
        return self._folder / hashlib.sha256(name.encode()).hexdigest()

    def _read_receipt(self, home: Path) -> tuple[ReturnedFile, History]:
        with reading(self._owner, home / _RECEIPT):
            data = (home / _RECEIPT).read_bytes()
        try:
            fields = unseal(data)
            history = fields.pop("history", None)
            file = ReturnedFile(**fields)
            return file, history or {file.sha256: 1}  # earlier releases kept none
        except (TypeError, ValueError):
            raise DamagedError(self._owner, home / _RECEIPT, "is not what was written") from None


def _begins(path: Path, content: ReturnedFile) -> bool:
    with path.open("rb") as file:
        return begins_with(file, content)
