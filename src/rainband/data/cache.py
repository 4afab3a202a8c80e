"""Copies of remote files on this machine's disk, which all of an account's trainers share.

Whoever uses a copy, or writes its draft, holds a shared lock on it, and only what nobody holds is
removed. Locks end with their process, so a kill leaves at most a draft, which goes like any copy.
"""

import hashlib
import os
import shutil
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rainband.data import remote
from rainband.data.file import File
from rainband.disk import xdg
from rainband.disk.locks import Lock
from rainband.disk.writing import writing
from rainband.errors import DataError

_LOW_WATER = 0.9
"""Of the limit. Clearing more than is needed saves going through the folder for every file."""


class NoRoom(Exception):
    """The files that are in use leave none for one that can wait."""


class Copy:
    """It stays on the disk until this is dropped."""

    def __init__(self, path: Path) -> None:
        import fcntl  # here, so that Windows can read files on its own disk

        self.path, descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        if not os.fstat(descriptor).st_nlink:  # removed while we waited
            raise FileNotFoundError(path)
        os.utime(descriptor)


def private_folder() -> Path:
    folder = xdg.cache_home() / "rainband" / "data"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)
    return folder


def copy_of(file: File, limit: int, can_wait: bool = False) -> Copy:
    """The store must confirm the file to this process, even if there is a copy already."""
    if file.size > limit:
        raise DataError(
            f"{file} takes {file.size / 1e9:.3g} GB, and cache_gb is {limit / 1e9:.3g}; raise it"
        )
    name = f"{file.size}-{(digest := hashlib.sha256(file.identity).hexdigest())}"
    with writing(xdg.cache_home() / "rainband" / "data", DataError):
        folder = private_folder()
        for part in ("copies", "locks"):
            (folder / part).mkdir(exist_ok=True)
        if not (copy := _held(path := folder / "copies" / name)):
            with _alone(folder / "locks" / digest[:3]):  # so that it is downloaded once
                if not (copy := _held(path)):
                    return _download(file, path, limit, can_wait)
    remote.check(file)
    return copy


def _held(path: Path) -> Copy | None:
    with suppress(FileNotFoundError):
        return Copy(path)
    return None


def _download(file: File, path: Path, limit: int, can_wait: bool) -> Copy:
    with _alone(path.parent.with_name("used")) as tally:
        # It may overstate, as after a failed download, until the folder is next gone through.
        used = int(os.pread(tally, 32, 0) or 0)
        limit = min(limit, (used + shutil.disk_usage(path.parent).free) // 2)
        if not used or used + file.size > limit:
            used = _clear(path.parent, limit - file.size)
        has_room = used + file.size <= limit or not can_wait
        os.pwrite(tally, b"%32d" % (used + file.size * has_room), 0)
        if not has_room:
            raise NoRoom
        (draft := path.with_suffix(".draft")).touch()
        held = Copy(draft)
    try:
        remote.download(file, held.path)
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        return Copy(draft.replace(path))
    finally:
        draft.unlink(missing_ok=True)


def _clear(folder: Path, most: int) -> int:
    """Removes what was used longest ago. Gives the bytes that remain, with those still to come."""
    entries = []
    for path in folder.glob("[0-9]*-*"):
        used_at = 0
        with suppress(FileNotFoundError):  # a draft that has just been finished still counts
            used_at = path.stat().st_mtime_ns
        entries.append((used_at, int(path.name.partition("-")[0]), path))
    used = sum(size for _, size, _ in entries)
    for _, size, path in sorted(entries):
        if used <= most * _LOW_WATER:
            break
        with suppress(BlockingIOError, FileNotFoundError), Lock(path):
            path.unlink()
            used -= size
    return used


@contextmanager
def _alone(path: Path) -> Iterator[int]:
    import fcntl

    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # or a child forked meanwhile would keep it
        os.close(descriptor)
