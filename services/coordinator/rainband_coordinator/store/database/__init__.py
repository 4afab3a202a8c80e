"""What the coordinator keeps in SQLite: a class for each kind of thing, on one connection."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rainband.errors import RainbandError
from rainband_coordinator.store.database.drains import Drains
from rainband_coordinator.store.database.history import History
from rainband_coordinator.store.database.models import Models
from rainband_coordinator.store.database.runs import Runs
from rainband_coordinator.store.database.schema import MIGRATIONS
from rainband_coordinator.store.database.sweeps import Sweeps


class Database:
    def __init__(self, path: Path) -> None:
        if sqlite3.sqlite_version_info < (3, 24):  # the first with ON CONFLICT DO UPDATE
            raise RainbandError(
                f"this Python has SQLite {sqlite3.sqlite_version}, and the coordinator needs 3.24 "
                "or newer; use a Python that brings its own, such as conda-forge's"
            )
        try:
            self._db = sqlite3.connect(path)
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version > len(MIGRATIONS):
                raise RainbandError(
                    f"{path} has format version {version}, and this release of Rainband reads "
                    f"up to {len(MIGRATIONS)}; upgrade Rainband"
                )
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = NORMAL")
            for number, script in enumerate(MIGRATIONS[version:], start=version + 1):
                with self._db:  # a script that fails is rolled back
                    self._db.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}")
        except sqlite3.Error as error:
            raise RainbandError(f"cannot open {path}: {error}") from None
        self.runs = Runs(self._db)
        self.history = History(self._db)
        self.models = Models(self._db)
        self.sweeps = Sweeps(self._db)
        self.drains = Drains(self._db)

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Every write belongs in one."""
        with self.history.telling_of_losses(), self._db:
            yield
