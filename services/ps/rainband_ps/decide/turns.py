"""What workers hand to the sequencer, and what they get back."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class BatchResult:
    batch: int
    loss: float = 0.0
    weight: float = 1.0
    rate: float = 0.0
    push_norm: float | None = None


@dataclass(frozen=True, slots=True)
class Push:
    """A push without its tensors, which wait in the worker's inbox on each shard."""

    sequence: int
    results: Sequence[BatchResult]
    version: int = 0
    diverged: bool = False
    mask: bytes = b""
    groups_json: str = ""
    keep_leases: bool = False


@dataclass(frozen=True, slots=True)
class Score:
    snapshot: int
    batch: int
    values: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """Each metric's mean and weight."""


class Verdict(enum.Enum):
    ACCEPTED = enum.auto()
    LATE = enum.auto()
    STALE = enum.auto()
    SKIPPED = enum.auto()


@dataclass(frozen=True, slots=True)
class Work:
    batches: Sequence[int] = ()
    snapshot: int | None = None
    upcoming: Sequence[int] = ()
    more: bool = False
    done: bool = False
    too_late: bool = False
