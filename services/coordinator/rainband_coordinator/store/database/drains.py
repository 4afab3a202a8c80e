"""The nodes that have been drained, by id: a new process is a new node, and takes work again."""

import sqlite3


class Drains:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def __contains__(self, node_id: str) -> bool:
        found = self._db.execute("SELECT 1 FROM drained WHERE node = ?", (node_id,)).fetchone()
        return found is not None

    def add(self, node_id: str) -> None:
        self._db.execute("REPLACE INTO drained VALUES (?)", (node_id,))

    def remove(self, node_id: str) -> None:
        self._db.execute("DELETE FROM drained WHERE node = ?", (node_id,))
