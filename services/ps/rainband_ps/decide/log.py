"""The commit log: every decision of shard 0, which all shards then apply in the same order.

`shard.proto` documents each kind.
"""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Open:
    pass


@dataclass(frozen=True, slots=True)
class Close:
    session: int


@dataclass(frozen=True, slots=True)
class Accept:
    session: int
    sequence: int
    first_batch: int
    weight: float
    samples: int
    mask: bytes
    fragment_samples: Sequence[int] = ()


@dataclass(frozen=True, slots=True)
class Measure:
    pass


@dataclass(frozen=True, slots=True)
class Update:
    groups_json: str
    live_workers: int
    norm: float | None = None
    fragments: Sequence[int] = ()


@dataclass(frozen=True, slots=True)
class Amend:
    session: int
    sequence: int


@dataclass(frozen=True, slots=True)
class Discard:
    pass


@dataclass(frozen=True, slots=True)
class Snapshot:
    pass


@dataclass(frozen=True, slots=True)
class Forget:
    snapshot: int


@dataclass(frozen=True, slots=True)
class Save:
    weights_only: bool = False
    is_last: bool = False


@dataclass(frozen=True, slots=True)
class Keep:
    snapshot: int


@dataclass(frozen=True, slots=True)
class Revert:
    pass


@dataclass(frozen=True, slots=True)
class Seal:
    next_step: int
    oldest_step: int


Commit = (
    Open
    | Close
    | Accept
    | Measure
    | Update
    | Amend
    | Discard
    | Snapshot
    | Forget
    | Save
    | Keep
    | Revert
    | Seal
)


class Log:
    def __init__(self) -> None:
        self.length = 0
        self._outbox: list[Commit] = []

    def emit(self, commit: Commit) -> int:
        """Gives the commit's number."""
        self._outbox.append(commit)
        self.length += 1
        return self.length

    def drain(self) -> list[Commit]:
        outbox, self._outbox = self._outbox, []
        return outbox
