"""What a framework's hooks leave in plain attributes. Watching them run shows which those are.

What the hooks make of the run's state is the same on every worker, and is kept with that state.
What a worker's batches gather, such as a list of outputs, is its own, and so is whatever a hook
makes of that. A report may come of a worker's own values, but the training may not depend on them.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from rainband.errors import ModelError
from rainband.trainer.frameworks.places import ABSENT, MODEL, Name, Place, Survey, noting_reads
from rainband.trainer.frameworks.skipping import Skips
from rainband.trainer.packing import is_code, pack

_OF_OWN_BATCHES = (
    "from what one worker's batches have gathered, which differs between workers (set it in a hook "
    "that reads none of that)"
)
_CANNOT_TRAVEL = (
    "to something that cannot be handed to a worker that joins (keep a number or a flag, and "
    "choose by that where it is used)"
)


@dataclass(slots=True)
class Call:
    """Of a hook."""

    why_own: str = ""
    """Why other workers would not get the same from it, if that is so."""
    changed: dict[Name, Place] = field(default_factory=dict)
    """Known afterwards, if the call was inspected."""


class Attributes:
    def __init__(self, survey: Callable[[], Survey], skips: Skips, is_alone: bool) -> None:
        """The origin is now. A worker that `is_alone` has every batch, so nothing is its own."""
        self._survey, self._skips, self._is_alone = survey, skips, is_alone
        self._latest = first = survey()
        self._origin = {
            name: (value := place.get(), _copied(value), first.sign(value, is_thorough=True))
            for name, place in first.places.items()
            if place.is_models
        }
        self._by_hooks: dict[Name, str] = {}
        """With the hook that changed each."""
        self._gathered: dict[Name, Place] = {}
        self._unfit: dict[Name, tuple[Place, str]] = {}
        """Those that hooks have made this worker's own, with the reason."""
        self._calls: Counter[str] = Counter()
        self._hooks_with_own: set[str] = set()
        self._call = Call()

    @contextmanager
    def batch(self, kind: str) -> Iterator[None]:
        """Around code that only the worker with the batch runs."""
        unfit = {n: place for n, (place, _) in self._unfit.items() if n not in self._gathered}
        is_inspected = self._is_due(kind)
        if not (is_inspected or unfit):
            yield
            return
        before = self._signs(None if is_inspected else unfit)
        with noting_reads(unfit) as read, self._withholding(unfit):
            yield
        self._gathered |= self._changed(before, None if is_inspected else unfit)
        for name in sorted(read - self._gathered.keys()):
            raise self._refusal(name)

    @contextmanager
    def hook(self, hook: str, is_frequent: bool, why_own: str = "") -> Iterator[Call]:
        """A frequent hook is inspected ever more rarely, unless it has read a worker's own."""
        is_inspected = not is_frequent or self._is_due(hook) or hook in self._hooks_with_own
        before = self._signs(None) if is_inspected else None
        own = self._gathered | {name: place for name, (place, _) in self._unfit.items()}
        self._call = call = Call(why_own)
        with noting_reads({} if self._is_alone else own) as read:
            yield call
        if read:
            self.note_own()
        if call.why_own:
            self._hooks_with_own.add(hook)
        if before:
            call.changed, survey = self._changed(before, None), before[0]
            for name, place in call.changed.items():
                self._by_hooks[name] = hook
                why = call.why_own or ("" if _can_travel(place.get(), survey) else _CANNOT_TRAVEL)
                self._unfit.pop(name, None)
                if why and name not in self._gathered:
                    self._unfit[name] = place, why
                    if not (place.can_be_watched or isinstance(place.holder, dict)):
                        raise self._refusal(name)

    def note_own(self) -> None:
        """The hook that is running has read something that only this worker has."""
        if not self._is_alone:
            self._call.why_own = self._call.why_own or _OF_OWN_BATCHES

    def state_dict(self) -> dict[Name, Any]:
        survey, state = self._survey(), {}
        for name, place in survey.places.items():
            value, (first, _, sign) = place.get(), self._origin.get(name, (ABSENT, None, ABSENT))
            if name not in self._by_hooks:
                is_own = name in self._gathered and not self._is_alone
                if is_own or not place.is_models or survey.sign(value, is_thorough=True) == sign:
                    continue
            if _can_travel(value, survey):
                state[name] = value, value is first or not place.is_models, self._by_hooks.get(name)
            elif name in self._gathered and type(value) in (list, dict):
                state[name] = type(value)(), False, self._by_hooks.get(name)
        return state

    def load_state_dict(self, state: Mapping[Name, Any]) -> None:
        survey = self._survey()
        for name in (self._by_hooks.keys() - state.keys()) & survey.places.keys():
            place = survey.places[name]  # this worker was further on than the state
            if name in self._origin:
                place.put(_copied(self._origin[name][1]), in_place=False)
            elif place.is_models:
                delattr(place.holder, place.key)
        self._by_hooks = {name: hook for name, (_, _, hook) in state.items() if hook}
        _put(state, survey.holders)

    def copy_to(self, survey: Survey) -> None:
        """To the newly built model that this is a survey of."""
        state = {n: entry for n, entry in self.state_dict().items() if n in self._by_hooks}
        holders = {path: each for path, each in survey.holders.items() if path.startswith(MODEL)}
        _put({name: (_copied(value), *rest) for name, (value, *rest) in state.items()}, holders)

    def _is_due(self, kind: str) -> bool:
        self._calls[kind] += 1
        return self._calls[kind] <= 4 or self._calls[kind].bit_count() == 1

    def _signs(self, places: Mapping[Name, Place] | None) -> tuple[Survey, dict[Name, object]]:
        """Of these places, or of all."""
        if places is None:
            self._latest = self._survey()
            places = self._latest.places
        return self._latest, {name: self._latest.sign(p.get()) for name, p in places.items()}

    def _changed(
        self, before: tuple[Survey, dict[Name, object]], places: Mapping[Name, Place] | None
    ) -> dict[Name, Place]:
        survey, signs = self._signs(places)
        known = survey.places if places is None else places
        return {n: known[n] for n, sign in signs.items() if sign != before[1].get(n, ABSENT)}

    @contextmanager
    def _withholding(self, unfit: Mapping[Name, Place]) -> Iterator[None]:
        """Nothing can watch a global, but Python says so when one is missing."""
        held = {
            name: place.holder.pop(place.key)
            for name, place in unfit.items()
            if isinstance(place.holder, dict) and place.key in place.holder
        }
        try:
            yield
        except NameError as error:
            for name in (name for name in held if name[1] == error.name):
                raise self._refusal(name) from None
            raise
        finally:
            for name, value in held.items():
                unfit[name].holder.setdefault(name[1], value)

    def _refusal(self, name: Name) -> ModelError:
        hook, (place, why) = self._by_hooks[name], self._unfit[name]
        what = place.key if isinstance(place.holder, dict) else ".".join(name)
        fault = f"the training depends on {what}, which is set by {hook} {why}"
        return self._skips.refusal([hook], fault)


def _put(state: Mapping[Name, Any], holders: Mapping[str, Any]) -> None:
    for (path, key), (value, in_place, _) in state.items():
        if path in holders:
            Place(holders[path], key).put(value, in_place)


def _copied(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, list | dict | set) else value


def _can_travel(value: Any, survey: Survey) -> bool:
    """A copy of one of the model's tensors would not follow it."""
    tensors: dict[str, Tensor] = {}
    held: Iterable[object] = value.values() if isinstance(value, dict) else ()
    if isinstance(value, nn.Module) or any(map(is_code, [value, *held])):
        return False
    try:
        pack(value, "", tensors)
    except ModelError:
        return False
    return not any(map(survey.is_saved, tensors.values()))
