"""What the coordinator keeps in SQLite: a class for each kind of thing, on one connection."""

import math
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from rainband.errors import RainbandError
from rainband_coordinator.decide.records import Model, Run
from rainband_coordinator.decide.trials import Sweep
from rainband_coordinator.store.database.accounts import Accounts
from rainband_coordinator.store.database.drains import Drains
from rainband_coordinator.store.database.erasing import Eraser
from rainband_coordinator.store.database.history import History
from rainband_coordinator.store.database.models import Models
from rainband_coordinator.store.database.runs import Runs
from rainband_coordinator.store.database.schema import MIGRATIONS
from rainband_coordinator.store.database.sweeps import Sweeps

_OUTSIDE_CAUSES = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_PROTOCOL,
    sqlite3.SQLITE_READONLY,
)


class Database:
    def __init__(self, path: Path) -> None:
        if sqlite3.sqlite_version_info < (3, 24):  # the first with ON CONFLICT DO UPDATE
            raise RainbandError(
                f"this Python has SQLite {sqlite3.sqlite_version}, and the coordinator needs 3.24 "
                "or newer; use a Python that brings its own, such as conda-forge's"
            )
        self.decisions = 0
        """Counts the transactions that are synced, which all are but for metrics and output."""
        try:
            self._db = sqlite3.connect(path)
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version > len(MIGRATIONS):
                raise RainbandError(
                    f"{path} has format version {version}, and this release of Rainband reads "
                    f"up to {len(MIGRATIONS)}; upgrade Rainband"
                )
            (verdict,) = self._db.execute("PRAGMA integrity_check(1)").fetchone()
            if verdict != "ok":
                raise _damaged(path, verdict.splitlines()[-1])
            self._db.execute("PRAGMA journal_mode = WAL")
            self._eraser = Eraser(self._db)
            for number, script in enumerate(MIGRATIONS[version:], start=version + 1):
                with self._db:  # a script that fails is rolled back
                    self._db.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}")
            self.runs = Runs(self._db)
            self.history = History(self._db)
            self.models = Models(self._db)
            self.sweeps = Sweeps(self._db)
            self.drains = Drains(self._db)
            self.accounts = Accounts(self._db)
            # SQLite checks its pages, and not what they hold. A run's record harms only that run.
            self.models.all()
            for sweep in self.sweeps.newest(None):
                self.sweeps.trials(sweep.id)
            self._eraser.erase(largest=math.inf)
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _OUTSIDE_CAUSES:
                raise RainbandError(f"cannot open {path}: {error}") from None
            raise _damaged(path, str(error)[:200].splitlines()[0]) from None
        except (ValidationError, UnicodeError):
            raise _damaged(path, "it holds a record that cannot be read") from None

    @property
    def is_blank(self) -> bool:
        """It has never held a run. SQLite's count of the events outlasts those that are deleted."""
        rows = self._db.execute("SELECT 1 FROM runs UNION SELECT 1 FROM sqlite_sequence")
        return not rows.fetchall()

    @property
    def changes(self) -> int:
        """Rises with every write."""
        return self._db.total_changes

    def owners(self) -> list[Run | Model | Sweep]:
        """All that has a folder beside the database."""
        return [*self.runs.all(), *self.models.all(), *self.sweeps.newest(None)]

    def empty_log(self) -> None:
        """Gives the disk back the room that SQLite's write-ahead log takes, if it can."""
        self._eraser.empty_log()

    def erase(self) -> None:
        """Each transaction ends with this, but can do little while a backup reads the database."""
        self._eraser.erase()

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self, is_synced: bool = True) -> Iterator[None]:
        """Every write belongs in one. Unless it `is_synced`, a power cut may undo it, so nothing
        may be removed or promised on the strength of it."""
        self._db.execute(f"PRAGMA synchronous = {'FULL' if is_synced else 'NORMAL'}")
        with self.history.telling_of_losses(), self._db:
            yield
        self.decisions += is_synced
        self.erase()


def _damaged(path: Path, fault: str) -> RainbandError:
    return RainbandError(
        f"{path} is damaged ({fault}); give --state a copy that `rainband backup` made, or "
        "salvage the database as Rainband's docs/storage.md describes"
    )
