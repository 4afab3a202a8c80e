"""The ways in which workers combine what they learn: the keys of each, and what follows from them.

A new mode is a class here, added to `Mode`, and a file in each of `rainband_ps.centre.rules` and
`rainband.trainer.modes`, added to that package's `registry.py`.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import BeforeValidator, Field

from rainband.spec import messages
from rainband.spec.limits import MAX_PERIOD
from rainband.spec.messages import Problem, fold
from rainband.spec.scalars import Flag, Number, Whole, choose, flag, one_of
from rainband.spec.section import Section, respell
from rainband.text import counted

AUTO_ELASTIC_PERIOD = 8
AUTO_ELASTIC_BETA = 0.9
"""EASGD's beta. An automatic alpha is this divided by the live workers."""

AUTO_DILOCO_PERIODS = (8, 500)
"""The least and the most that an automatic `sync_freq` comes to."""
_AUTO_FRAGMENTS = 8
_FEWEST_EXCHANGES_WITH_MOMENTUM = 4
"""In fewer, a step that goes too far is never put right."""
_FEWEST_ISOTROPIC_EXCHANGES = 10
"""In fewer, the directions that `isotropic` holds back have not been learnt yet."""

Side = Literal["auto", "workers", "servers"]
OuterStep = Literal["auto", "isotropic", "nesterov", "mean"]

_CHOSEN = ("optimizer_on", "outer_step")
_ALIASES = {"sync": "synchronous", "async": "downpour"}


class _ModeSection(Section):
    prefix: ClassVar[str] = "mode"

    sends_gradients: ClassVar[bool] = False
    """Otherwise workers train replicas, and send weights."""
    fewer_exchanges: ClassVar[str] = "raise mode.sync_freq"
    """The advice for a run that spends its time exchanging."""

    @property
    def has_barriers(self) -> bool:
        """Whether all workers wait while the servers update."""
        return False

    @property
    def workers_step(self) -> bool:
        """Whether the servers only sum, and every worker applies every step itself."""
        return False

    @property
    def fragment_count(self) -> int:
        """How many parts of the weights travel separately. 0 if they always travel whole."""
        return 0

    @property
    def needs_whole_matrices(self) -> bool:
        """Whether the servers treat a matrix as more than its elements."""
        return False

    @property
    def undecided(self) -> set[str]:
        """The dotted keys that are `auto` until the run begins, and then hold its choice."""
        return {f"{self.prefix}.{key}" for key in _CHOSEN if getattr(self, key, None) == "auto"}

    @abstractmethod
    def resolved(self, steps_per_epoch: int) -> "Mode":
        """The algorithm that the keys come down to, with its period settled."""

    @abstractmethod
    def describe(self) -> str:
        """Of a resolved mode: the values that were chosen, in a phrase."""

    @classmethod
    def _prepare(cls, data: Mapping[Any, object]) -> dict[Any, Any]:
        keys = respell(data, MODE_KEYS, cls.prefix)
        if "type" in keys:
            keys["type"] = mode_name(keys["type"])
        return keys

    @classmethod
    def _unknown(cls, key: object) -> Problem:
        if owners := [name for name, mode in MODES.items() if key in mode.model_fields]:
            chosen = f"mode {cls.model_fields['type'].default}"
            return messages.misplaced(f"mode.{key}", chosen, owners)
        known = {name: f"mode.{name}" for name in MODE_KEYS}
        return messages.unknown_key(cls.prefix, key, known, cls.model_fields)


