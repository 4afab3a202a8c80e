"""Lets a run that continues from another's checkpoint have its own rates and schedules.

A saved optimizer or scheduler holds its settings together with its progress. So every checkpoint
also says how each kept object was built. What the new code builds differently goes before what is
loaded, and a schedule that differs is gone through again, as far as the old one had come.
"""

import json
import zlib
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from rainband.errors import ModelError
from rainband.trainer.optim.groups import read_values, write_value
from rainband.trainer.optim.schedule import Schedule
from rainband.trainer.optim.schedule_length import count_of
from rainband.trainer.packing import has_state

_KEY = "built"
"""In a checkpoint's metadata."""
_USUAL_SETTINGS = ("lr", "initial_lr", "betas", "momentum", "weight_decay", "eps")

Settings = dict[str, int]
"""A checksum of each."""


@dataclass
class _Built:
    kept: Any
    settings: Settings
    values: Any
    """To go back to: a `Schedule`, an optimizer's groups, or the plain parts of another's state."""
    count: int | None


class Retuning:
    def __init__(self, source: str | None) -> None:
        """`source` is the run's `continue_from`."""
        self._source = source
        self._built: dict[str, _Built] = {}

    def note(self, name: str, kept: Any) -> None:
        """An object that has yet to be used or loaded."""
        values: Any
        if (count := count_of(kept)) is None:
            settings = _checksums(values := deepcopy(_plain_parts(kept)))
        else:
            settings = _checksums({"state": kept.state_dict()})
            values = Schedule([kept.optimizer], [kept]) if self._source else None
        settings |= _checksums({"class": _kind(kept).removeprefix("_Held")})
        self._built[name] = _Built(kept, settings, values, count)

    def metadata(self) -> dict[str, str]:
        settings = {name: built.settings for name, built in self._built.items()}
        optimizers = sorted(self._optimizers())
        return {_KEY: json.dumps({"from": self._source, "of": settings, "optimizers": optimizers})}

    def check(self, metadata: Mapping[str, str]) -> None:
        """Before a checkpoint is loaded."""
        if not (old := self._inherited(metadata)):
            return
        for name in old["optimizers"]:
            own = self._optimizers().get(name)
            if own is None or own.settings["class"] != old["of"][name]["class"]:
                raise ModelError(
                    f"cannot continue from {self._source}: its optimizer {name!r} now has another "
                    "class or name. Undo that, or start from its weights alone, with "
                    f"--weights run:{self._source}"
                )

    def apply(self, metadata: Mapping[str, str]) -> None:
        """Once it has been."""
        if (old := self._inherited(metadata)) is None:
            return
        changed = {name: self._changed(name, old.get("of")) for name in self._built}
        schedulers = self._outer_schedulers()
        for name, built in self._built.items():
            if isinstance(built.kept, Optimizer):
                for key in changed[name] - {"class"}:
                    number, _, setting = key.partition("/")
                    write_value(built.kept.param_groups[int(number)], setting, built.values[key])
                own = {n: b for n, b in schedulers.items() if b.kept.optimizer is built.kept}
                # A checkpoint does not have a schedule's function, so that may have changed too.
                if any(
                    changed[n] or changed[name] or isinstance(b.kept, LambdaLR)
                    for n, b in own.items()
                ):
                    _go_through_again(list(own.values()))
            elif built.count is None and (keys := changed[name] - {"class"}):
                _set(built.kept, {key: deepcopy(built.values[key]) for key in keys})

    def _inherited(self, metadata: Mapping[str, str]) -> dict[str, Any] | None:
        """None for a checkpoint of this run's own. Empty if it does not say how it was built."""
        old: dict[str, Any] = json.loads(metadata.get(_KEY, "{}"))
        return old if self._source and old.get("from") != self._source else None

    def _changed(self, name: str, old: Mapping[str, Settings] | None) -> set[str]:
        built = self._built[name]
        if old is not None:  # an object that is new has been loaded with nothing
            before = old.get(name, built.settings)
            return {key for key, value in built.settings.items() if before.get(key) != value}
        # An older checkpoint does not say. The new code's settings stand, but not over a plateau's.
        if not isinstance(built.kept, Optimizer):
            return set() if built.count is None else {"state"}
        others = (each.kept for each in self._built.values())
        is_lowered = any(isinstance(each, ReduceLROnPlateau) for each in others)
        usual = _USUAL_SETTINGS[is_lowered:]
        return {key for key in built.settings if key.partition("/")[2] in usual}

    def _optimizers(self) -> dict[str, _Built]:
        return {name: b for name, b in self._built.items() if isinstance(b.kept, Optimizer)}

    def _outer_schedulers(self) -> dict[str, _Built]:
        """Each once, and none that another steps."""
        found = {id(b.kept): (n, b) for n, b in self._built.items() if b.count is not None}
        for _, built in list(found.values()):
            for part in vars(built.kept).values():
                for each in part if isinstance(part, list | tuple) else [part]:
                    found.pop(id(each), None)
        return dict(found.values())


def _go_through_again(schedulers: list[_Built]) -> None:
    steps = [(count_of(each.kept) or 0) - (each.count or 0) for each in schedulers]
    for each in schedulers:
        each.values.rewind()
    for step in range(max(steps)):
        for each, own in zip(schedulers, steps, strict=True):
            if step < own:
                each.kept.step()


def _plain_parts(kept: Any) -> dict[str, Any]:
    if isinstance(kept, Optimizer):
        groups = enumerate(read_values(kept.param_groups))
        return {f"{number}/{key}": v for number, group in groups for key, v in group.items()}
    state, parts = kept.state_dict() if has_state(kept) else kept, {}
    for key, value in state.items() if isinstance(state, Mapping) else ():
        if isinstance(key, str) and _is_plain(value):
            parts[key] = value
    return parts


def _is_plain(value: object) -> bool:
    items = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(item, int | float | str) for item in items)


def _set(kept: Any, values: Mapping[str, Any]) -> None:
    if has_state(kept):
        kept.load_state_dict({**kept.state_dict(), **values})
    else:
        kept.update(values)


def _checksums(values: Mapping[str, Any]) -> Settings:
    texts = {key: json.dumps(value, default=_kind, skipkeys=True) for key, value in values.items()}
    return {key: zlib.crc32(text.encode()) for key, text in texts.items()}


def _kind(value: object) -> str:
    return type(value).__name__
