"""What a variable's value is made of, as far as a loop may change it, and how to set each part."""

import argparse
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from types import FunctionType, GeneratorType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from rainband.trainer.model.signs import data_of, set_data
from rainband.trainer.packing import PLAIN, has_state, pack
from rainband.trainer.variables.missing import Missing
from rainband.trainer.variables.scopes import UNSET, Globals, Locals, OwnCode, is_ours

Parts = dict[Any, Any] | tuple[Any, ...]
"""By name or key, or else in order."""
Place = tuple[Any, ...]
"""A scope's name, and the way from there to a value. It means the same on every worker."""
WHOLE: Any = object()
"""In the place of a key: all that a list, a set or a tensor holds."""

SEQUENCES = list, tuple, deque, set, frozenset
ARRAYS = Tensor, np.ndarray
_RECORDS = argparse.Namespace, SimpleNamespace
_OF_ANY_MODULE = vars(nn.Module()).keys() - {"training"} | {"_compiled_call_impl"}


class Anatomy:
    """It runs none of the user's code."""

    def __init__(self, code: OwnCode, model: nn.Module) -> None:
        self.code, self._modules = code, set(map(id, model.modules()))
        self.is_own: Callable[[type], bool] = cache(code.has_class)
        self._plain_classes: set[type] = set()
        """The user's, whose parts have proved to be simply their attributes."""
        self._saves_itself: dict[int, tuple[object, bool]] = {}

    def parts(self, value: Any) -> Parts | None:
        """None for what is not looked into."""
        kind = type(value)
        if kind in self._plain_classes:
            return _attributes(value)
        if kind is Globals or kind is Locals:
            return value.read()  # type: ignore[no-any-return]
        if issubclass(kind, dict):
            return dict(dict.items(value))
        if issubclass(kind, SEQUENCES):
            return tuple(value)
        if issubclass(kind, ARRAYS):
            is_parameter = issubclass(kind, nn.Parameter)
            return {"requires_grad": value.requires_grad} if is_parameter else None
        if kind is FunctionType:
            return _of_function(value) if self.code.has_globals(value.__globals__) else None
        if issubclass(kind, type):
            return _without_dunders(vars(value)) if self.is_own(value) else None
        if issubclass(kind, nn.Module):
            return self._of_module(value)
        is_closed = is_ours(str(kind.__module__)) or self.stays(value)
        return None if is_closed else self._of_object(value)

    def stays(self, value: Any) -> bool:
        """Each worker has its own open files, progress bars, modules and `run`."""
        kind = type(value)
        if kind is GeneratorType:
            frame = value.gi_frame
            return bool(value.gi_running or (frame and is_ours(frame.f_globals["__name__"])))
        if kind in PLAIN or kind is Missing or self.is_own(kind):
            return False
        if is_ours(str(kind.__module__)):  # of a step and an epoch, the numbers travel
            return not has_stand_in(kind)
        is_open = hasattr(kind, "__exit__") or hasattr(kind, "close") or kind is ModuleType
        return (is_open and not hasattr(kind, "__fspath__")) or issubclass(kind, np.memmap)

    def saves_itself(self, value: Any) -> bool:
        """An optimizer, a scheduler, or a library's object with a state dict that can be stored."""
        kind = type(value)
        if not has_state(kind) or issubclass(kind, nn.Module | DataLoader | Dataset | Sampler):
            return False
        if id(value) not in self._saves_itself:
            self._saves_itself[id(value)] = value, False
            if not self.is_own(kind) or issubclass(kind, Optimizer) or hasattr(value, "base_lrs"):
                with suppress(Exception):  # its attributes are then looked at instead
                    pack(value.state_dict(), "", {})
                    self._saves_itself[id(value)] = value, True
        return self._saves_itself[id(value)][1]

    def is_advancing(self, value: Any) -> bool:
        """An iterator, of which nobody can tell how far it has come."""
        kind = type(value)
        if not issubclass(kind, Iterator) or self.stays(value):
            return False
        if kind is GeneratorType:
            return bool(value.gi_suspended)
        return not (self.is_own(kind) or kind is Missing)

    def _of_module(self, module: nn.Module) -> Parts:
        is_own, buffers = self.is_own(type(module)), dict(module._buffers.items())
        if id(module) in self._modules:  # its state dict is the run's business
            buffers = {k: v for k, v in buffers.items() if k in module._non_persistent_buffers_set}
        attributes = {
            name: value
            for name, value in vars(module).items()
            if name not in _OF_ANY_MODULE and (is_own or name[:1] != "_")
        }
        return attributes | buffers | dict([*module._modules.items(), *module._parameters.items()])

    def _of_object(self, value: Any) -> Parts | None:
        kind = type(value)
        is_own = self.is_own(kind) or issubclass(kind, _RECORDS)
        if not is_own and str(kind.__module__).partition(".")[0] in sys.stdlib_module_names:
            return None
        attributes = _attributes(value)
        if self.saves_itself(value):
            # A user's optimizer may count in an attribute, or wrap one that it does not save.
            is_partial = is_own and issubclass(kind, Optimizer)
            simple = {k: v for k, v in attributes.items() if type(v) in PLAIN or has_state(type(v))}
            return simple if is_partial else None
        if is_own and not has_state(kind):
            self._plain_classes.add(kind)
        if is_own or has_state(kind):
            return attributes
        # What a library keeps to itself is mostly caches, and its text may be a credential.
        return {k: v for k, v in attributes.items() if k[:1] != "_" and type(v) is not str}