class Synchronous(_ModeSection):
    """A barrier each step: the optimizer is applied once, to the mean of the step's gradients."""

    type: Literal["synchronous"] = Field(default="synchronous", description="The mode's name.")
    sync_freq: Whole = Field(
        default=1,
        ge=0,
        description="In epochs. 1 is fully synchronous; above 1, workers train alone and are "
        "averaged this often; 0 is asynchronous, as downpour.",
    )
    deterministic: Flag = Field(
        default=False,
        description="Give the same bits whichever worker computes which batch, on like hardware.",
    )
    optimizer_on: Annotated[Side, one_of(get_args(Side))] = Field(
        default="auto",
        description="Where the optimizer runs. auto chooses when the run starts, and says why.",
    )

    sends_gradients: ClassVar[bool] = True
    fewer_exchanges: ClassVar[str] = "raise batch_size, or use mode averaging"

    @property
    def has_barriers(self) -> bool:
        return self.sync_freq > 0

    @property
    def workers_step(self) -> bool:
        return self.optimizer_on == "workers"

    def resolved(self, steps_per_epoch: int) -> "Mode":
        if self.sync_freq > 1:
            return Averaging(sync_freq=min(self.sync_freq * steps_per_epoch, MAX_PERIOD))
        return self if self.sync_freq else Downpour()

    def describe(self) -> str:
        return "synchronous"

    def _conflicts(self) -> Iterator[Problem]:
        if self.deterministic and self.sync_freq != 1:
            advice = f"that needs mode.sync_freq 1, not {self.sync_freq}"
            yield messages.bad_value("mode.deterministic", True, advice)
        if self.optimizer_on != "auto" and self.sync_freq != 1:
            advice = f"that needs mode.sync_freq 1, not {self.sync_freq}"
            yield messages.bad_value("mode.optimizer_on", self.optimizer_on, advice)


class Downpour(_ModeSection):
    """No barrier: the servers apply each gradient on arrival (Dean et al., 2012)."""

    type: Literal["downpour"] = Field(default="downpour", description="The mode's name.")
    n_push: Whole = Field(default=1, ge=1, description="Batches summed into one push.")
    n_fetch: Whole = Field(default=1, ge=1, description="Batches between fetches of the weights.")
    max_staleness: Whole | None = Field(
        default=None,
        ge=0,
        description="In updates. A staler push is computed again. Unbounded by default.",
    )
    damping: Annotated[Literal["auto", "none"], one_of(("auto", "none"))] = Field(
        default="auto",
        description="auto adapts the optimizer to stale gradients; none applies it as given.",
    )

    sends_gradients: ClassVar[bool] = True
    fewer_exchanges: ClassVar[str] = "raise mode.n_push and mode.n_fetch"

    def resolved(self, steps_per_epoch: int) -> "Mode":
        return self.model_copy(update={"n_push": min(self.n_push, MAX_PERIOD)})

    def describe(self) -> str:
        period = f", a push every {self.n_push:,} batches" if self.n_push == MAX_PERIOD else ""
        return f"downpour, damping {self.damping}{period}"


def auto_elastic_keep(workers: int) -> float | None:
    """The share of its lead over the centre that a replica keeps at an exchange, when alpha is
    automatic. None if the workers are so few that the replica moves by alpha, as the centre does.
    """
    return 1 - 1 / math.sqrt(min(workers, 16)) if workers >= 3 else None


class Elastic(_ModeSection):
    """EASGD: each worker's replica and the centre pull on each other (Zhang et al., 2015)."""

    type: Literal["elastic"] = Field(default="elastic", description="The mode's name.")
    alpha: Number = Field(
        default=0.0,
        ge=0,
        le=1,
        description="The share of their difference by which replica and centre each move at an "
        "exchange. 0 is automatic: the centre moves by 0.9 divided by the live workers, and from "
        "three workers on the replicas follow it.",
    )
    sync_freq: Whole = Field(
        default=0, ge=0, description="A worker's batches between exchanges. 0 is automatic: 8."
    )
    overlap: Flag = Field(
        default=True, description="Over a network, go on training while an exchange is in transit."
    )

    def resolved(self, steps_per_epoch: int) -> "Mode":
        period = min(self.sync_freq or AUTO_ELASTIC_PERIOD, steps_per_epoch, MAX_PERIOD)
        return self.model_copy(update={"sync_freq": period})

    def describe(self) -> str:
        alpha = self.alpha or f"{AUTO_ELASTIC_BETA} / live workers"
        return f"elastic, alpha {alpha}, an exchange every {counted(self.sync_freq, 'batch', 'es')}"


def _flag_or_local(value: object) -> bool | str:
    if isinstance(value, str) and fold(value) == "local":
        return "local"
    try:
        return flag(value)
    except ValueError:
        raise ValueError("it must be true, false or local") from None


