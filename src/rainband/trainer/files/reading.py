"""Reads a folder that the user's code may be writing to at the same time."""

import hashlib
import os
import stat
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from rainband.job.returned import ReturnedFile, begins_with, chunks
from rainband.tensors.tensorfile import WIDTHS, read_index

_CLOCK_TICK_NS = 20_000_000
_ZIP_MARK = b"PK\x03\x04"


class Stamp(NamedTuple):
    """Changes with a file's content."""

    inode: int
    size: int
    changed_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_ino, status.st_size, max(status.st_ctime_ns, status.st_mtime_ns))

    @property
    def is_fresh(self) -> bool:
        """Another write within the same tick of the file system's clock would not show."""
        return abs(time.time_ns() - self.changed_ns) < _CLOCK_TICK_NS


def scan(
    root: Path, refuse: Callable[[str, str], None], skips: Callable[[str], bool] = lambda _: False
) -> dict[str, Stamp]:
    """The ordinary files by name. `refuse` gets the name of anything else, and why."""
    found, folders = {}, [""]
    while folders:
        prefix = folders.pop()
        for entry in _entries(root, prefix, refuse):
            if skips(name := prefix + entry.name):
                continue
            try:
                if entry.is_dir(follow_symlinks=False):
                    folders.append(name + "/")
                elif entry.is_symlink() and not Path(os.path.realpath(entry)).is_relative_to(root):
                    refuse(name, "it is a link that leads out of the folder")
                elif stat.S_ISREG((status := entry.stat()).st_mode):
                    found[name] = Stamp.of(status)
                else:
                    refuse(name, "it is not an ordinary file, nor a link to one")
            except OSError as error:
                if os.path.lexists(entry):
                    refuse(name, f"it cannot be read ({error.strerror})")
    return found


def _entries(root: Path, prefix: str, refuse: Callable[[str, str], None]) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(root / prefix) as entries:
            return list(entries)
    except FileNotFoundError:
        return []
    except OSError as error:
        refuse(prefix or ".", f"it cannot be read ({error.strerror})")
        return []


def is_gone(path: Path) -> bool:
    """False for a file that merely cannot be looked at."""
    try:
        return stat.S_ISDIR(path.lstat().st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return True
    except OSError:
        return False


def is_cut_short(path: Path) -> bool:
    """As far as its format shows: `torch.save` writes a zip file, whose index comes last."""
    with path.open("rb") as file:
        size = os.fstat(descriptor := file.fileno()).st_size
        if file.read(len(_ZIP_MARK)) == _ZIP_MARK:
            return not zipfile.is_zipfile(file)
        if path.suffix != ".safetensors":
            return not size and path.suffix in (".pt", ".pth", ".ckpt")
        try:
            index = read_index(lambda offset, count: os.pread(descriptor, count, offset))
        except ValueError:
            return True
        known = (entry for entry in index.entries.values() if entry.dtype in WIDTHS)
        return any(entry.offset + entry.size > size for entry in known)


def holds(file: BinaryIO, content: ReturnedFile) -> bool:
    return os.fstat(file.fileno()).st_size == content.size and begins_with(file, content)


def pieces(file: BinaryIO, seen: Stamp, old: ReturnedFile | None) -> Iterator[bytes | str]:
    """Its chunks, and then their SHA-256 if they are the file as it was `seen`."""
    digest = hashlib.sha256()
    for chunk in chunks(file, seen.size):
        digest.update(chunk)
        yield chunk
    if _is_intact(file, seen, ReturnedFile("", seen.size, digest.hexdigest()), old):
        yield digest.hexdigest()


def _is_intact(file: BinaryIO, seen: Stamp, read: ReturnedFile, old: ReturnedFile | None) -> bool:
    """Whether what was `read` is the file as it was `seen`, and no part of a later one.

    A log may never hold still for long enough. It is known by growing, and by still beginning with
    its `old` content.
    """
    now = Stamp.of(os.fstat(file.fileno()))
    if now == seen:
        return True
    has_grown = now.inode == seen.inode and now.size > seen.size
    is_log = has_grown and old is not None and old.size > 0 and begins_with(file, old)
    return is_log and begins_with(file, read)
