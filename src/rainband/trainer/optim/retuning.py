"""Lets a run that continues from another's checkpoint have its own rates and schedules.

A saved optimizer or scheduler holds its settings together with its progress. So every checkpoint
also says how each kept object was built. What the new code builds differently goes before what is
loaded, and a schedule that differs is gone through again, as far as the old one had come.
"""

import json
import zlib
from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from torch import Tensor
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
    def __init__(
        self, source: str | None, parameters: Mapping[str, Tensor], stepped: Collection[str]
    ) -> None:
        """`source` is the run's `continue_from`. The schedulers that are named in `stepped` go on
        at every step, where a loop may step its own at any pace."""
        self._source, self._stepped = source, stepped
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._built: dict[str, _Built] = {}

    def note(self, name: str, kept: Any, state: Any) -> None:
        """An object that has yet to be used or loaded."""
        values: Any
        if (count := count_of(kept)) is None:
            settings = _checksums(values := deepcopy(_plain_parts(kept, state)))
        else:
            settings = _checksums({"state": state})
            values = Schedule([kept.optimizer], [kept]) if self._source else None
        groups = kept.param_groups if isinstance(kept, Optimizer) else ()
        tensors = [[self._names.get(id(each)) for each in group["params"]] for group in groups]
        settings |= _checksums({"class": [_kind(kept).removeprefix("_Held"), tensors]})
        self._built[name] = _Built(kept, settings, values, count)

    def metadata(self) -> dict[str, str]:
        settings = {name: built.settings for name, built in self._built.items()}
        optimizers = {
            name: {n: _steps_of(b) for n, b in self._schedulers_of(built.kept).items()}
            for name, built in self._optimizers().items()
        }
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
                    "class or name, or other tensors in its groups. Undo that, or start from its "
                    f"weights alone, with --weights run:{self._source}"
                )

    def replaced(self, metadata: Mapping[str, str]) -> set[str]:
        """The schedulers that are not to be loaded, since their saved state is another's."""
        if not (old := self._inherited(metadata)):
            return set()
        schedulers = (name for name, built in self._built.items() if built.count is not None)
        return {name for name in schedulers if self._changed(name, old["of"])}

    def apply(self, metadata: Mapping[str, str], step: int) -> None:
        """Once the checkpoint of that step has been loaded."""
        if (old := self._inherited(metadata)) is None:
            return
        for name, built in self._built.items():
            changed = self._changed(name, old.get("of")) - {"class"}
            if isinstance(built.kept, Optimizer):
                self._retune(name, changed, old, step)
            elif built.count is None and changed:
                _set(built.kept, {key: deepcopy(built.values[key]) for key in changed})

    def _retune(self, name: str, changed: set[str], old: Mapping[str, Any], step: int) -> None:
        """An optimizer, and its schedulers."""
        built = self._built[name]
        own = self._schedulers_of(built.kept)
        before = old["optimizers"][name] if old else {n: _steps_of(b) for n, b in own.items()}
        is_other = own.keys() != before.keys() or any(self._changed(n, old.get("of")) for n in own)
        if is_other and old:  # the groups have what the old schedule made of them
            changed = changed | _usual(built.settings, _USUAL_SETTINGS)
        for key in changed:
            number, _, setting = key.partition("/")
            write_value(built.kept.param_groups[int(number)], setting, built.values[key])
        # A checkpoint does not have a schedule's function, so that may have changed too.
        if is_other or changed or any(isinstance(each.kept, LambdaLR) for each in own.values()):
            steps = before | dict.fromkeys(self._stepped, step)
            furthest = max(before.values(), default=0)
            _go_through_again([(each, steps.get(n, furthest)) for n, each in own.items()])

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
        return _usual(built.settings, _USUAL_SETTINGS[is_lowered:])

    def _optimizers(self) -> dict[str, _Built]:
        return {name: b for name, b in self._built.items() if isinstance(b.kept, Optimizer)}

    def _schedulers_of(self, optimizer: Optimizer) -> dict[str, _Built]:
        """Each once, and none that another steps."""
        found = {id(b.kept): (n, b) for n, b in self._built.items() if b.count is not None}
        for _, built in list(found.values()):
            for part in vars(built.kept).values():
                for each in part if isinstance(part, list | tuple) else [part]:
                    found.pop(id(each), None)
        return {name: b for name, b in found.values() if b.kept.optimizer is optimizer}


def _steps_of(scheduler: _Built) -> int:
    return (count_of(scheduler.kept) or 0) - (scheduler.count or 0)


def _go_through_again(schedulers: list[tuple[_Built, int]]) -> None:
    """Each for so many steps."""
    for each, _ in schedulers:
        each.values.rewind()
    for step in range(max((steps for _, steps in schedulers), default=0)):
        for each, steps in schedulers:
            if step < steps:
                each.kept.step()


def _usual(settings: Settings, names: Collection[str]) -> set[str]:
    return {key for key in settings if key.partition("/")[2] in names}


def _plain_parts(kept: Any, state: Any) -> dict[str, Any]:
    if isinstance(kept, Optimizer):
        groups = enumerate(read_values(kept.param_groups))
        return {f"{number}/{key}": v for number, group in groups for key, v in group.items()}
    parts = {}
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
