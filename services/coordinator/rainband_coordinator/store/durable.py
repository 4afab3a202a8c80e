"""Files that appear whole or not at all, and are on the disk once they have appeared."""

import asyncio
import hashlib
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Self


class Draft:
    """A file being received. It is removed unless `keep` is called.

    `check` gets the size of each write, and the file's size after it, and may refuse by raising.
    """

    def __init__(self, folder: Path, check: Callable[[int, int], None]) -> None:
        self._check = check
        self.path = folder / uuid.uuid4().hex
        self._file = self.path.open("xb", buffering=0)
        self._digest = hashlib.sha256()
        self.size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
        self.path.unlink(missing_ok=True)

    @property
    def sha256(self) -> str:
        return self._digest.hexdigest()

    async def write(self, data: bytes) -> None:
        if data:
            self._check(len(data), self.size + len(data))
            await asyncio.to_thread(self._write, data)

    async def copy(self, source: Path) -> None:
        with source.open("rb") as file:
            while data := await asyncio.to_thread(file.read, 1 << 20):
                await self.write(data)

    async def sync(self) -> None:
        await asyncio.to_thread(os.fsync, self._file.fileno())

    def keep(self, path: Path) -> None:
        """After `sync`."""
        rename(self.path, path)

    def _write(self, data: bytes) -> None:
        self._digest.update(data)
        self.size += len(data)
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest) :]


def write_small(path: Path, data: bytes) -> None:
    draft = path.with_name(path.name + ".draft")
    draft.write_bytes(data)
    _sync(draft)
    rename(draft, path)


def mark(path: Path) -> None:
    """An empty file."""
    path.touch()
    _sync(path.parent)


def rename(source: Path, target: Path) -> None:
    source.replace(target)
    _sync(target.parent)


def make_folder(path: Path) -> None:
    """Its parent must be there, so that nothing brings back a folder that has been deleted."""
    if not path.is_dir():
        path.mkdir()
        _sync(path.parent)


def link(source: Path, target: Path) -> None:
    """A second name for a file that never changes, or a copy where links are not to be had."""
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)
        _sync(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
