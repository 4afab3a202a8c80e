"""Writes the user's files whole or not at all, and says plainly when that fails."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from rainband.errors import RainbandError
from rainband.stores import check_local


def write_atomically(path: Path, chunks: Iterable[bytes], mode: int = 0o666) -> None:
    """A reader finds the old file or the whole new one. Once this returns, no power cut brings the
    old one back, so what the file was made from can be removed."""
    check_local(path)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    with writing(path):
        made = [folder for folder in path.parents if not folder.exists()]
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(draft, "wb", opener=partial(os.open, mode=mode)) as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    for entry in (path, *made):
        sync_folder(entry.parent)


def sync_folder(path: Path) -> None:
    """Puts its list of names on the disk. Windows cannot, nor can every network file system."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def writing(path: Path, kind: type[RainbandError] = RainbandError) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(f"cannot write {path}: {error.strerror}") from None
