"""Writes a variable's value as JSON and tensors, and builds it again on another worker.

Every worker has run the script up to its loop, so whatever existed then is only referred to. Other
objects are taken apart as `copy` does it. Unlike a pickle, the result can call no function of its
choice: it names only classes that the script has, and those are made without their `__init__`.
"""

import argparse
import base64
import copyreg
import datetime
import decimal
import enum
import fractions
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rainband.tensors.flat import DTYPE_NAMES
from rainband.trainer.packing import PLAIN
from rainband.trainer.variables.missing import Missing, kind_of
from rainband.trainer.variables.parts import Anatomy, Place, has_stand_in
from rainband.trainer.variables.scopes import UNSET
from rainband.trainer.variables.snapshot import SHORT, Snapshot, is_dense

_NEW = vars(copyreg)["__newobj__"]
_NOTHING: tuple[Any, ...] = None, None, None
_VALUES = (
    *(list, dict, set, frozenset, int, float, complex, str, range, slice, type(Path())),
    *(Counter, OrderedDict, defaultdict, deque, SimpleNamespace, argparse.Namespace),
    *(datetime.date, datetime.datetime, datetime.timedelta, decimal.Decimal, fractions.Fraction),
    *(torch.device, torch.Size, torch.Generator, random.Random),
)
"""The classes that may be called."""


class EpochNumber(int):
    """What is left of an epoch of `run.epochs()` in a variable that has travelled."""

    @property
    def index(self) -> int:
        return int(self)

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        """For the user's own checkpoints, which are to load without Rainband."""
        return int, (int(self),)


class Shared:
    """What both sides have, and so need not travel."""

    def __init__(self, anatomy: Anatomy, baseline: Snapshot, live: Mapping[str, Tensor]) -> None:
        """`live` has the tensors that the run's state holds anyway."""
        self.baseline, self.live = baseline, live
        self.views = {_view(tensor): name for name, tensor in live.items() if is_dense(tensor)}
        values = [node.value for node in baseline.nodes.values() if not anatomy.stays(node.value)]
        classes = {*map(type, values), *(each for each in values if issubclass(type(each), type))}
        for base in (nn.Module, Optimizer, LRScheduler):
            classes.update(_descendants(base))
        self.classes = {_full_name(each): each for each in (*classes, *_VALUES)}


