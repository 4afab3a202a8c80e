"""Room that is kept on the disk, so that decisions can still be stored once it is full."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_BYTES = 8 << 20
"""Twice what SQLite lets its log grow to, all of which may have to move into the database."""
_STEP = 64 << 10


class Reserve:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._size = 0

    def fill(self) -> None:
        """As far as there is room."""
        if self._size < _BYTES:
            with suppress(OSError), self._path.open("ab") as file:
                while self._size < _BYTES:
                    os.posix_fallocate(file.fileno(), self._size, _STEP)
                    self._size += _STEP

    @contextmanager
    def released(self) -> Iterator[None]:
        """What the block leaves is taken back at once, before whatever filled the disk takes it."""
        with suppress(OSError):
            os.truncate(self._path, 0)
        self._size = 0
        try:
            yield
        finally:
            self.fill()
