"""What a scene of the speed benchmarks consists of."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from layouts import Layout, OneHost


@dataclass(frozen=True)
class Ours:
    name: str
    """On the command line."""
    label: str
    spec: Mapping[str, object] = field(default_factory=dict, compare=False)
    layout: Layout | None = None
    """In place of the scene's, so that several layouts can share one peer."""
    runs_ddp_script: bool = False
    """With `--torchrun`, in place of a model file."""


@dataclass(frozen=True)
class Peer:
    name: str
    """On the command line, and in `peers.Job`."""
    label: str


Contestant = Ours | Peer

DDP, DDP_FP16 = Peer("ddp", "DDP"), Peer("ddp-fp16", "DDP, fp16 hook")
PLAIN_LOOP, NO_COMMUNICATION = Peer("limit", "a plain loop"), Peer("limit", "no communication")
SYNCHRONOUS = Ours("synchronous", "synchronous")
ON_WORKERS = Ours(
    "on-workers",
    "optimizer on workers",
    {"mode": {"type": "synchronous", "optimizer_on": "workers"}},
)


def compressed(codec: str) -> Ours:
    return Ours(codec, f"synchronous, {codec}", {"compression": codec})


def unchanged(like: Ours) -> Ours:
    """DDP's own script under Rainband, with the same keys."""
    spec = {key: value for key, value in like.spec.items() if key != "mode"}
    words = [like.name] if spec else []
    name, label = "-".join(["torchrun", *words]), ", ".join(["--torchrun", *words])
    return Ours(name, label, spec, like.layout, runs_ddp_script=True)


class Gauge(Enum):
    """What a scene measures. `gauges.py` says how."""

    SPEED = auto()
    COMPUTING = auto()
    SERVER_CPU = auto()
    HIDDEN = auto()


@dataclass(frozen=True)
class Contest:
    contestant: Contestant
    against: Contestant | None
    """None where the contestant's figure is a share already."""
    target: float | None = None
    is_headline: bool = True


@dataclass(frozen=True)
class Scene:
    title: str
    model: str
    layout: Layout | OneHost
    contests: list[Contest]
    warmup: int
    steps: int
    """Those that are timed, after the warm-up."""
    gauge: Gauge = Gauge.SPEED
    repeats: int = 5
    stretches: int = 1
    """A turn's steps are timed in so many parts, which gives a range without repeats."""
    straggler: bool = False
    """One worker computes four times as slowly as the others."""
    ddp_steps: int | None = None
    """Where the links or a sleep set DDP's pace, its steps are all alike, and so many will do."""

    @property
    def contestants(self) -> list[Contestant]:
        sides = (side for each in self.contests for side in (each.contestant, each.against))
        return list(dict.fromkeys(side for side in sides if side))

    def layout_of(self, contestant: Contestant) -> Layout | OneHost:
        return (isinstance(contestant, Ours) and contestant.layout) or self.layout
