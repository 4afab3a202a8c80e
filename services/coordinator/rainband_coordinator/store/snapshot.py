"""The state folder as it was at one moment, taken while the coordinator goes on changing it."""

import os
import shutil
import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

from rainband_coordinator.store.state_folder import AUTHORITY, DATABASE, FOLDERS, StateFolder


@asynccontextmanager
async def snapshot(folder: StateFolder) -> AsyncIterator[Path]:
    """Gives a folder with a copy of the database, and a link to each stored file.

    The database is pinned and the links are queued in one turn of the event loop. A file is removed
    only after the database has let go of it, and in that same queue, so none that it needs is gone.
    """
    root = folder.scratch()
    with closing(sqlite3.connect(folder.database, check_same_thread=False)) as pinned:
        pinned.execute("BEGIN")
        pinned.execute("SELECT count(*) FROM runs").fetchall()
        try:
            await folder.in_order(_take, folder.root, pinned, root)
            pinned.close()
            yield root
        finally:
            await folder.discard(root)


def _take(source: Path, database: sqlite3.Connection, root: Path) -> None:
    root.mkdir()
    folders = *FOLDERS, AUTHORITY
    for parent, _, names in (each for name in folders for each in os.walk(source / name)):
        target = root / Path(parent).relative_to(source)
        target.mkdir(parents=True, exist_ok=True)
        for name in names:
            with suppress(FileNotFoundError):  # of a submission that has just been refused
                try:
                    os.link(Path(parent, name), target / name)
                except OSError:
                    shutil.copyfile(Path(parent, name), target / name)
    with closing(sqlite3.connect(root / DATABASE)) as copy:
        database.backup(copy)
