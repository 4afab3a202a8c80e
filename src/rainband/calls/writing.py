"""Writes the user's files whole or not at all, and says plainly when that fails."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from rainband.errors import RainbandError


def write_atomically(path: Path, chunks: Iterable[bytes], mode: int = 0o666) -> None:
    """A reader finds the old file or the whole new one, even after a crash."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(draft, "wb", opener=partial(os.open, mode=mode)) as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(path: Path, kind: type[RainbandError] = RainbandError) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(f"cannot write {path}: {error.strerror}") from None
