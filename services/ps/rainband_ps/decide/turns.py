"""What workers hand to shard 0, and what they get back. `shard.proto` documents each field."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rainband.job.plan import Plan
from rainband.job.position import RunPosition
from rainband.records import Point


@dataclass(frozen=True, slots=True)
class BatchResult:
    batch: int
    loss: float = 0.0
    weight: float = 1.0
    rate: float = 0.0
    push_norm: float | None = None
    samples: int = 0

    def samples_in(self, plan: Plan) -> int:
        return self.samples or len(plan.positions(self.batch))


@dataclass(frozen=True, slots=True)
class Transfer:
    round_trip_seconds: float
    model_seconds: float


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
    compute_seconds: float = 0.0
    norm: float = 0.0
    fragments: Sequence[int] = ()
    """Those that are among its parts."""
    transfer: Transfer | None = None
    is_alone: bool = False

    @property
    def has_tensors(self) -> bool:
        return not (self.diverged or self.is_alone)


@dataclass(frozen=True, slots=True)
class Score:
    snapshot: int
    batch: int
    values: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """Each metric's mean and weight."""
    outputs: bytes = b""


@dataclass(frozen=True, slots=True)
class Checksum:
    values: tuple[float, ...]
    hardware: int = 0


class Verdict(enum.Enum):
    ACCEPTED = enum.auto()
    LATE = enum.auto()
    STALE = enum.auto()
    SKIPPED = enum.auto()


@dataclass(frozen=True, slots=True)
class SaveOrder:
    number: int
    position: RunPosition
    weights_only: bool
    points: Sequence[Point]


@dataclass(frozen=True, slots=True)
class Carry:
    fragments: Sequence[int]
    round: int
    steps_per_batch: float
    delay: int


@dataclass(frozen=True, slots=True)
class Work:
    batches: Sequence[int] = ()
    snapshot: int | None = None
    upcoming: Sequence[int] = ()
    more: bool = False
    done: bool = False
    too_late: bool = False
    save: SaveOrder | None = None
    load: str = ""
    last_word: bool = False
    is_final: bool = False
    joins_outputs: bool = False
    rate_drops: int = 0
    carry: Carry | None = None
    is_alone: bool = False


class Want(enum.Enum):
    NOTHING = enum.auto()
    WORK = enum.auto()
    MORE = enum.auto()
    EXCHANGE = enum.auto()
    LEAD = enum.auto()


@dataclass(frozen=True, slots=True)
class Turn:
    want: Want = Want.NOTHING
    push: Push | None = None
    scores: Sequence[Score] = ()
    notes: Sequence[Point] = ()
    lease_ahead: bool = False
    stop: bool = False
    position: RunPosition | None = None
    in_step: bool = False
    leaving: bool = False
    checksum: Checksum | None = None
    last_word: bool = False
    digest: int = 0
    wound_up: bool = False
    minds_lead: bool = False
    hands_in: bool = False


@dataclass(frozen=True, slots=True)
class Step:
    position: RunPosition
    has_gradient: bool
    mask: bytes
    point: Point | None
    groups_json: str = ""
    is_alone: bool = False


@dataclass(frozen=True, slots=True)
class Answer:
    work: Work | None
    commit: int
    live_workers: int
    evaluations: Sequence[Point]
    is_lead: bool
    steps: Sequence[Step] = ()
    position: RunPosition | None = None
