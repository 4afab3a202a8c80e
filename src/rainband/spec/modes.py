"""The four ways in which workers combine what they learn, and the keys of each."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from rainband.spec import messages
from rainband.spec.messages import Problem, fold
from rainband.spec.scalars import Flag, Number, Whole, choose, one_of
from rainband.spec.section import Section, respell

_ALIASES = {"sync": "synchronous", "async": "downpour"}


class _ModeSection(Section):
    prefix: ClassVar[str] = "mode"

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
    """A barrier each step: the servers apply the mean of the step's gradients once."""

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

    def _conflicts(self) -> Iterator[Problem]:
        if self.deterministic and self.sync_freq != 1:
            advice = f"that needs mode.sync_freq 1, not {self.sync_freq}"
            yield messages.bad_value("mode.deterministic", True, advice)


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


class Elastic(_ModeSection):
    """EASGD: each worker's replica and the centre pull on each other (Zhang et al., 2015)."""

    type: Literal["elastic"] = Field(default="elastic", description="The mode's name.")
    alpha: Number = Field(
        default=0.0,
        ge=0,
        le=1,
        description="The share of their difference by which replica and centre each move at an "
        "exchange. 0 is automatic: 0.9 divided by the live workers.",
    )
    sync_freq: Whole = Field(
        default=0, ge=0, description="A worker's batches between exchanges. 0 is automatic: 8."
    )
    overlap: Flag = Field(
        default=True, description="Over a network, go on training while an exchange is in transit."
    )


class Averaging(_ModeSection):
    """Local SGD: replicas train alone, then take their sample-weighted mean at a barrier."""

    type: Literal["averaging"] = Field(default="averaging", description="The mode's name.")
    sync_freq: Whole = Field(default=5, ge=1, description="Steps between averages.")
    save_updater: Flag = Field(
        default=True, description="Average the optimizer's state too. False resets it instead."
    )
    outer_lr: Number = Field(
        default=1.0, gt=0, description="The rate at which the replicas' mean change is applied."
    )
    outer_momentum: Number = Field(
        default=0.0, ge=0, lt=1, description="Nesterov momentum on the replicas' mean change."
    )


Mode = Synchronous | Downpour | Elastic | Averaging

MODES: dict[str, type[Mode]] = {
    "synchronous": Synchronous,
    "downpour": Downpour,
    "elastic": Elastic,
    "averaging": Averaging,
}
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
