"""Runs, their events and their measurements, in SQLite."""

import json
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from rainband.errors import NotFoundError, RainbandError
from rainband_coordinator.records import ACTIVE, Event, Point, Run

MIGRATIONS = [
    """
    CREATE TABLE runs (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        name TEXT NOT NULL UNIQUE,
        idempotency_key TEXT UNIQUE,
        state TEXT NOT NULL,
        record TEXT NOT NULL
    );
    CREATE INDEX runs_by_state ON runs (state);
    CREATE TABLE events (
        sequence INTEGER PRIMARY KEY AUTOINCREMENT,
        run TEXT NOT NULL,
        time REAL NOT NULL,
        kind TEXT NOT NULL,
        text TEXT NOT NULL,
        node TEXT NOT NULL,
        step INTEGER NOT NULL,
        measured TEXT NOT NULL
    );
    CREATE INDEX events_by_run ON events (run, sequence);
    CREATE TABLE points (
        run TEXT NOT NULL,
        step INTEGER NOT NULL,
        kind TEXT NOT NULL,
        measured TEXT NOT NULL,
        PRIMARY KEY (run, step, kind DESC)
    ) WITHOUT ROWID;
    """,
]
"""Script N takes the format from version N to N + 1. Released ones never change."""

_PAGE = 1_000


class Database:
    def __init__(self, path: Path) -> None:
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
                with self.transaction():  # a script that fails is rolled back
                    self._db.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}")
        except sqlite3.Error as error:
            raise RainbandError(f"cannot open {path}: {error}") from None

    def close(self) -> None:
        self._db.close()

    def transaction(self) -> AbstractContextManager[object]:
        """Every write belongs in one."""
        return self._db

    def add_run(self, run: Run, idempotency_key: str) -> None:
        self._db.execute(
            "INSERT INTO runs (id, name, idempotency_key, state, record) VALUES (?, ?, ?, ?, ?)",
            (run.id, run.name, idempotency_key or None, run.state, run.model_dump_json()),
        )

    def save_run(self, run: Run) -> None:
        self._db.execute(
            "UPDATE runs SET state = ?, record = ? WHERE id = ?",
            (run.state, run.model_dump_json(), run.id),
        )

    def active_runs(self) -> list[Run]:
        return self._runs("state IN (?, ?) ORDER BY number", *ACTIVE)

    def submitted_with(self, idempotency_key: str) -> Run | None:
        return next(iter(self._runs("idempotency_key = ?", idempotency_key)), None)

    def named(self, name: str) -> Run | None:
        return next(iter(self._runs("name = ?", name)), None)

    def find_run(self, reference: str) -> Run:
        """By name, or by id or the start of one."""
        if run := self.named(reference):
            return run
        matches = self._runs("id >= ? AND id < ? LIMIT 2", reference, reference + "~")
        if not (reference and matches):
            raise NotFoundError(f"there is no run {reference!r}")
        if len(matches) > 1:
            raise NotFoundError(f"more than one run's id starts with {reference!r}")
        return matches[0]

    def page_of_runs(self, before: int | None, size: int) -> tuple[list[Run], int | None]:
        """Newest first, with the `before` of the next page if there is one."""
        rows = self._db.execute(
            "SELECT number, record FROM runs WHERE number < ? ORDER BY number DESC LIMIT ?",
            (2**62 if before is None else before, size + 1),
        ).fetchall()
        runs = [Run.model_validate_json(record) for _, record in rows[:size]]
        return runs, rows[size - 1][0] if len(rows) > size else None

    def add_events(self, events: Iterable[Event]) -> None:
        now = time.time()
        self._db.executemany(
            "INSERT INTO events (run, time, kind, text, node, step, measured)"
            " VALUES (?, ?, ?, ?, ?, ?, ?)",
            ((e.run, now, e.kind, e.text, e.node, e.step, json.dumps(e.values)) for e in events),
        )

    def events(self, run: str, after: int) -> Iterator[tuple[int, float, Event]]:
        """Each with its sequence number and time. No cursor stays open between pages."""
        while rows := self._db.execute(
            "SELECT sequence, time, kind, text, node, step, measured FROM events"
            " WHERE run = ? AND sequence > ? ORDER BY sequence LIMIT ?",
            (run, after, _PAGE),
        ).fetchall():
            for sequence, at, kind, text, node, step, measured in rows:
                yield sequence, at, Event(run, kind, text, node, step, json.loads(measured))
            after = rows[-1][0]

    def add_point(self, run: str, point: Point) -> bool:
        """False if the same point was there already."""
        cursor = self._db.execute(
            "INSERT INTO points VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE"
            " SET measured = excluded.measured WHERE measured != excluded.measured",
            (run, point.step, point.kind, json.dumps(point.values, sort_keys=True)),
        )
        return cursor.rowcount > 0

    def drop_points_after(self, run: str, step: int) -> None:
        self._db.execute("DELETE FROM points WHERE run = ? AND step > ?", (run, step))

    def points(self, run: str) -> Iterator[list[Point]]:
        """In pages, by step; within a step, training comes before evaluation."""
        last = self._db.execute("SELECT max(step) FROM points WHERE run = ?", (run,)).fetchone()[0]
        for first in range(0, (last or 0) + 1, _PAGE):
            rows = self._db.execute(
                "SELECT kind, step, measured FROM points WHERE run = ? AND step >= ? AND step < ?"
                " ORDER BY step, kind DESC",
                (run, first, first + _PAGE),
            ).fetchall()
            yield [Point(kind, step, json.loads(measured)) for kind, step, measured in rows]

    def _runs(self, condition: str, *values: object) -> list[Run]:
        rows = self._db.execute(f"SELECT record FROM runs WHERE {condition}", values)
        return [Run.model_validate_json(record) for (record,) in rows]