class Averaging(_ModeSection):
    """Local SGD: replicas train alone, then take their sample-weighted mean at a barrier."""

    type: Literal["averaging"] = Field(default="averaging", description="The mode's name.")
    sync_freq: Whole = Field(default=5, ge=1, description="Steps between averages.")
    save_updater: Annotated[bool | Literal["local"], BeforeValidator(_flag_or_local)] = Field(
        default=True,
        description="Average the optimizer's state too. False resets it instead, and with local "
        "each worker keeps its own.",
    )
    outer_lr: Number = Field(
        default=1.0, gt=0, description="The rate at which the replicas' mean change is applied."
    )
    outer_momentum: Number = Field(
        default=0.0, ge=0, lt=1, description="Nesterov momentum on the replicas' mean change."
    )

    @property
    def has_barriers(self) -> bool:
        return True

    @property
    def has_velocity(self) -> bool:
        return self.outer_momentum > 0

    @property
    def has_outer_step(self) -> bool:
        """Or else the centre becomes the plain mean."""
        return self.has_velocity or self.outer_lr != 1

    @property
    def sends_updater(self) -> bool:
        """Whether the optimizer's state travels, and the servers hold its mean."""
        return self.save_updater is True

    def resolved(self, steps_per_epoch: int) -> "Mode":
        period = min(self.sync_freq, steps_per_epoch, MAX_PERIOD)
        return self.model_copy(update={"sync_freq": period})

    def describe(self) -> str:
        return f"replicas averaged every {counted(self.sync_freq, 'step')}"


