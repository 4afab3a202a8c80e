"""The stored runs."""

import json
import sqlite3
from collections.abc import Collection
from dataclasses import dataclass

from rainband_coordinator.decide.records import ACTIVE, Failure, Run, State
from rainband_coordinator.store.database.loading import load_run
from rainband_coordinator.store.database.named import ROW, Named

_PAGE_BYTES = 8 << 20
"""A page ends early at this size, so that it fits in a message whatever the specs hold."""
_LOST_SPEC = '{"model": "unknown", "mode": {"type": "unknown"}, "workers": 1, "min_workers": 1}'
"""Enough for a listing, and never valid."""


@dataclass(frozen=True)
class Selection:
    """Which runs to list. What is left empty does not narrow it."""

    states: Collection[State] = ()
    model: str = ""


class Runs(Named[Run]):
    def __init__(self, db: sqlite3.Connection) -> None:
        super().__init__(db, "run")

    def add(self, run: Run, idempotency_key: str) -> None:
        self._db.execute(
            "INSERT INTO runs (id, name, idempotency_key, state, model, sweep, record)"
            " VALUES (?, ?, ?, ?, ?, ?, ?)",
            (
                run.id,
                run.name,
                idempotency_key or None,
                run.state,
                run.model_name,
                run.sweep_id,
                _encode(run),
            ),
        )

    def save(self, run: Run) -> None:
        """A record that cannot be read stays as it is, for whoever can mend it."""
        self._db.execute(
            "UPDATE runs SET state = ?, record = coalesce(?, record) WHERE id = ?",
            (run.state, None if run.spec_json == _LOST_SPEC else _encode(run), run.id),
        )

    def remove(self, run_id: str) -> None:
        self._db.execute("DELETE FROM runs WHERE id = ?", (run_id,))

    def active(self) -> list[Run]:
        return self._where("state IN (?, ?) ORDER BY number", *ACTIVE)

    def all(self) -> list[Run]:
        return self._where("1 ORDER BY number")

    def ids_in_sweep(self, sweep_id: str) -> list[str]:
        return [
            row[0] for row in self._db.execute("SELECT id FROM runs WHERE sweep = ?", [sweep_id])
        ]

    def page(self, which: Selection, before: int | None, size: int) -> tuple[list[Run], int | None]:
        """Newest first, with the `before` of the next page if there is one."""
        conditions = ["number < ?"]
        values: list[object] = [2**62 if before is None else before]
        for column, allowed in (("state", which.states), ("model", which.model and [which.model])):
            if allowed:
                conditions.append(f"{column} IN ({', '.join('?' * len(allowed))})")
                values += allowed
        rows = self._db.execute(
            f"SELECT number, {ROW} FROM runs WHERE {' AND '.join(conditions)}"
            " ORDER BY number DESC LIMIT ?",
            (*values, size + 1),
        )
        runs: list[Run] = []
        room = _PAGE_BYTES
        for number, run_id, name, record in rows:
            if len(runs) == size or room < 0:
                rows.close()
                return runs, number + 1
            runs.append(self._decode(run_id, name, record))
            room -= len(record)
        return runs, None

    def _decode(self, row_id: str, name: str, record: bytes) -> Run:
        """A failed run takes the place of one that cannot be read, to be seen and deleted."""
        try:
            run = load_run(record)
            if (run.id, run.name) == (row_id, name) and "model" in json.loads(run.spec_json):
                return run
        except (TypeError, ValueError):
            pass
        return Run(
            id=row_id,
            name=name,
            spec_json=_LOST_SPEC,
            submitted_at=0,
            state=State.FAILED,
            failure=Failure(message=f"the record of run {name} in rainband.db is damaged"),
        )


def _encode(run: Run) -> str:
    return run.model_dump_json(by_alias=True)