class Encoder:
    """Plain values stand for themselves, and all else is a list that opens with its kind."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self.arrays: list[Any] = []
        self.size = 0
        """Roughly, in bytes."""
        self.losses = 0
        """How many values could not travel."""
        self._seen: dict[int, tuple[int, object]] = {}

    def has_met(self, value: object) -> bool:
        return id(value) in self._seen

    def encode(self, value: Any) -> Any:
        kind = type(value)
        self.size += len(value) if kind is str or kind is bytes else 8
        if kind in PLAIN:
            return value
        if value is UNSET:
            return ["unset"]
        if node := self._shared.baseline.nodes.get(id(value)):
            return ["old", node.place]
        if seen := self._seen.get(id(value)):
            return ["same", seen[0]]
        if kind is tuple:
            return ["tuple", self._encode_each(value)]
        if kind is bytes:
            return ["bytes", base64.b64encode(value).decode()]
        if issubclass(kind, EpochNumber):
            return ["epoch", int(value)]
        if issubclass(kind, type) and (name := self._name(value)):
            return ["class", name]
        if kind is torch.dtype or is_dense(value) or issubclass(kind, np.number | np.bool_):
            return self._encode_array(value)
        return self._take_apart(value)

    def encode_content(self, holder: Any) -> Any:
        """Of an array or a container, which `encode` only refers to if the baseline has it."""
        if isinstance(holder, Tensor):
            return self.encode(holder.detach())
        node = self._shared.baseline.nodes.get(id(holder))
        parts = node.parts if node and type(holder) is list else None
        if node and isinstance(parts, tuple) and len(parts) > SHORT:
            was = {id(item): index for index, item in enumerate(parts)}  # as after a shuffle
            items = [was[id(each)] if id(each) in was else [self.encode(each)] for each in holder]
            return ["among", node.place, items]
        return self.encode(holder.view() if isinstance(holder, np.ndarray) else list(holder))

    def lose(self, kind: str) -> list[Any]:
        self.losses += 1
        return ["lost", kind]

    def _encode_each(self, values: Any) -> list[Any]:
        return list(map(self.encode, values or ()))

    def _encode_array(self, value: Any) -> list[Any]:
        is_tensor = isinstance(value, Tensor)
        if is_tensor and (name := self._shared.views.get(_view(value))):
            return ["live", name, value is self._shared.live[name]]
        if is_tensor and value.dtype not in DTYPE_NAMES:
            return self.lose(f"tensor of {value.dtype}")
        self.arrays.append(value.detach() if is_tensor else value)
        self.size += value.nbytes if is_dense(value) else 0
        flags = isinstance(value, nn.Parameter), is_tensor and value.is_leaf and value.requires_grad
        return ["array", self._number(value), len(self.arrays) - 1, *flags]

    def _take_apart(self, value: Any) -> list[Any]:
        try:
            reduced = value.__reduce_ex__(4) if self._name(type(value)) else ()
            make, arguments, state, items, pairs = (*reduced, *_NOTHING)[:5]
        except Exception:
            return self.lose(kind_of(value))
        if is_new := make is _NEW:
            make, *arguments = arguments
        name = isinstance(make, type) and (is_new or _may_call(make)) and self._name(make)
        if not name:
            return self.lose(kind_of(value))
        number, state = self._number(value), dict(state) if type(state) is dict else state
        parts = map(self._encode_each, (arguments, items, pairs))
        return ["made", number, name, is_new, *parts, self.encode(state)]

    def _number(self, value: object) -> int:
        self._seen[id(value)] = len(self._seen), value
        return len(self._seen) - 1

    def _name(self, kind: type) -> str:
        """Empty unless the other side knows it, or it is ours and gives way to one that it does."""
        name = _full_name(kind)
        return name if has_stand_in(kind) or name in self._shared.classes else ""


class Decoder:
    def __init__(self, shared: Shared, arrays: list[Any]) -> None:
        self._shared, self._arrays = shared, arrays
        self._made: dict[int, Any] = {}
        self.name = ""
        """Of the variable that is being decoded, for what turns out to be missing."""

    def decode(self, encoded: Any) -> Any:
        match encoded:
            case ["unset"]:
                return UNSET
            case ["lost", kind]:
                return Missing(self.name, kind)
            case ["old", place]:
                return self._found(self._shared.baseline.find(tuple(place)))
            case ["among", place, items]:
                return self._among(tuple(place), items)
            case ["same", number]:
                return self._found(self._made.get(number, UNSET))
            case ["class", name]:
                return self._found(self._shared.classes.get(name, UNSET))
            case ["live", name, is_itself]:
                tensor = self._shared.live.get(name, UNSET)
                return self._found(tensor if is_itself or tensor is UNSET else tensor.detach())
            case ["tuple", items]:
                return tuple(map(self.decode, items))
            case ["bytes", text]:
                return base64.b64decode(text)
            case ["epoch", index]:
                return EpochNumber(index)
            case ["array", number, *about]:
                return self._made.setdefault(number, self._array(*about))
            case ["made", number, name, *parts]:
                try:
                    return self._put_together(number, self._shared.classes.get(name), *parts)
                except Exception:  # its class will not have it without a part that is missing
                    self._made[number] = Missing(self.name, name.rpartition(":")[2])
                    return self._made[number]
        return encoded

    def _among(self, place: Place, items: list[Any]) -> Any:
        """Each item is its index in the list that was there, or else a new value in brackets."""
        baseline = self._shared.baseline
        node = baseline.nodes.get(id(baseline.find(place)))
        old: Any = node.parts if node else defaultdict(lambda: self._found(UNSET))
        return [old[item] if type(item) is int else self.decode(item[0]) for item in items]

    def _found(self, value: Any) -> Any:
        return Missing(self.name, "value of one worker's own") if value is UNSET else value

    def _array(self, index: int, is_parameter: bool, needs_grad: bool) -> Any:
        """A copy, since a state may be applied twice."""
        array = self._arrays[index]
        if not isinstance(array, Tensor):
            return array.copy() if isinstance(array, np.ndarray) else array
        if is_parameter:
            return nn.Parameter(array.clone(), needs_grad)
        return array.clone().requires_grad_(needs_grad)

    def _put_together(self, number: int, kind: Any, is_new: bool, *parts: Any) -> Any:
        arguments, items, pairs, state = parts
        arguments = list(map(self.decode, arguments))
        is_whole = not any(type(each) is Missing for each in arguments)
        if not (kind and is_whole and (is_new or _may_call(kind))):
            return self._found(UNSET)
        made = self._made[number] = _NEW(kind, *arguments) if is_new else kind(*arguments)
        if items:
            made.extend(map(self.decode, items))
        for key, value in map(self.decode, pairs):
            made[key] = value
        if (state := self.decode(state)) is not None:
            _set_state(made, state)
        return made


def _set_state(made: Any, state: Any) -> None:
    if hasattr(type(made), "__setstate__"):
        made.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    for name, value in {**(attributes or {}), **(slots or {})}.items():
        object.__setattr__(made, name, value)


def _may_call(kind: type) -> bool:
    return kind in _VALUES or issubclass(kind, enum.Enum | OrderedDict)


def _full_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _descendants(kind: type) -> Iterator[type]:
    yield kind
    for child in list[type](kind.__subclasses__()):
        yield from _descendants(child)


def _view(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