class Diloco(_ModeSection):
    """Streaming DiLoCo: fragments are averaged in turn, behind the computing (Douillard, 2025)."""

    type: Literal["diloco"] = Field(default="diloco", description="The mode's name.")
    sync_freq: Whole = Field(
        default=0,
        ge=0,
        description="Steps between two exchanges of the same fragment. 0 is automatic: the fewest "
        "that keep the workers busy.",
    )
    fragments: Whole = Field(
        default=0,
        ge=0,
        le=64,
        description="The parts of the weights, which take turns. 0 is automatic.",
    )
    delay: Whole = Field(
        default=0,
        ge=0,
        le=MAX_PERIOD,
        description="Steps from a fragment's push until the centre's is mixed in. 0 is automatic: "
        "as soon as it has arrived.",
    )
    mix: Number = Field(
        default=0.0,
        ge=0,
        lt=1,
        description="The share of its own values that a replica keeps then.",
    )
    outer_step: Annotated[OuterStep, one_of(get_args(OuterStep))] = Field(
        default="auto",
        description="How the replicas' mean change moves the centre. auto chooses when the run "
        "starts, and says why; with outer_lr or outer_momentum it is nesterov.",
    )
    outer_lr: Number | None = Field(
        default=None,
        gt=0,
        description="The rate at which the replicas' mean change is applied. By default it is "
        "chosen with the outer step.",
    )
    outer_momentum: Number | None = Field(
        default=None,
        ge=0,
        lt=1,
        description="Nesterov momentum on the replicas' mean change. By default it is chosen "
        "with the outer step.",
    )

    fewer_exchanges: ClassVar[str] = "raise mode.sync_freq, and leave mode.delay at 0"

    @property
    def fragment_count(self) -> int:
        """If automatic, a power of two, so that they can take their turns in equal groups."""
        most = min(self.sync_freq or _AUTO_FRAGMENTS, _AUTO_FRAGMENTS)
        return self.fragments or 1 << (most.bit_length() - 1)

    @property
    def needs_whole_matrices(self) -> bool:
        return self.outer_step == "isotropic"

    @property
    def has_velocity(self) -> bool:
        return self.needs_whole_matrices or self.outer_values(workers=1)[1] > 0

    def decided(self, workers: int, steps: int, is_adaptive: bool) -> tuple["Diloco", str]:
        """With the outer step and its values for a run of this size, and why it is that step.

        An optimizer that `is_adaptive`, as Adam is, scales its steps to one replica's noise. The
        mean of several replicas then falls short of what their joint batch would allow, and takes
        larger values. docs/performance.md has the measurements.
        """
        exchanges = -(-steps // (self.sync_freq or AUTO_DILOCO_PERIODS[0]))
        values: dict[str, float] = {}
        if self.outer_step != "auto":
            outer_step, why = self.outer_step, "mode.outer_step says so"
        elif given := self._given_values():
            outer_step, why = "nesterov", f"mode.{min(given)} is given"
        elif workers == 1:
            outer_step, why = "mean", "one worker then trains as a plain loop does"
        elif exchanges < _FEWEST_EXCHANGES_WITH_MOMENTUM:
            outer_step, why = "mean", f"the run has only {counted(exchanges, 'exchange')}"
        elif is_adaptive and exchanges < _FEWEST_ISOTROPIC_EXCHANGES:
            outer_step, why = "nesterov", f"the run has only {counted(exchanges, 'exchange')}"
            values = {"outer_lr": 1.0 if workers < 4 else 1.4, "outer_momentum": 0.5}
        else:
            outer_step, why = "isotropic", "it brings several workers closest to synchronous"
        if outer_step == "isotropic" and is_adaptive and workers > 1:
            values = {"outer_lr": 1.8, "outer_momentum": 0.8}
        elif outer_step == "isotropic":
            rate = min(max(0.4 + 0.4 * math.sqrt(workers), 1), 1.6)
            values = {"outer_lr": round(rate, 1), "outer_momentum": 0.5}
        choice = values | self._given_values() | {"outer_step": outer_step}
        return self.model_copy(update=choice), why

    def outer_values(self, workers: int) -> tuple[float, float]:
        """The rate and the momentum. The mean of many replicas is steady enough for more."""
        if self.outer_step == "mean":
            return 1.0, 0.0
        momentum = min(max(1 - 1 / math.sqrt(max(workers, 1)), 0.5), 0.7)
        given = self.outer_momentum
        return self.outer_lr or 0.7, momentum if given is None else given

    def resolved(self, steps_per_epoch: int) -> "Mode":
        return self.model_copy(update={"sync_freq": min(self.sync_freq, MAX_PERIOD)})

    def describe(self) -> str:
        period = f"every {counted(self.sync_freq, 'step')}" if self.sync_freq else "as links allow"
        return f"diloco, exchanges {period}"

    def _given_values(self) -> dict[str, float]:
        values = {"outer_lr": self.outer_lr, "outer_momentum": self.outer_momentum}
        return {key: value for key, value in values.items() if value is not None}

    def _conflicts(self) -> Iterator[Problem]:
        for key, value in self._given_values().items() if self.outer_step == "mean" else ():
            advice = "that needs mode.outer_step isotropic or nesterov"
            yield messages.bad_value(f"mode.{key}", value, advice)
        if self.fragments > self.sync_freq > 0:
            advice = f"each needs a step of its own, and mode.sync_freq is {self.sync_freq}"
            yield messages.bad_value("mode.fragments", self.fragments, advice)
        if self.delay >= self.sync_freq > 0:
            advice = f"it must be less than mode.sync_freq, which is {self.sync_freq}"
            yield messages.bad_value("mode.delay", self.delay, advice)


Mode = Synchronous | Downpour | Elastic | Averaging | Diloco

MODES: dict[str, type[Mode]] = {mode.model_fields["type"].default: mode for mode in get_args(Mode)}
MODE_KEYS = tuple(dict.fromkeys(key for mode in MODES.values() for key in mode.model_fields))


def mode_name(value: object) -> str:
    """The proper name of the mode that `value` spells."""
    try:
        return choose(value, MODES, _ALIASES)
    except ValueError as error:
        raise messages.refuse([messages.bad_value("mode.type", value, str(error))]) from None


def same_mode(first: object, second: object) -> bool:
    """Whether two values spell the same name, be it a mode's or not."""
    one, other = fold(str(first)), fold(str(second))
    return _ALIASES.get(one, one) == _ALIASES.get(other, other)


def build_mode(value: object) -> Mode:
    """The mode that a mapping of keys describes. Without `type` it is synchronous."""
    if not isinstance(value, Mapping):
        advice = "it must be a mode's name, or a mapping such as {type: elastic, alpha: 0.3}"
        raise messages.refuse([messages.bad_value("mode", value, advice)])
    keys = respell(value, MODE_KEYS, "mode")
    return MODES[mode_name(keys.get("type", "synchronous"))].model_validate(keys)
