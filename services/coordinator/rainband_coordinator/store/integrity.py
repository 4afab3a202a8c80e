"""Tells a stored file that is whole from one that is not what was written."""

import asyncio
import errno
import hashlib
import os
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

from rainband.errors import RainbandError

_LOST = (errno.EIO, errno.EISDIR, errno.ENOTDIR, errno.EBADMSG)
"""Other errors, such as a lack of permission or of descriptors, say nothing about the file."""
_IDLE_SECONDS = 60.0
MISMATCH = "does not match its checksum"


class DamagedError(RainbandError):
    """A stored file is not what was written. `owner` is whose it is, as in "run first"."""

    def __init__(self, owner: str, path: Path, fault: str) -> None:
        super().__init__(f"{owner} has a damaged file: {path} {fault}")


@contextmanager
def reading(owner: str, path: Path) -> Iterator[None]:
    """Turns the errors that mean that the file is lost into DamagedError."""
    try:
        yield
    except FileNotFoundError:
        raise DamagedError(owner, path, "is missing") from None
    except OSError as error:
        if error.errno in _LOST:
            raise DamagedError(owner, path, f"cannot be read ({error.strerror})") from None
        raise


@dataclass
class _Reading:
    sha256: asyncio.Future[str]
    wanted_at: float

    def holds_at(self, now: float) -> bool:
        if not self.sha256.done():
            return True
        return now < self.wanted_at + _IDLE_SECONDS and not self.sha256.exception()


class Verifier:
    """Nodes fetch a file in many ranges, so requests in close succession share one reading."""

    def __init__(self) -> None:
        self._readings: dict[tuple[int, ...], _Reading] = {}
        self._swept_at = time.monotonic()

    @asynccontextmanager
    async def open(
        self, owner: str, path: Path, sha256: str | None
    ) -> AsyncIterator[BufferedReader]:
        """Without a `sha256`, the file need only be there."""
        with reading(owner, path):
            file = path.open("rb")
        with file:
            if sha256:
                await self.verify(owner, file, sha256)
            yield file

    async def check(self, owner: str, path: Path, sha256: str | None) -> None:
        async with self.open(owner, path, sha256):
            pass

    async def verify(self, owner: str, file: BufferedReader, sha256: str) -> None:
        with reading(owner, Path(file.name)):
            if await self._sha256_of(file.fileno()) != sha256:
                raise DamagedError(owner, Path(file.name), MISMATCH)

    async def _sha256_of(self, fd: int) -> str:
        status, now = os.fstat(fd), time.monotonic()
        version = status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
        if now > self._swept_at + _IDLE_SECONDS:
            self._readings = {k: v for k, v in self._readings.items() if v.holds_at(now)}
            self._swept_at = now
        if not (version in self._readings and self._readings[version].holds_at(now)):
            # The reading may outlast this request, and so its descriptor.
            digest = asyncio.get_running_loop().run_in_executor(None, _digest, os.dup(fd))
            self._readings[version] = _Reading(digest, now)
        shared = self._readings[version]
        try:
            return await asyncio.shield(shared.sha256)
        finally:
            shared.wanted_at = time.monotonic()


def _digest(fd: int) -> str:
    with os.fdopen(fd, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
