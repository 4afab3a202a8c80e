"""A rank's working folder: filled with the run's files at a start, and captured between steps."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from rainband.errors import NotFoundError
from rainband.job.captures import Provenance
from rainband.job.returned import name_fault
from rainband.node.run_files import RunFiles
from rainband.text import printable
from rainband.trainer.files import reading
from rainband.trainer.files.project import ProjectFolder
from rainband.trainer.files.reading import Stamp


class Copy(NamedTuple):
    path: Path
    written_ns: int


@dataclass
class Capture:
    """What has changed since the one before."""

    files: dict[str, Copy] = field(default_factory=dict)
    deleted: set[str] = field(default_factory=set)
    """Files, and whole folders."""
    spool: Path | None = None
    """Holds the copies, and is for the sender to remove."""
    has_gaps: bool = False
    """The script has ended in the middle of a file."""

    def __bool__(self) -> bool:
        return bool(self.files or self.deleted)


class _StillWriting(Exception):
    """A thread of the script's is in the middle of a file."""


class RankFolder:
    def __init__(self, path: Path) -> None:
        self._project = ProjectFolder(path, prefix="")
        self._path = self._project.path
        self._known: dict[str, Stamp] = {}
        self._digests: dict[str, bytes] = {}
        """Of those that were so new that a further write might not change their stamps."""
        self._cut_short: dict[str, Stamp] = {}
        self._said: set[str] = set()

    def restore(self, remote: RunFiles) -> dict[str, int]:
        """Gives the step at which each file was written, by its path."""
        stored = [(Provenance.of(history), file.name) for file, history in remote.list_returned()]
        steps = {}
        # A script may look for its newest snapshot by any of a file's times.
        for origin, name in sorted(stored, key=lambda each: each[0].written_ns):
            if not (origin.is_unconfirmed or name_fault(name)):
                try:
                    (path := self._path / name).parent.mkdir(parents=True, exist_ok=True)
                    remote.fetch_returned(name, path)
                except NotFoundError as error:  # it is damaged
                    path.unlink()
                    self.say(name, f"was not fetched: {error}")
                    continue
                for each in (path, *path.parents[: name.count("/")]):
                    os.utime(each, ns=(origin.written_ns, origin.written_ns))
                steps[str(path)] = origin.step
        self._known = self._scan()
        return steps

    def leave_out_downloads(self) -> None:
        """At the first step."""
        self._project.leave_out_downloads(besides=self._known)

    def capture(self) -> Capture | None:
        """While the script stands still. None if the folder does not."""
        found, capture = self._scan(), Capture()
        try:
            for name in self._whole(found, is_last=False):
                capture.spool = capture.spool or Path(tempfile.mkdtemp(dir=self._path.parent))
                capture.files[name] = self._copy(name, found[name], capture)
        except (_StillWriting, OSError) as error:
            if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
                self.say(str(error.filename), f"cannot be copied to be sent: {error.strerror}")
            shutil.rmtree(capture.spool, ignore_errors=True) if capture.spool else None
            return None
        return self._note(found, capture)

    def capture_last(self) -> Capture:
        """Once the script has ended, so that nothing needs a copy."""
        found, self._cut_short = self._scan(), {}
        paths = {name: self._path / name for name in self._whole(found, is_last=True)}
        files = {name: Copy(path, path.stat().st_mtime_ns) for name, path in paths.items()}
        return self._note(found, Capture(files, has_gaps=bool(self._cut_short)))

    def forget(self, names: Iterable[str]) -> None:
        """These files or folders were not stored, so the next capture is to have them again."""
        self._known |= dict.fromkeys(names, Stamp(0, 0, 0))

    def say(self, name: str, outcome: str) -> None:
        """Each line only once."""
        if (line := printable(f"{name} {outcome}".replace("\n", "\\n"))) not in self._said:
            self._said.add(line)
            print(line, flush=True)

    def _scan(self) -> dict[str, Stamp]:
        return self._project.scan(lambda name, why: self.say(name, f"is not sent back: {why}"))

    def _whole(self, found: dict[str, Stamp], is_last: bool) -> list[str]:
        """The files that have changed, but for any that has been left half written."""
        names = []
        for name, stamp in found.items():
            if not self._has_changed(name, stamp):
                continue
            if fault := name_fault(name) or _unreadable(self._path / name):
                self.say(name, f"is not sent back: {fault}")
            elif not reading.is_cut_short(self._path / name):
                names.append(name)
            elif is_last:
                self._cut_short[name] = stamp
                self.say(name, "is not sent back: it is only half written")
            elif self._cut_short.get(name) != stamp:
                self._cut_short[name] = stamp
                raise _StillWriting
        return names

    def _has_changed(self, name: str, stamp: Stamp) -> bool:
        if self._known.get(name) != stamp:
            return True
        if name not in self._digests:
            return False
        is_fresh = stamp.is_fresh
        if _digest(self._path / name) != self._digests[name]:
            return True
        if not is_fresh:
            del self._digests[name]
        return False

    def _copy(self, name: str, stamp: Stamp, capture: Capture) -> Copy:
        assert capture.spool is not None
        path, copy = self._path / name, capture.spool / str(len(capture.files))
        shutil.copyfile(path, copy)
        now = Stamp.of(status := path.stat())
        is_a_log = now.inode == stamp.inode and now.size > stamp.size
        if now != stamp and not is_a_log:
            raise _StillWriting
        return Copy(copy, status.st_mtime_ns)

    def _note(self, found: dict[str, Stamp], capture: Capture) -> Capture:
        for name, copy in capture.files.items():
            self._known[name] = found[name]
            self._digests.pop(name, None)
            if found[name].is_fresh:
                self._digests[name] = _digest(copy.path)
        gone = [n for n in self._known.keys() - found.keys() if reading.is_gone(self._path / n)]
        for name in gone:
            del self._known[name]
        capture.deleted = self._outermost(gone)
        return capture

    def _outermost(self, gone: Collection[str]) -> set[str]:
        """A folder that has gone takes with it what other ranks had written there."""
        chains = ([*map(str, PurePosixPath(name).parents[-2::-1]), name] for name in gone)
        return {
            next((each for each in chain if not (self._path / each).is_dir()), chain[-1])
            for chain in chains
        }


def _unreadable(path: Path) -> str | None:
    return None if os.access(path, os.R_OK) else "it cannot be read"


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
