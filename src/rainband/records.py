"""What the SDK tells its caller: plain, frozen values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rainband.stats import RunStats

if TYPE_CHECKING:
    import torch

RunState = Literal["queued", "running", "paused", "completed", "failed", "stopped"]
EventKind = Literal[
    "progress",
    "notice",
    "output",
    "eval",
    "checkpoint",
    "worker_joined",
    "worker_left",
    "state",
    "reconnecting",
]
LOG_KINDS = ("output", "notice", "eval", "state")


@dataclass(frozen=True)
class Failure:
    """Why a run or a worker failed. `traceback` has the user's own frames, if their code raised."""

    message: str
    traceback: str = ""
    node: str = ""
    after_training: bool = False
    """The code after the loop raised it, so the run has all of its training."""


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    """A run at one moment. Counts cover committed work only, so a rollback lowers them."""

    id: str
    name: str
    state: RunState
    reason: str = ""
    """Why the run is waiting; empty while it trains."""
    steps: int = 0
    total_steps: int = 0
    """0 until a worker has opened the data."""
    epoch: int = 0
    samples: int = 0
    skipped: int = 0
    """Batches left out because they were not finite."""
    seconds: float = 0.0
    """From the first step to the latest, without start-up."""
    loss: float | None = None
    eval: Mapping[str, float] = field(default_factory=dict)
    """The latest evaluation: the final one, of the whole set, unless `eval_step` is set."""
    spec: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """With its defaults filled in once a worker has built the model."""
    failure: Failure | None = None
    workers: tuple[str, ...] = ()
    servers: tuple[str, ...] = ()
    submitted_at: float = 0.0
    best_step: int | None = None
    """With early stopping: the step whose weights were best, once they are the result."""
    stats: RunStats | None = field(default=None, repr=False)
    """With `collect_stats`."""
    model: str | None = None
    """The registered model that it was started from."""
    worker_limit: int | None = None
    """The most workers that it may hold, once it has been scaled."""
    sweep_id: str | None = None
    """The sweep that it is a trial of."""
    benched: tuple[Failure, ...] = ()
    """Workers that are suspended for failing in it, each with its latest failure."""
    eval_step: int | None = None
    """While `eval` is only a periodic evaluation, and not the final one: its step."""
    owner: str = ""
    """The user who submitted it."""
    is_waiting: bool = False
    """It is `running`, but waits for what `reason` names, such as workers."""
    ranks: tuple[str, ...] = ()
    """Of a torchrun script, while it runs: its workers' names by rank."""
    starts: int = 0
    """How often a torchrun script has been started, resumes and restarts included."""
    groups: tuple[tuple[str, ...], ...] = ()
    """With several GPUs or processes to a worker: `workers` again, group by group."""
    missing_secrets: tuple[str, ...] = ()
    """Those of its `secrets` that the coordinator lacks, as after a restore."""

    @property
    def is_torchrun(self) -> bool:
        """Such a run's results are its files. It has no weights, samples or `total_steps`."""
        return bool(self.spec.get("torchrun"))

    @property
    def most_workers(self) -> int:
        """`worker_limit` once it has been scaled, and until then the spec's `workers`."""
        return self.worker_limit or int(self.spec["workers"])

    @property
    def group_size(self) -> int | Literal["auto"]:
        """How many processes of one machine are one worker."""
        return self.spec.get("processes_per_worker") or self.spec.get("gpus_per_worker") or 1

    @property
    def held_workers(self) -> int:
        """As `most_workers` counts them: groups, but with `auto` their processes."""
        return len(self.workers if self.group_size in (1, "auto") else self.groups)

    @property
    def most_processes(self) -> int:
        """Of a torchrun script, its ranks."""
        return self.most_workers * (1 if self.group_size == "auto" else self.group_size)

    @property
    def samples_per_second(self) -> float:
        return self.samples / self.seconds if self.seconds else 0.0

    @property
    def is_active(self) -> bool:
        """Whether the run will go on without being asked to."""
        return self.state in ("queued", "running")


@dataclass(frozen=True, kw_only=True)
class RunResult(RunInfo):
    """A run that has come to rest."""

    out: Path | None = None
    """The folder that `rainband.train` wrote, if it was given one."""
    _load: Callable[[], "dict[str, torch.Tensor]"] = field(repr=False, compare=False)

    def state_dict(self) -> "dict[str, torch.Tensor]":
        """The trained weights, ready for `model.load_state_dict`."""
        return self._load()


