"""One worker's `run.files`: which version of each file it has, and how it takes on another's."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rainband.errors import RainbandError
from rainband.job.returned import (
    PROJECT,
    History,
    ReturnedFile,
    begins_with,
    includes,
    merged,
    name_fault,
)
from rainband.text import printable
from rainband.trainer.files import reading
from rainband.trainer.files.project import ProjectFolder
from rainband.trainer.files.reading import Stamp


@dataclass(frozen=True, eq=False)
class Version:
    history: History
    stamp: Stamp | None
    """None for a file that has been deleted."""
    is_sure: bool = True
    """Any later write would change the stamp."""

    @property
    def size(self) -> int:
        return self.stamp.size if self.stamp else 0


class Folder:
    """Only one thread may change `versions`."""

    def __init__(self, path: Path, project: ProjectFolder | None = None) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self.path, self._project = path.resolve(), project
        self.versions: dict[str, Version] = {}
        self._author, self._changes = secrets.token_hex(6), 0
        self._said: set[str] = set()

    def locate(self, name: str) -> Path:
        """Where the file of this name lies, or is to be put."""
        own = self.path / name
        if self._project and name.startswith(PROJECT) and not os.path.lexists(own):
            return self._project.path / name.removeprefix(PROJECT)
        return own

    def scan(self, deletions_count: bool = True) -> None:
        """Gives each file that has changed a new version."""
        found = self._project.scan(self.refuse) if self._project else {}
        found |= reading.scan(self.path, self.refuse)
        for name, stamp in found.items():
            known = self.versions.get(name)
            if not (known and known.is_sure and known.stamp == stamp):
                self._note(name, stamp)
        for name in self.versions.keys() - found.keys():
            if self.versions[name].stamp and reading.is_gone(self.locate(name)):
                if deletions_count and not name_fault(name):
                    self._note(name, None)
                else:
                    del self.versions[name]

    def holds(self, content: ReturnedFile) -> bool:
        with suppress(OSError), self.locate(content.name).open("rb") as file:
            return reading.holds(file, content)
        return False

    def merge(
        self, theirs: ReturnedFile, history: History, fetch: Callable[[Path], object], is_kept: bool
    ) -> None:
        """Takes on another's version, unless ours has changes that it lacks. It has none if it
        `is_kept`, which is to say that it was stored as it is.

        If this fails, our history stays without theirs, so our file can never replace it.
        """
        if fault := name_fault(name := theirs.name):
            raise RainbandError(fault)
        ours, path = self.versions.get(name), self.locate(name)
        if ours and includes(ours.history, history):
            return
        is_outdated = not (ours and ours.stamp) or is_kept or includes(history, ours.history)
        if is_outdated and not self.holds(theirs):
            self._write(path, fetch)
        elif not is_outdated:
            with path.open("rb") as file:
                if not begins_with(file, theirs):
                    return
        history = merged(history, ours.history) if ours else history
        self.versions[name] = Version(history, Stamp.of(path.stat()), is_sure=False)

    def merge_deletion(self, name: str, history: History, is_kept: bool) -> None:
        ours = self.versions.get(name)
        if ours is None:
            self.versions[name] = Version(history, None)
        elif not includes(ours.history, history) and (is_kept or includes(history, ours.history)):
            self.locate(name).unlink(missing_ok=True)
            self.versions[name] = Version(history, None)

    def forget(self, name: str) -> None:
        self.locate(name).unlink(missing_ok=True)
        self.versions.pop(name, None)

    def refuse(self, name: str, why: str) -> None:
        self.say(name, "is not sent back", why)

    def say(self, name: str, outcome: str, why: str | Exception) -> None:
        """Each line only once."""
        shown = "run.files" if name == "." else f"run.files/{name}".replace("\n", "\\n")
        line = printable(f"{shown} {outcome}: {getattr(why, 'strerror', None) or why}")
        if line not in self._said:
            self._said.add(line)
            print(line, flush=True)

    def _note(self, name: str, stamp: Stamp | None) -> None:
        self._changes += 1
        before = self.versions[name].history if name in self.versions else {}
        history = {**before, self._author: self._changes}
        self.versions[name] = Version(history, stamp, is_sure=not (stamp and stamp.is_fresh))

    def _write(self, target: Path, fetch: Callable[[Path], object]) -> None:
        with tempfile.TemporaryDirectory(dir=self.path.parent) as scratch:
            fetch(draft := Path(scratch, "draft"))
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.exists() and not target.is_symlink():
                shutil.copyfile(draft, target)  # in place, since the user's code may have it open
            else:
                draft.replace(target)
