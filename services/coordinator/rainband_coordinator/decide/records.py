"""What the coordinator knows about runs and nodes. A `Run` is stored as JSON, whole."""

import enum
import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from rainband.job.captures import StepRange
from rainband.job.reasons import Waiting
from rainband.job.release import VERSION
from rainband.spec import RunSpec
from rainband.spec.scalars import LARGEST_INTEGER
from rainband.text import node_state
from rainband_coordinator.decide.callers import ADMIN


class State(enum.StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    PAUSED = "paused"
    COMPLETED = "completed"
    FAILED = "failed"
    STOPPED = "stopped"


ACTIVE = (State.QUEUED, State.RUNNING)


class Intent(enum.StrEnum):
    """Why a run's shards have been told to save and end their generation."""

    PAUSE = "pause"
    STOP = "stop"
    MOVE = "move"
    FAIL = "fail"


class Departure(enum.StrEnum):
    """Why a seat was given up. It is the text of a `worker_left` event."""

    LEFT = "left"
    REOPENING = "opening its data again"
    PAUSED = "paused"
    STOPPED = "stopped"
    COMPLETED = "completed"
    FAILED = "failed"
    LOST = "lost"
    SUSPENDED = "suspended"
    TOO_SLOW = "too slow to leave"


FAULTS = (Departure.FAILED, Departure.LOST, Departure.SUSPENDED, Departure.TOO_SLOW)


class Record(BaseModel):
    """A field is stored under its alias, if it has one. Loading drops the keys that it lacks."""

    model_config = ConfigDict(
        ser_json_inf_nan="constants", protected_namespaces=(), populate_by_name=True
    )


class Progress(Record):
    steps: int = 0
    total_steps: Annotated[int, AfterValidator(lambda steps: min(steps, LARGEST_INTEGER))] = 0
    """No more than a message can hold."""
    samples: int = 0
    skipped: int = 0
    frontier: int = 0
    seconds: float = 0.0
    loss: float | None = None
    eval: dict[str, float] = {}
    epoch: int = 0
    best_step: int | None = None
    eval_step: int | None = None


class Failure(Record):
    message: str
    traceback: str = ""
    node: str = ""
    fatal: bool = False
    before_training: bool = False
    after_training: bool = False


class Place(Record):
    """What a restarted coordinator must know of a node that has yet to come back."""

    node: str
    name: str
    machine: str = ""
    host: str = ""
    is_remote: bool = False
    device: str = ""
    device_pool: str = ""


class Seat(Place):
    leaving: bool = False
    held: bool = False
    """Its trainer may not train until its data has been accepted."""
    is_early: bool = False
    """It was given out before the first step."""
    companions: list[Place] = []
    """If it is a group's: the other workers, which only lend their devices."""
    devices: list[str] = []
    """Of all its processes then, as in `Node.device_id`."""

    @property
    def places(self) -> list[Place]:
        return [self, *self.companions]

    @property
    def lost_devices(self) -> list[tuple[str, str]]:
        """With their pool: those that it goes on using after a companion's death, among others."""
        is_short = len(self.devices) > len(self.places)
        return [(self.device_pool, device) for device in self.devices if device and is_short]


class DataView(Record):
    """The training data and the held-out data, as a trainer sees them."""

    samples: tuple[int, int]
    statistics: Annotated[tuple[list[float], list[float]], Field(alias="prints")] = ([], [])
    """Of a few seeded samples of each."""


class DataGroup(Record):
    """The workers that see the same data."""

    view: DataView
    names: list[str] = []
    reports: int = 0
    is_early: bool = False
    """One of them was seated before the first step."""


class ShardPlace(Place):
    address: str
    share: int = 1
    """Of the model, in proportion to the other shards'."""


class Origin(Record):
    """The model as the first worker built it."""

    model_bytes: int
    """Of the trained parameters."""
    sha256: str
    table_bytes: int = 0
    """Of the sparse tables, which no push holds a copy of."""
    has_eval_data: bool = True


_OF_ANY_SCRIPT = Origin(model_bytes=16 << 20, sha256="")
"""Nobody knows what a torchrun script will send. This much gets a shard for each link."""


class Checkpoint(Record):
    name: str
    """Of its folder; empty for the origin."""
    files: list[str]
    progress: Progress

    @classmethod
    def of_origin(cls, total_steps: int) -> "Checkpoint":
        return cls(name="", files=["origin"], progress=Progress(total_steps=total_steps))

    def at_length(self, total_steps: int) -> "Checkpoint":
        """It may be from before the run was extended, and then nothing in it is final any more."""
        progress = self.progress
        if progress.total_steps >= total_steps:
            return self
        was_final = progress.eval and progress.eval_step is None
        marks: dict[str, int | None] = {"total_steps": total_steps, "best_step": None}
        marks |= {"eval_step": progress.steps} if was_final else {}
        return self.model_copy(update={"progress": progress.model_copy(update=marks)})


class Heritage(Record):
    """The checkpoint that a run begins with, and what of its old run must stay as it was."""

    checkpoint: Checkpoint
    spec_json: str
    """Less `params`."""
    train_samples: int
    computes_order: bool
    optimizers: list[str]
    trained: int
    """A checksum of the trained tensors' names, dtypes and shapes, and their optimizers' groups."""


class Result(Record):
    """The model as the lead's code has left it, where that is not the last checkpoint's."""

    sha256: str
    eval: dict[str, float]


class ShardTotals(Record):
    server: str
    totals: dict[str, int | float]
    staleness: dict[int, int]
    workers: list[tuple[str, dict[str, int | float]]]


class Pool(Record):
    """A run's place in a sweep."""

    sweep_id: str
    trial: int
    size: int | None
    """The most workers that the sweep's runs may hold together."""


class Start(Record):
    """One start of a torchrun script, from the seating of its ranks until the last has left."""

    seats: list[int] = []
    """In the order of their ranks. A group's seat has several."""
    names: list[str] = []
    began_at: int | None = None
    """The run's step that rank 0 went on from, once it has taken one."""
    steps: int = 0
    """The most that a rank has taken since."""
    seconds_before: float = 0.0
    stored: Annotated[dict[int, list[StepRange]], Field(exclude=True)] = {}
    """By rank, as in `RankReport`."""
    ended: set[int] = set()
    """The ranks whose script has."""
    finished: set[int] = set()
    """The places of the seats whose script has, and whose files are here too."""
    is_closing: bool = False
    """Its ranks have been told to leave."""
    is_broken: bool = False
    """Something has failed, if only since then, so a collective may never end."""
    failure: Failure | None = None
    """The first."""


class Gang(Record):
    """The ranks of a torchrun script, which start and stop together."""

    starts: int = 0
    start: Start = Start()
    """It has no seats between two."""
    confirmed: tuple[int, int] = (0, 0)
    """The start and the step as of which all ranks' files are stored."""
    furthest: int = 0
    """The highest step that an earlier start has reached."""
    failures: int = 0
    """Since it last got further."""
    last_fault: str = ""
    repeats: int = 0
    """Of that in a row, whatever the progress."""


class Specified(Record):
    id: str
    name: str
    spec_json: str
    owner: str = ADMIN
    digests: dict[str, str] = {}
    """The SHA-256 of its files, where that is known."""
    is_trusted: Annotated[bool, Field(alias="by_admins")] = False
    """Admins both sent its code and chose to use it, so its trainers need not be confined."""

    @cached_property
    def spec(self) -> RunSpec:
        return RunSpec.from_json(self.spec_json)


class Run(Specified):
    submitted_at: float
    submitted_json: str = ""
    """The spec before anything was filled in, less `params`."""
    state: State = State.QUEUED
    failure: Failure | None = None
    progress: Progress = Progress()
    origin: Origin | None = None
    seats: dict[int, Seat] = {}
    away: dict[int, Seat] = {}
    """The seats of workers that are away. Their trainers go on, but count as no run's share."""
    last_seat: int = 0
    last_old_seat: int = 0
    """The last that was training when a generation ended, and so may hold its state."""
    generation: int = 0
    begun: int = 0
    """The latest generation whose shard 0 has said what it started from."""
    shards: list[ShardPlace] = []
    """Empty between placements."""
    restore: Checkpoint | None = None
    """What the placement starts from. None until a checkpoint has been found whole."""
    saved: Checkpoint | None = None
    """The newest one."""
    saved_commit: int = 0
    result: Result | None = None
    """It is exported in that checkpoint's place, once the run has completed or stopped."""
    intent: Intent | None = None
    reason: str = ""
    stats: dict[str, ShardTotals] = {}
    """By `generation/shard`."""
    model_name: str = ""
    worker_limit: int | None = None
    pool: Pool | None = None
    first_seat: Annotated[int, Field(alias="founder")] = 0
    """Its worker is to describe the run and upload the model, while there is no `origin`."""
    data_groups: Annotated[list[DataGroup], Field(alias="camps")] = []
    """The run's own comes first."""
    has_random_data: bool = False
    suspended: Annotated[dict[str, Failure], Field(alias="benched")] = {}
    """By node's id."""
    failing: Failure | None = None
    """What it will fail with, once it has been saved."""
    sound: Checkpoint | None = None
    """The last from before a refusal or a divergence, which `resume` must not get past."""
    failing_step: Annotated[int, Field(alias="fragile_step")] = 0
    """Where the workers' state was last lost with all of them."""
    is_extendable: bool = False
    """It has completed, and its last checkpoint holds all that more steps would need."""
    gang: Gang | None = None
    """For a torchrun script, which has no origin and no checkpoints."""
    heritage: Heritage | None = None
    missing_secrets: Annotated[list[str], Field(exclude=True)] = []
    """Those whose values the coordinator lacks. Its trainers go on, but no new one can start."""
    awaits_evaluation: bool = False
    """It trains no more, and stops once it has a score and its code has ended: a trial that was
    stopped unevaluated, or a run that is resumed because its code failed after stopping it."""

    @property
    def submitted_spec(self) -> RunSpec:
        """Without what its code, the defaults and the coordinator have filled in since."""
        keys = json.loads(self.submitted_json or self.spec_json)
        return RunSpec.from_dict(keys | {"params": self.spec.params})

    @property
    def has_eval_data(self) -> bool | None:
        """None until a worker has described the data."""
        if self.gang:
            return False
        return self.data_groups[0].view.samples[1] > 0 if self.data_groups else None

    @property
    def ranks_left(self) -> list[Seat]:
        """Of a torchrun script that goes on while another rank's worker is away or has finished."""
        if not self.gang or self.gang.start.is_closing:
            return []
        seats = self.gang.start.seats
        left = [self.seats[number] for number in seats if number in self.seats]
        return left if len(left) < len(seats) else []

    @property
    def size(self) -> Origin | None:
        """What its shards are chosen for. None while it can have none."""
        return _OF_ANY_SCRIPT if self.gang and self.gang.start.seats else self.origin

    @property
    def is_waiting(self) -> bool:
        """It has begun, and now neither trains nor evaluates for lack of something."""
        return self.state == State.RUNNING and isinstance(self.reason, Waiting)

    @property
    def is_ending(self) -> bool:
        return self.intent not in (None, Intent.MOVE)

    @property
    def sweep_id(self) -> str:
        return self.pool.sweep_id if self.pool else ""

    @property
    def secrets_holder(self) -> str:
        return self.sweep_id or self.id

    @property
    def pool_size(self) -> float:
        return (self.pool and self.pool.size) or math.inf

    @property
    def most_workers(self) -> int:
        return self.worker_limit or self.spec.workers

    @property
    def most_processes(self) -> int:
        """Runs share the cluster out in these, each of which takes one attached worker."""
        return self.spec.processes_of(self.most_workers)

    @property
    def min_processes(self) -> int:
        return self.spec.min_workers * self.smallest_group

    @property
    def has_groups(self) -> bool:
        return self.spec.group_size != 1

    @property
    def smallest_group(self) -> int:
        return 1 if self.takes_short_groups else self.spec.processes_of(1)

    @property
    def largest_group(self) -> int:
        size = self.spec.group_size
        return self.most_processes if size == "auto" else size

    @property
    def takes_short_groups(self) -> bool:
        """Once it has begun, it makes do with the devices that a machine has left."""
        return self.spec.group_size == "auto" or bool(self.progress.frontier and not self.gang)

    def processes_in(self, seats: Iterable[int]) -> int:
        return sum(1 + len(self.seats[number].companions) for number in seats)

    def workers_in(self, seats: Collection[int]) -> int:
        """As `workers` and `min_workers` count them."""
        return self.processes_in(seats) if self.spec.group_size == "auto" else len(seats)

    def are_enough(self, seats: Collection[int]) -> bool:
        return self.workers_in(seats) >= self.spec.min_workers

    def group_of(self, node: str) -> Seat | None:
        """The seat in which that worker is one of several."""
        groups = (seat for seat in self.all_seats.values() if seat.companions)
        return next((seat for seat in groups if any(p.node == node for p in seat.places)), None)

    @property
    def all_seats(self) -> dict[int, Seat]:
        return self.seats | self.away

    @property
    def nodes(self) -> list[str]:
        """The ids of all that serve it."""
        places = (place for seat in self.all_seats.values() for place in seat.places)
        return [place.node for place in (*places, *self.shards)]

    @property
    def staying(self) -> list[int]:
        """The seats that have not been asked to leave, oldest first."""
        return [number for number, seat in self.seats.items() if not seat.leaving]

    def uses_gpu_of(self, worker: "Node") -> bool:
        return worker.has_gpu and self.spec.gpus_per_worker != 0

    def workers_among(self, nodes: Mapping[str, "Node"]) -> list["Node"]:
        return [nodes[seat.node] for seat in self.seats.values()]


def to_remember(spec: RunSpec) -> str:
    """For `Run.submitted_json`."""
    return json.dumps(json.loads(spec.to_submission()) | {"params": {}})


class Model(Specified):
    """A registered one. `id` names its folder, and changes when it is replaced."""

    description: str
    added_at: float
    idempotency_key: str


@dataclass
class Node:
    id: str
    name: str
    is_worker: bool
    address: str = ""
    device: str = ""
    cpus: int = 1
    cpu_pool: str = ""
    memory: int = 0
    host: str = ""
    version: str = VERSION
    python: str = ""
    torch: str = ""
    packages: Mapping[str, str] = field(default_factory=dict)
    machine: str = ""
    is_remote: bool = False
    """A network lies between it and the coordinator, so only others can tell if it is dead."""
    links: Mapping[str, str] = field(default_factory=dict)
    """By address, for each server that it has tried: why it cannot reach that, or nothing."""
    admins_only: bool = False
    installs: bool = False
    device_id: str = ""
    device_pool: str = ""
    connected: bool = True
    has_hung_up: bool = False
    """Its stream was closed, as by its death, and did not just fall silent."""
    leaving: bool = False
    drained: bool = False
    came_at: float = -math.inf
    deadline: float = 0.0
    """It is away unless it is heard from by then."""
    away_since: float | None = None

    @property
    def place(self) -> dict[str, Any]:
        """The fields of a `Place`."""
        known = {name: getattr(self, name) for name in Place.model_fields if name != "node"}
        return known | {"node": self.id}

    @property
    def shown_address(self) -> str:
        """Without the name in a joined machine's certificate, which is only for its callers."""
        return self.address.rpartition("@")[2]

    @property
    def takes_work(self) -> bool:
        return not (self.leaving or self.drained)

    @property
    def has_gpu(self) -> bool:
        return self.device.startswith("cuda")

    def state(self, work: Sequence[Run]) -> str:
        return node_state(bool(work), self.takes_work)


@dataclass(frozen=True)
class Concerns:
    """Shard 0's. `node.proto` documents them."""

    overdue: Sequence[int] = ()
    spares: int = 0
    is_stranded: bool = False
    unsound: Mapping[int, str] = field(default_factory=dict)
    heard: Sequence[int] = ()
    seats_with_state: Sequence[int] = ()


@dataclass(frozen=True)
class RankReport:
    """`node.proto` documents it."""

    seat: int
    steps: int = 0
    seconds: float = 0.0
    began_at: int | None = None
    logged: Mapping[str, float] = field(default_factory=dict)
    stored: Sequence[StepRange] = ()
    has_ended: bool = False
    ended: Sequence[int] = ()
    failure: Failure | None = None
    is_sending: bool = False


@dataclass(frozen=True)
class Event:
    run: str
    kind: str
    """An `EventKind` of the protocol, in lower case and without the prefix."""
    text: str = ""
    node: str = ""
    step: int = 0
    values: Mapping[str, float] = field(default_factory=dict)