@dataclass(frozen=True)
class Event:
    """Something that happened to a run.

    `progress` events carry the run's new state in `run`. They and `reconnecting` are not stored,
    and repeat the last stored event's `sequence`.
    """

    kind: EventKind
    text: str = ""
    node: str = ""
    step: int = 0
    values: Mapping[str, float] = field(default_factory=dict)
    sequence: int = 0
    time: float = 0.0
    """Seconds since the Unix epoch."""
    run: RunInfo | None = None


Listener = Callable[[Event], None]


@dataclass(frozen=True, slots=True)
class Point:
    """Measurements taken once `step` steps were done."""

    kind: Literal["train", "log", "eval"]
    step: int
    values: Mapping[str, float]


@dataclass(frozen=True)
class Node:
    """A worker or a parameter server."""

    id: str
    name: str
    role: Literal["worker", "server"]
    address: str
    """Where a server listens."""
    device: str
    """A worker's device: `cpu` or `cuda:N`."""
    cpus: int
    memory: int
    """In bytes."""
    runs: tuple[str, ...]
    """The ids of the runs that it serves."""
    run_names: tuple[str, ...] = ()
    drained: bool = False
    version: str = ""
    """Its release of Rainband."""
    benched_for: tuple[str, ...] = ()
    """The names of the runs that it is suspended for."""
    python: str = ""
    torch: str = ""
    """The versions that it runs on."""
    machine: str = ""
    """The joined machine that it runs on. Empty if it did not come by an invitation."""
    admins_only: bool = False
    """A worker that cannot confine users' code, and so takes only admins' runs."""
    group: str = ""
    """If it is one of several workers that train as one: the name of the first of them."""


@dataclass(frozen=True)
class Machine:
    """One that has joined the cluster by an invitation."""

    name: str
    joined_at: float
    """Seconds since the Unix epoch."""
    nodes: tuple[str, ...]
    """The names of its workers and servers that are attached now."""


@dataclass(frozen=True)
class User:
    """A person with tokens of their own."""

    name: str
    is_admin: bool
    added_at: float
    """Seconds since the Unix epoch. 0 for `admin`, whom the cluster's own token stands for."""


@dataclass(frozen=True)
class Checkpoint:
    """One of those that a run keeps."""

    step: int
    epoch: int
    loss: float | None
    eval: Mapping[str, float]
    """The latest evaluation by then, which is of `eval_step`."""
    eval_step: int | None
    size: int
    """In bytes."""
    saved_at: float
    """Seconds since the Unix epoch."""
    is_continuable: bool
    """It has more than the weights, so that a run can `continue_from` it."""


@dataclass(frozen=True)
class Mirror:
    """The copy of the coordinator's state that `--mirror` keeps."""

    url: str
    lag_seconds: float | None
    """How much older it is than the state. None until it has had a whole copy."""
    fault: str
    """Why the latest try to bring it up to date has failed, if it has."""
    is_behind: bool
    """It lacks a decision or a checkpoint, and not only metrics or output."""


@dataclass(frozen=True)
class ModelInfo:
    """A registered model."""

    name: str
    description: str
    spec: Mapping[str, Any] = field(repr=False)
    """What its runs have by default."""
    added_at: float
    """Seconds since the Unix epoch."""
    owner: str = ""
    """The user who added it."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One point of a sweep, and how its run has done."""

    number: int
    state: RunState
    values: Mapping[str, Any]
    """The swept keys that apply to it. Empty until a Bayesian trial starts."""
    run_id: str | None = None
    run_name: str | None = None
    score: float | None = None
    """The goal's metric, as last evaluated. Once it is over: that of its last weights, or None."""
    eval: Mapping[str, float] = field(default_factory=dict)
    steps: int = 0
    total_steps: int = 0
    seconds: float = 0.0
    failure: str | None = None
    eval_step: int | None = None
    """While `eval` is only a periodic evaluation, and not the final one: its step."""
    reason: str = ""
    """Why it waits, or why it cannot be the best although it is over."""
    is_waiting: bool = False
    """As in `RunInfo`."""


@dataclass(frozen=True, kw_only=True)
class SweepInfo:
    """A sweep at one moment."""

    id: str
    name: str
    state: RunState
    spec: Mapping[str, Any] = field(repr=False)
    submitted_at: float
    metric: str
    maximizes: bool
    counts: Mapping[str, int]
    """Of its trials, by state."""
    best: Trial | None
    """Among those that are over, and whose runs have not been deleted."""
    trials: tuple[Trial, ...] = field(default=(), repr=False)
    """Best first. A listing leaves them out."""
    owner: str = ""
    """The user who submitted it."""
    notes: tuple[str, ...] = ()
    """Sentences that say why there is no `best`, or which trials the choice leaves out."""
    waiting: int = 0
    """How many of the trials that `counts` has as running are waiting, such as for workers."""

    @property
    def is_active(self) -> bool:
        return self.state == "running"
