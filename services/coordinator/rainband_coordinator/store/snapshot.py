"""The state folder as it was at one moment, taken while the coordinator goes on changing it."""

import os
import shutil
import sqlite3
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from rainband.hosting.restoring import CA_CERTIFICATE, CA_KEY, SEALED_KEY, seal_key
from rainband_coordinator.store.checkpoints import PARTIAL
from rainband_coordinator.store.state_folder import DATABASE, FOLDERS, StateFolder

Stamps = dict[str, str]
"""By a file's path in the folder, something that changes whenever the file does."""


@dataclass(frozen=True)
class Snapshot:
    root: Path
    stamps: Stamps
    """Of every file but the database."""


@asynccontextmanager
async def snapshot(
    folder: StateFolder, token: str | None = None, known: Mapping[str, str] | None = None
) -> AsyncIterator[Snapshot]:
    """A folder with a copy of the database, and a link to each stored file that is not `known`.
    With the cluster's `token`, the CA's key is encrypted.

    The database is pinned and the links are queued in one turn of the event loop. A file is removed
    only after the database has let go of it, and in that same queue, so none that it needs is gone.
    """
    root = folder.scratch()
    with closing(sqlite3.connect(folder.database, check_same_thread=False)) as pinned:
        pinned.execute("BEGIN")
        pinned.execute("SELECT count(*) FROM runs").fetchall()
        try:
            stamps = await folder.in_order(_take, folder.root, pinned, root, token, known or {})
            pinned.close()
            yield Snapshot(root, stamps)
        finally:
            await folder.discard(root)


def stamps_in(root: Path, key_name: str) -> Stamps:
    """The CA's key goes under `key_name`."""
    paths = {CA_CERTIFICATE: root / CA_CERTIFICATE, key_name: root / CA_KEY}
    for parent, _, names in (each for name in FOLDERS for each in os.walk(root / name)):
        if not parent.endswith(PARTIAL):
            inner = Path(parent).relative_to(root).as_posix()
            paths |= {f"{inner}/{name}": Path(parent, name) for name in names}
    stamps = {}
    for name, path in paths.items():
        with suppress(FileNotFoundError):
            status = path.stat()
            stamps[name] = f"{status.st_size} {status.st_mtime_ns}"
    return stamps


def _take(
    source: Path,
    database: sqlite3.Connection,
    root: Path,
    token: str | None,
    known: Mapping[str, str],
) -> Stamps:
    root.mkdir()
    stamps = stamps_in(source, SEALED_KEY if token else CA_KEY)
    for name in [name for name, stamp in stamps.items() if known.get(name) != stamp]:
        (target := root / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            if token and name == SEALED_KEY:
                target.write_bytes(seal_key(token, (source / CA_KEY).read_bytes()))
            else:
                _link_or_copy(source / name, target)
        except FileNotFoundError:  # of a submission that has just been refused
            del stamps[name]
    with closing(sqlite3.connect(root / DATABASE)) as copy:
        database.backup(copy)
    return stamps


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
