"""Keeps two processes from using one folder."""

import os
import weakref
from pathlib import Path


class Lock:
    """Holds a file or a folder until it is released or dropped, or the process ends in any way.

    Raises BlockingIOError if another holds it, and another OSError where it cannot be locked.
    """

    def __init__(self, path: Path) -> None:
        import fcntl  # here, so that on Windows a command gets as far as saying what it needs

        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)  # NFS needs RDWR
        self.release = weakref.finalize(self, os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.release()
            raise

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.release()


def lock_state(folder: Path) -> Lock:
    """Makes a private folder if there is none, and holds the file `lock` in it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder / "lock").touch()
    return Lock(folder / "lock")
