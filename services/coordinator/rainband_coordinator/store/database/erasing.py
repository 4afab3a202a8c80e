"""Leaves nothing of a deleted run, model, sweep, user or machine in the database's files.

With `secure_delete`, SQLite zeroes a row as it is deleted. Two kinds of copies outlast that: older
pages in the write-ahead log, and now and then one in the unused part of a page that has been split.
Only rewriting the database removes the latter, and what an earlier release deleted without zeroing.
"""

import math
import sqlite3
import time
from contextlib import suppress

_QUICK_BYTES = 64 << 20
"""A rewrite holds up the coordinator, so a larger database gets one only when it is opened."""
_REWRITING_SHARE = 0.05
"""Of the time, while many things are deleted in a row."""


class Eraser:
    """Triggers count the deletions since the last rewrite, in the table `unerased`."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        db.execute("PRAGMA secure_delete = ON")  # builds differ in their default
        db.execute("PRAGMA recursive_triggers = ON")  # or else REPLACE would fire none
        self._deletions = 0
        self._log_has_some = True
        self._rested_at = -math.inf

    def erase(self, largest: float = _QUICK_BYTES) -> None:
        """Between transactions. What a full disk or a backup prevents is left to the next call."""
        with suppress(sqlite3.Error):
            deletions = self._number("SELECT count FROM unerased")
            self._log_has_some |= deletions > self._deletions
            self._deletions = deletions
            if deletions and time.monotonic() > self._rested_at and self._size() <= largest:
                self._rewrite()
        if self._log_has_some:
            self.empty_log()

    def empty_log(self) -> None:
        """If it can, which also gives the disk back the room that the log takes."""
        with suppress(sqlite3.Error):
            patience = self._number("PRAGMA busy_timeout")
            self._db.execute("PRAGMA busy_timeout = 0")  # a backup reads for as long as it takes
            try:
                is_busy = self._number("PRAGMA wal_checkpoint(TRUNCATE)")
                self._log_has_some &= bool(is_busy)
            finally:
                self._db.execute(f"PRAGMA busy_timeout = {patience}")

    def _rewrite(self) -> None:
        start, self._log_has_some = time.monotonic(), True
        try:
            self._db.execute("VACUUM")
            with self._db:
                self._db.execute("UPDATE unerased SET count = 0")
            self._deletions = 0
        finally:
            self._rested_at = start + (time.monotonic() - start) / _REWRITING_SHARE

    def _size(self) -> int:
        return self._number("PRAGMA page_count") * self._number("PRAGMA page_size")

    def _number(self, query: str) -> int:
        return int(self._db.execute(query).fetchall()[0][0])
