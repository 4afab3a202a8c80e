"""The files that one run has sent back, on disk.

No name that a run chose becomes a path here. Each file has a folder under the SHA-256 of its name,
with its bytes under their own SHA-256 and a receipt that gives both. Replacing the receipt is what
replaces the file, and a folder is `.partial` until it has one and while it is being removed.
"""

import hashlib
import shutil
from dataclasses import asdict
from io import BufferedReader
from pathlib import Path

from rainband.errors import LimitError, NotFoundError
from rainband.job.returned import Listing, ReturnedFile
from rainband.job.sealed import seal, unseal
from rainband.text import abridged
from rainband_coordinator.store.checkpoints import PARTIAL
from rainband_coordinator.store.durable import Draft, make_folder, rename, write_small
from rainband_coordinator.store.integrity import DamagedError, reading

_RECEIPT = "receipt.json"


class Returned:
    """Making one reads every receipt. Its calls wait for the disk, and must not overlap."""

    def __init__(self, folder: Path, owner: str) -> None:
        self._folder, self._owner = folder, owner
        self.listing = Listing()
        self.damage: dict[Path, DamagedError] = {}
        """By the folder of each file whose receipt is lost."""
        for home in (path for path in folder.glob("*") if path.suffix != PARTIAL):
            try:
                self.listing.add(self._read_receipt(home))
            except DamagedError as error:
                self.damage[home] = error

    def owner_of(self, name: str) -> str:
        return f"{name} of {self._owner}"

    def check_room(self, name: str, size: int) -> None:
        if refusal := self.listing.refusal(name, size):
            raise LimitError(refusal)

    def put(self, name: str, draft: Draft, replaces: str) -> ReturnedFile:
        """Gives what is stored now: a file whose SHA-256 is not `replaces` stays as it is."""
        old, new = self.listing.get(name), ReturnedFile(name, draft.size, draft.sha256)
        if old and old.sha256 not in (replaces, new.sha256):
            return old
        self.check_room(name, new.size)
        home = self._home(name)
        place = home if home.exists() else home.with_suffix(PARTIAL)
        make_folder(self._folder)
        make_folder(place)
        draft.keep(place / new.sha256)
        write_small(place / _RECEIPT, seal(asdict(new)))
        if place != home:
            rename(place, home)
        self.listing.add(new)
        self.damage.pop(home, None)
        for path in home.iterdir():
            if path.name not in (new.sha256, _RECEIPT):
                path.unlink()
        return new

    def remove(self, file: ReturnedFile) -> None:
        """Unless another version of it is stored."""
        if self.listing.get(file.name) == file:
            home = self._home(file.name)
            shutil.rmtree(leftover := home.with_suffix(PARTIAL), ignore_errors=True)
            rename(home, leftover)
            self.listing.discard(file.name)
            shutil.rmtree(leftover)

    def open(self, name: str) -> tuple[ReturnedFile, BufferedReader]:
        """It is yet to be verified, and stays readable even if it is replaced meanwhile."""
        if (file := self.listing.get(name)) is None:
            raise NotFoundError(f"{self._owner} has no file {abridged(name, 200)!r}")
        path = self._home(name) / file.sha256
        with reading(self.owner_of(name), path):
            return file, path.open("rb")

    def _home(self, name: str) -> Path:
        return self._folder / hashlib.sha256(name.encode()).hexdigest()

    def _read_receipt(self, home: Path) -> ReturnedFile:
        with reading(self._owner, home / _RECEIPT):
            data = (home / _RECEIPT).read_bytes()
        try:
            return ReturnedFile(**unseal(data))
        except (TypeError, ValueError):
            raise DamagedError(self._owner, home / _RECEIPT, "is not what was written") from None
