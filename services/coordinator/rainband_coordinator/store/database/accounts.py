"""The users and the machines, and the secrets by which each is known. Those are kept as hashes."""

import enum
import hashlib
import math
import sqlite3
from dataclasses import dataclass

from rainband_coordinator.decide.callers import ADMIN

_REMEMBERED_SECONDS = 30 * 86_400
"""For so long, an invitation that has run out can be told from one that never was."""


class Kind(enum.StrEnum):
    USER = "user"
    MACHINE = "machine"
    SESSION = "session"
    JOIN = "join"
    LOGIN = "login"
    USED_LINK = "used link"


@dataclass(frozen=True)
class Secret:
    kind: Kind
    holder: str
    """The user or the machine that it stands for. Of a JOIN, the admin who made it."""
    expires_at: float = math.inf
    uses: float = math.inf


@dataclass(frozen=True)
class User:
    name: str
    is_admin: bool
    added_at: float


@dataclass(frozen=True)
class Machine:
    name: str
    joined_at: float


class Accounts:
    """Names that differ only in case are the same."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def look_up(self, secret: bytes) -> Secret | None:
        query = "SELECT kind, holder, expires_at, uses FROM secrets WHERE digest = ?"
        row = self._db.execute(query, [_digest(secret)]).fetchone()
        return Secret(Kind(row[0]), *row[1:]) if row else None

    def put(self, secret: bytes, meaning: Secret, now: float) -> None:
        self._db.execute("DELETE FROM secrets WHERE expires_at < ?", [now - _REMEMBERED_SECONDS])
        row = _digest(secret), meaning.kind, meaning.holder, meaning.expires_at, meaning.uses
        self._db.execute("REPLACE INTO secrets VALUES (?, ?, ?, ?, ?)", row)

    def forget(self, secret: bytes) -> None:
        self._db.execute("DELETE FROM secrets WHERE digest = ?", [_digest(secret)])

    def forget_invitations(self) -> None:
        self._db.execute("DELETE FROM secrets WHERE kind IN (?, ?)", (Kind.JOIN, Kind.LOGIN))

    def users(self) -> list[User]:
        return self._users("1")

    def user(self, name: str) -> User | None:
        return next(iter(self._users("name = ?", name)), None)

    def is_admin(self, name: str) -> bool:
        return name == ADMIN or bool(self._users("name = ? AND is_admin", name))

    def add_user(self, user: User) -> None:
        row = user.name, user.is_admin, user.added_at
        self._db.execute("INSERT INTO users VALUES (?, ?, ?)", row)

    def remove_user(self, name: str) -> None:
        self._db.execute("DELETE FROM secrets WHERE holder = ? AND kind != ?", (name, Kind.MACHINE))
        self._db.execute("DELETE FROM users WHERE name = ?", [name])

    def machines(self) -> list[Machine]:
        return self._machines("1")

    def machine(self, name: str) -> Machine | None:
        return next(iter(self._machines("name = ?", name)), None)

    def add_machine(self, machine: Machine, invitation: bytes) -> None:
        row = machine.name, machine.joined_at, _digest(invitation)
        self._db.execute("INSERT INTO machines VALUES (?, ?, ?)", row)

    def remove_machine(self, name: str) -> None:
        """With its invitation, by which it could come straight back."""
        self._db.execute(
            "DELETE FROM secrets WHERE (holder = ? AND kind = ?)"
            " OR digest = (SELECT invitation FROM machines WHERE name = ?)",
            (name, Kind.MACHINE, name),
        )
        self._db.execute("DELETE FROM machines WHERE name = ?", [name])

    def _users(self, condition: str, *values: object) -> list[User]:
        rows = self._db.execute(f"SELECT * FROM users WHERE {condition} ORDER BY name", values)
        return [User(name, bool(is_admin), added_at) for name, is_admin, added_at in rows]

    def _machines(self, condition: str, *values: object) -> list[Machine]:
        query = f"SELECT name, joined_at FROM machines WHERE {condition} ORDER BY name"
        return [Machine(*row) for row in self._db.execute(query, values)]


def _digest(secret: bytes) -> str:
    """Every secret has 128 random bits or more, so there is no call for a slow hash."""
    return hashlib.sha256(secret).hexdigest()
