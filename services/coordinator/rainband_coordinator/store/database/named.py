"""What the tables of runs and of sweeps share: rows with an id, a name and a JSON record."""

import sqlite3
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from rainband.errors import NotFoundError
from rainband_coordinator.decide.records import Record

T = TypeVar("T", bound=Record)

ROW = "id, name, CAST(record AS BLOB)"
"""What `_decode` takes. As text, one record that is not UTF-8 would end the whole query."""


class Named(ABC, Generic[T]):
    def __init__(self, db: sqlite3.Connection, noun: str) -> None:
        self._db, self._noun = db, noun

    def submitted_with(self, idempotency_key: str) -> T | None:
        return next(iter(self._where("idempotency_key = ?", idempotency_key)), None)

    def named(self, name: str) -> T | None:
        return next(iter(self._where("name = ?", name)), None)

    def find(self, reference: str) -> T:
        """By id, by name, or by the start of an id."""
        # The id comes first, or one that is named after another's id would take over its handles.
        if exact := self._where("id = ?", reference) or self._where("name = ?", reference):
            return exact[0]
        matches = self._where("id >= ? AND id < ? LIMIT 2", reference, reference + "~")
        if not (reference and matches):
            raise NotFoundError(f"there is no {self._noun} {reference!r}")
        if len(matches) > 1:
            raise NotFoundError(f"more than one {self._noun}'s id starts with {reference!r}")
        return matches[0]

    def _where(self, condition: str, *values: object) -> list[T]:
        try:
            rows = self._db.execute(f"SELECT {ROW} FROM {self._noun}s WHERE {condition}", values)
        except UnicodeEncodeError:  # JSON can carry half a surrogate pair, which no name has
            return []
        return [self._decode(*row) for row in rows]

    @abstractmethod
    def _decode(self, row_id: str, name: str, record: bytes) -> T: ...
