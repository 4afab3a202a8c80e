"""A run's returned files in a local folder, where the user may have put files of their own.

A record beside the folder has the name and the SHA-256 of each file that was written. Only a file
that still matches it is ever replaced or removed.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from rainband.disk.sealed import seal, unseal
from rainband.disk.writing import write_atomically, writing
from rainband.job.returned import FOLDER, Listing, ReturnedFile, earlier_names, name_fault

Fetch = Callable[[str, Path], ReturnedFile | None]
"""Writes the named file to the path, and gives None if it cannot be had."""


class OutFiles:
    def __init__(self, parent: Path, record: Path) -> None:
        self.path, self._record = parent / FOLDER, record

    def replace(
        self,
        files: Iterable[ReturnedFile],
        fetch: Fetch,
        warn: Callable[[str], None],
        is_complete: bool = True,
    ) -> None:
        """Makes these the files that are here, in the place of any that were written before.

        Unless the list `is_complete`, none is removed, since ours may be the last good copy.
        """
        wanted = Listing()
        for file in files:
            if refusal := wanted.refusal(file.name, file.size):
                warn(f"the file {file.name!r} is left out: {refusal}")
            else:
                wanted.add(file)
        ours = self._read_record()
        unlisted = {entry for entry in ours if entry[0] not in wanted}
        self._remove(unlisted if is_complete else ())
        # First, so that whatever an interruption leaves is still known to be ours.
        self._write_record(ours | {(name, file.sha256) for name, file in wanted.items()})
        written = set() if is_complete else unlisted
        for name, file in wanted.items():
            found = _sha256(self.path / name)
            if found == file.sha256:
                written.add((name, found))
                continue
            if (name, found) not in ours:
                self._make_way(name, wanted, warn)
            if fetched := fetch(name, self.path / name):
                written.add((name, fetched.sha256))
        self._remove(entry for entry in ours - written if entry[0] in wanted)
        self._write_record(written)

    def _make_way(self, name: str, wanted: Listing, warn: Callable[[str], None]) -> None:
        """Renames what has this name, or is a file where the name needs a folder."""
        path = self.path / name
        needed = [self.path / parent for parent in Path(name).parents]
        blocking = [each for each in needed if os.path.lexists(each) and not each.is_dir()]
        for own in blocking or [path] * os.path.lexists(path):
            top = self.path.parent
            others = (top / each for each in earlier_names(own.relative_to(top).as_posix()))
            taken = {self.path / each for each in wanted}
            new = next(each for each in others if not (each in taken or os.path.lexists(each)))
            with writing(new):
                own.rename(new)
            warn(f"{own} was not as Rainband left it, and is kept as {new.name}")

    def _remove(self, entries: Iterable[tuple[str, str]]) -> None:
        """Along with the folders that this leaves empty."""
        for name, sha256 in entries:
            if _sha256(path := self.path / name) == sha256:
                with writing(path):
                    path.unlink()
                with contextlib.suppress(OSError):
                    for parent in Path(name).parents:
                        (self.path / parent).rmdir()

    def _read_record(self) -> set[tuple[str, str]]:
        """If it is unreadable, every file is taken for the user's."""
        try:
            entries = unseal(self._record.read_bytes())["files"]
            return {(name, sha256) for name, sha256 in entries if not name_fault(name)}
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return set()

    def _write_record(self, entries: set[tuple[str, str]]) -> None:
        if entries:
            write_atomically(self._record, [seal({"files": sorted(entries)})])
        else:
            with contextlib.suppress(OSError):
                self._record.unlink()
                self._record.parent.rmdir()


def _sha256(path: Path) -> str:
    """Empty for anything but a file that can be read."""
    if path.is_file() and not path.is_symlink():
        with contextlib.suppress(OSError), path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return ""
