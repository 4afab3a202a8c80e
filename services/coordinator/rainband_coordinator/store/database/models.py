"""The registered models."""

import sqlite3

from rainband.errors import NotFoundError
from rainband_coordinator.decide.records import Model
from rainband_coordinator.store.database.loading import load_model


class Models:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def put(self, model: Model) -> None:
        """One that replaces another gets its runs, but not those of a namesake that was removed."""
        if self.named(model.name) is None:
            self._db.execute("UPDATE runs SET model = '' WHERE model = ?", (model.name,))
        record = model.model_dump_json(by_alias=True)
        self._db.execute("REPLACE INTO models VALUES (?, ?)", (model.name, record))

    def remove(self, name: str) -> None:
        self._db.execute("DELETE FROM models WHERE name = ?", (name,))

    def named(self, name: str) -> Model | None:
        row = self._db.execute("SELECT record FROM models WHERE name = ?", (name,)).fetchone()
        return load_model(row[0]) if row else None

    def of_run(self, run_id: str) -> Model | None:
        """The one that lists it."""
        row = self._db.execute("SELECT model FROM runs WHERE id = ?", (run_id,)).fetchone()
        return self.named(row[0]) if row else None

    def find(self, name: str) -> Model:
        if (model := self.named(name)) is None:
            raise NotFoundError(f"there is no registered model {name!r}")
        return model

    def all(self) -> list[Model]:
        rows = self._db.execute("SELECT record FROM models ORDER BY name")
        return [load_model(record) for (record,) in rows]
