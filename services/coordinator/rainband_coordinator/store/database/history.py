"""What has happened in each run: its events, and the points of its curves."""

import json
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from rainband.records import Point
from rainband_coordinator.decide.records import Event

KEPT_LINES = 20_000
"""Of what a run printed, only so many of the newest lines stay."""
_PAGE = 1_000
_REMOVED_EVENTS = 200
"""At a time. Among other runs' events, each may have a page of the database to itself."""


class Stored(NamedTuple):
    sequence: int
    time: float
    event: Event


class Columns(NamedTuple):
    """Points of one kind."""

    kind: str
    steps: list[int]
    values: list[dict[str, float]]


class History:
    """Reads come in pages, with no cursor left open between them."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._printed: Counter[str] = Counter()
        """Lines since the last trimming, by run."""
        self.on_change: Callable[[str, int], None] = lambda run, step: None
        """Told from which step on a run's points may be different."""
        self._at_stake: set[str] = set()
        """The runs with points or output in the open transaction. No one sends those again."""
        self._losses: dict[str, str] = {}
        """By run, the error that it has yet to be told of."""
        self._told: set[str] = set()

    @contextmanager
    def telling_of_losses(self) -> Iterator[None]:
        """Around a transaction. A run gets one notice of a loss, as soon as that can be stored."""
        self._at_stake.clear()
        try:
            yield
        except sqlite3.Error as error:
            self._losses |= dict.fromkeys(self._at_stake - self._told, str(error))
            raise
        finally:
            for run, why in list(self._losses.items()):
                text = f"some metrics or output are lost: the coordinator cannot store them ({why})"
                with suppress(sqlite3.Error):
                    with self._db:
                        self.add_events([Event(run, "notice", text, step=self.last_step(run))])
                    self._told.add(run)
                    del self._losses[run]

    def add_events(self, events: Iterable[Event]) -> None:
        now = time.time()
        for e in events:
            if e.kind == "output":
                self._at_stake.add(e.run)
                self._printed[e.run] += 1
            self._db.execute(
                "INSERT INTO events (run, time, kind, text, node, step, measured)"
                " VALUES (?, ?, ?, ?, ?, ?, ?)",
                (e.run, now, e.kind, e.text, e.node, e.step, json.dumps(e.values)),
            )
        if self._printed.total() >= _PAGE:
            for run in self._printed:
                self._db.execute(
                    "DELETE FROM events WHERE run = ? AND kind = 'output' AND sequence <= ?",
                    (run, self.start_of_tail(run, ["output"], KEPT_LINES)),
                )
            self._printed.clear()

    def events(self, run: str, after: int, kinds: Collection[str] = ()) -> Iterator[list[Stored]]:
        while rows := self._db.execute(
            "SELECT sequence, time, kind, text, node, step, measured FROM events"
            f" WHERE run = ? AND sequence > ? {_of(kinds)} ORDER BY sequence LIMIT ?",
            (run, after, *kinds, _PAGE),
        ).fetchall():
            yield [
                Stored(sequence, at, Event(run, kind, text, node, step, json.loads(measured)))
                for sequence, at, kind, text, node, step, measured in rows
            ]
            after = rows[-1][0]

    def start_of_tail(self, run: str, kinds: Collection[str], count: int) -> int:
        """The `after` that leaves only the newest `count` events."""
        row = self._db.execute(
            f"SELECT sequence FROM events WHERE run = ? {_of(kinds)}"
            " ORDER BY sequence DESC LIMIT 1 OFFSET ?",
            (run, *kinds, count),
        ).fetchone()
        return row[0] if row else 0

    def add_points(self, run: str, points: Iterable[Point]) -> list[Point]:
        """Gives those that were not there already.

        A final evaluation replaces a periodic one of its step, and the two may then come again.
        """
        points = list(points)
        last = {(point.step, point.kind): point for point in points}
        wanted = (
            point
            for point in points
            if (final := last[point.step, point.kind]) is point or not self._holds(run, final)
        )
        return [point for point in wanted if self.add_point(run, point)]

    def copy_points(self, source: str, run: str, last_step: int) -> None:
        self._db.execute(
            "INSERT INTO points SELECT ?, step, kind, measured FROM points"
            " WHERE run = ? AND step <= ?",
            (run, source, last_step),
        )

    def _holds(self, run: str, point: Point) -> bool:
        query = "SELECT 1 FROM points WHERE (run, step, kind, measured) = (?, ?, ?, ?)"
        return bool(self._db.execute(query, _row(run, point)).fetchall())

    def add_point(self, run: str, point: Point) -> bool:
        """False if the same point was there already."""
        self._at_stake.add(run)
        cursor = self._db.execute(
            # SQLite before 3.35 needs the conflict's columns named.
            "INSERT INTO points VALUES (?, ?, ?, ?) ON CONFLICT (run, step, kind) DO UPDATE"
            " SET measured = excluded.measured WHERE measured != excluded.measured",
            _row(run, point),
        )
        self.on_change(run, point.step)
        return cursor.rowcount > 0

    def drop_points_after(self, run: str, step: int) -> None:
        self._db.execute("DELETE FROM points WHERE run = ? AND step > ?", (run, step))
        self.on_change(run, step + 1)

    def last_step(self, run: str) -> int:
        row = self._db.execute("SELECT max(step) FROM points WHERE run = ?", (run,)).fetchone()
        return row[0] or 0

    def points(self, run: str) -> Iterator[list[Point]]:
        """By step; within a step, training comes before evaluation."""
        for first in range(0, self.last_step(run) + 1, _PAGE):
            rows = self._db.execute(
                "SELECT kind, step, measured FROM points WHERE run = ? AND step >= ? AND step < ?"
                " ORDER BY step, kind DESC",
                (run, first, first + _PAGE),
            ).fetchall()
            yield [Point(kind, step, json.loads(measured)) for kind, step, measured in rows]

    def columns(self, run: str, steps: range) -> list[Columns]:
        """The points in those steps, several times as fast as `points` gives them."""
        rows = self._db.execute(
            "SELECT kind, group_concat(step), group_concat(measured) FROM points"
            " WHERE run = ? AND step >= ? AND step < ? GROUP BY kind",
            (run, steps.start, steps.stop),
        )
        return [Columns(kind, *json.loads(f"[[{own}], [{values}]]")) for kind, own, values in rows]

    def remove_some(self, run: str) -> bool:
        """False once nothing is left. A deletion needs room in the log for all that it deletes."""
        events = self._db.execute(
            "DELETE FROM events WHERE sequence IN"
            " (SELECT sequence FROM events WHERE run = ? LIMIT ?)",
            (run, _REMOVED_EVENTS),
        )
        self._losses.pop(run, None)
        points = self._db.execute(
            "DELETE FROM points WHERE run = ? AND step IN"
            " (SELECT step FROM points WHERE run = ? LIMIT ?)",
            (run, run, _PAGE),
        )
        self.on_change(run, 0)
        return events.rowcount + points.rowcount > 0


def _of(kinds: Collection[str]) -> str:
    return f"AND kind IN ({', '.join('?' * len(kinds))})" if kinds else ""


def _row(run: str, point: Point) -> tuple[str, int, str, str]:
    return run, point.step, point.kind, json.dumps(point.values, sort_keys=True)