def has_stand_in(kind: Any) -> bool:
    """A class of ours, whose `__reduce__` gives what is to travel in its place."""
    return is_ours(str(kind.__module__)) and kind.__reduce__ is not object.__reduce__


def labelled(parts: Parts) -> Iterator[tuple[Any, Any]]:
    """Each part with the next piece of its place."""
    if isinstance(parts, tuple):
        return enumerate(parts)
    return ((k if type(k) in PLAIN else f"#{n}", v) for n, (k, v) in enumerate(parts.items()))


def descend(value: Any, way: Place, parts_of: Callable[[Any], Parts | None]) -> Any:
    """UNSET if the way leads nowhere."""
    for label in way:
        parts = (value is not UNSET and parts_of(value)) or ()
        if isinstance(parts, dict) and not str(label).startswith("#"):
            value = parts.get(label, UNSET)
        elif isinstance(parts, tuple) and type(label) is int:
            value = parts[label] if label < len(parts) else UNSET
        else:
            value = next((part for own, part in labelled(parts) if own == label), UNSET)
    return value


def name_of(place: Place) -> str:
    """As the user would write it, more or less."""
    return ".".join(map(str, place[1:]))


def put(holder: Any, key: Any, value: Any) -> None:
    """UNSET removes the part."""
    if key is WHOLE:
        _fill(holder, value)
    elif isinstance(holder, Globals | Locals):
        holder.bind(key, value)
    elif isinstance(holder, dict | list):
        _put_item(holder, key, value)
    elif isinstance(holder, FunctionType) and key in (names := holder.__code__.co_freevars):
        if value is not UNSET and holder.__closure__:
            holder.__closure__[names.index(key)].cell_contents = value
    elif isinstance(holder, nn.Module) and not isinstance(value, nn.Module):
        homes = holder._buffers, holder._parameters, holder._modules
        _put_item(next((home for home in homes if key in home), vars(holder)), key, value)
    elif isinstance(holder, type | Tensor | nn.Module):
        delattr(holder, key) if value is UNSET else setattr(holder, key, value)
    elif value is UNSET:
        object.__delattr__(holder, key)
    else:
        object.__setattr__(holder, key, value)


def _put_item(holder: Any, key: Any, value: Any) -> None:
    if value is not UNSET:
        holder[key] = value
    elif key in holder:
        del holder[key]


@torch.no_grad()
def _fill(holder: Any, value: Any) -> None:
    if isinstance(holder, np.ndarray):
        holder[...] = value
    elif isinstance(holder, Tensor) and (holder.shape, holder.dtype) == (value.shape, value.dtype):
        data_of(holder).copy_(value)
    elif isinstance(holder, Tensor):
        set_data(holder, value.to(holder.device))
    elif isinstance(value, range):  # only its length was noted
        del holder[len(value) :]
    else:
        holder.clear()
        holder.update(value) if isinstance(holder, set) else holder.extend(value)


def _of_function(function: FunctionType) -> Parts:
    parts = _without_dunders(vars(function)) | {"__defaults__": function.__defaults__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not bound yet
            parts[name] = cell.cell_contents
    return parts


def _attributes(value: object) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    with suppress(AttributeError):
        attributes |= object.__getattribute__(value, "__dict__")
    for name in _slots(type(value)):  # type: ignore[arg-type]
        with suppress(AttributeError):
            attributes[name] = object.__getattribute__(value, name)
    return _without_dunders(attributes)


@cache
def _slots(kind: type) -> list[str]:
    slotted = (vars(each) for each in kind.__mro__ if "__slots__" in vars(each))
    return [k for own in slotted for k, v in own.items() if isinstance(v, MemberDescriptorType)]


def _without_dunders(members: Mapping[Any, Any]) -> dict[str, Any]:
    return {k: v for k, v in members.items() if type(k) is str and k[:2] != "__"}
