"""Reads from a store, and tries again after a failure that may pass."""

import errno
import io
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any, TypeVar

from rainband import stores
from rainband.data.file import File
from rainband.errors import DataError, RainbandError

T = TypeVar("T")
U = TypeVar("U")

PAUSES: Sequence[float] = 0.25, 0.5, 1, 2, 4, 8, 16
_PATIENCE = 60.0
"""Seconds from the first failure. A store's package may itself take long over each try."""
_LASTING = RainbandError, FileNotFoundError, PermissionError, ValueError, MemoryError
_THREADS, _QUEUED = 16, 256
_BLOCK = 1 << 16

_stores: dict[int, object] = {}
"""A forked child must never collect one, which would close its parent's connections."""


def _locate(url: str) -> tuple[Any, str]:
    try:
        store, path = stores.locate(url)
    except RainbandError as error:  # another machine may have the package
        raise DataError(str(error)) from None
    _stores[id(store)] = store
    return store, path


def ask(url: str, request: Callable[[Any, str], T], verb: str = "read") -> T:
    """`request` takes the store and the path in it."""
    store, path = _locate(url)
    deadline = None
    with stores.reaching(url, verb, DataError):
        for pause in PAUSES:
            try:
                return request(store, path)
            except Exception as error:
                deadline = deadline or time.monotonic() + _PATIENCE
                if _is_lasting(error) or time.monotonic() > deadline:
                    raise
            time.sleep(pause)
        return request(store, path)


def look_at(url: str) -> File:
    return File.in_store(url, ask(url, lambda store, path: store.info(path)))


def check(file: File) -> None:
    """That it is as it was, on a disk or in a store."""
    place = file.place
    file.check_against(look_at(place) if isinstance(place, str) else File.on_disk(place))


def download(file: File, target: Path) -> None:
    def copy(store: Any, path: str) -> None:
        store.get_file(path, str(target))
        check(file)  # afterwards, so that no change can come between the check and the copy
        if (size := target.stat().st_size) != file.size:
            raise OSError(f"{size:,} of its {file.size:,} bytes arrived")

    ask(str(file.place), copy)


def open_in_place(file: File) -> IO[bytes]:
    """For a header or a footer. Only the parts that are read are fetched."""
    if isinstance(file.place, Path):
        return file.place.open("rb")
    return io.BufferedReader(_Ranges(file.place, file.size))


def in_threads(function: Callable[[T], U], items: Sequence[T]) -> Iterator[U]:
    """Like `map`. No thread outlives it, as the trainer is yet to fork."""
    yield from map(function, items[:1])  # which connects, and meets a failure that all would
    with ThreadPoolExecutor(_THREADS) as pool:
        for at in range(1, len(items), _QUEUED):
            yield from pool.map(function, items[at : at + _QUEUED])


def _is_lasting(error: Exception) -> bool:
    is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
    is_refused = getattr(error, "status", None) in (401, 403)
    lacks_credentials = "Credentials" in type(error).__name__
    return isinstance(error, _LASTING) or is_full or is_refused or lacks_credentials


def _read_range(url: str, start: int, stop: int) -> bytes:
    def read(store: Any, path: str) -> bytes:
        data: bytes = store.cat_file(path, start=start, end=stop)
        if len(data) != stop - start:
            raise OSError(f"{len(data):,} bytes arrived for a range of {stop - start:,}")
        return data

    return ask(url, read)


class _Ranges(io.RawIOBase):
    """Unlike fsspec's files, it raises errors that no reader takes for a corrupt file."""

    def __init__(self, url: str, size: int) -> None:
        self._size, self._position = size, 0
        self._read = lru_cache(maxsize=2)(partial(_read_range, url))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := (0, self._position, self._size)[whence] + offset) < 0:
            raise OSError(errno.EINVAL, "it is too short")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        at, end = self._position, min(self._position + len(buffer), self._size)
        if at >= end:
            return 0
        # Whole blocks, since the small reads of a header lie close together.
        start, stop = at - at % _BLOCK, min(end + -end % _BLOCK, self._size)
        buffer[: end - at] = self._read(start, stop)[at - start : end - start]
        self._position = end
        return end - at
