"""Finds the places outside the state dict in which a hook can leave something for a later step.

They are the attributes of the model's modules and of the user's objects, each parameter's
`requires_grad`, and the globals of the user's files.
"""

import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from rainband.trainer.model.signs import digest

Name = tuple[str, str]
"""The path of a holder, and a key in it. It is the same on every worker."""

MODEL = "model"
"""The path of the model."""
ABSENT: Any = object()

_PLAIN = {type(None), bool, int, float, str}
_SEQUENCES = list, tuple, deque
_MOST_ITEMS = 64
"""That are looked at in one container, since a longer one may hold a dataset's samples."""
_OF_TORCH = frozenset(vars(nn.Module())) - {"training"}


@dataclass(frozen=True, slots=True, eq=False)
class Place:
    holder: Any
    """An object, a class, or a file's globals."""
    key: str
    is_models: bool = False
    """It is in one of the model's modules, or in an object of the user's that those hold."""
    is_data: bool = False

    def get(self) -> Any:
        holder = self.holder
        if isinstance(holder, Tensor):
            return holder.requires_grad
        if isinstance(holder, nn.Module):
            for members in (holder._modules, holder._parameters, holder._buffers):
                if self.key in members:
                    return members[self.key]
        return (holder if isinstance(holder, dict) else vars(holder)).get(self.key, ABSENT)

    def put(self, value: Any, in_place: bool) -> None:
        """`in_place` changes the object that is there, for which there may be other names."""
        match self.get(), value:
            case Tensor() as own, Tensor() if own.shape == value.shape and (
                in_place or isinstance(own, nn.Parameter)
            ):
                own.detach().copy_(value)
            case np.ndarray() as own, np.ndarray() if in_place and own.shape == value.shape:
                own[...] = value
            case list() as own, list() if in_place:
                own[:] = value
            case dict() as own, dict() if in_place or type(own) is not dict:
                own.clear()
                own.update(value)
            case _ if isinstance(self.holder, dict):
                self.holder[self.key] = value
            case _:
                setattr(self.holder, self.key, value)

    @property
    def can_be_watched(self) -> bool:
        unwatched = Tensor, type, dict, SimpleNamespace, nn.Sequential, nn.ModuleList, nn.ModuleDict
        return not isinstance(self.holder, unwatched)


class Survey:
    """The places as they are now."""

    def __init__(
        self, model: nn.Module, others: Mapping[str, object], folder: Path, opaque: Iterable[object]
    ) -> None:
        """`others` are more holders, by path. The user's files are those under `folder`."""
        self.places: dict[Name, Place] = {}
        self.holders: dict[str, Any] = {}
        self._prefix = str(folder)
        self._seen = set(map(id, opaque))
        modules = dict(model.named_modules(prefix=MODEL))
        self._saved = {
            id(tensor)
            for module in modules.values()
            for key, tensor in chain(module._parameters.items(), module._buffers.items())
            if tensor is not None and key not in module._non_persistent_buffers_set
        }
        self._seen.update(map(id, chain(modules.values(), others.values())))
        for path, parameter in model.named_parameters(prefix=MODEL):
            self.holders[path] = parameter
            self.places[path, "requires_grad"] = Place(parameter, "requires_grad", True)
        for path, holder in (modules | dict(others)).items():
            self._enter(path, holder, is_models=path in modules, is_data=False)

    def is_saved(self, tensor: Tensor) -> bool:
        """With the model's state dict."""
        return id(tensor) in self._saved

    def sign(self, value: Any, is_thorough: bool = False, depth: int = 8) -> object:
        """Two are equal if the value has not changed. A thorough one reads every tensor."""
        if type(value) in _PLAIN:
            return value if value == value else "NaN"
        if isinstance(value, Tensor) and not self.is_saved(value):
            is_dense = value.layout is torch.strided and not value.is_meta
            version = None if value.is_inference() else value._version
            return _Same(value), digest(value) if is_thorough and is_dense else version
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return _Same(value), hash(value.flat[: None if is_thorough else _MOST_ITEMS].tobytes())
        if isinstance(value, (dict, set, *_SEQUENCES)) and depth:
            items = value.items() if isinstance(value, dict) else value
            first = islice(items, None if is_thorough else _MOST_ITEMS)
            return len(value), [self.sign(item, is_thorough, depth - 1) for item in first]
        return _Same(value)

    def _enter(self, path: str, holder: Any, is_models: bool, is_data: bool) -> None:
        self.holders[path] = holder
        members = holder if isinstance(holder, dict) else vars(holder)
        if isinstance(holder, nn.Module):
            members = {k: v for k, v in members.items() if k not in _OF_TORCH} | holder._modules
            tensors = chain(holder._parameters.items(), holder._buffers.items())
            members |= {k: v for k, v in tensors if v is not None and not self.is_saved(v)}
        is_followed = isinstance(holder, dict | type) or self._is_users(holder)
        for key, value in list(members.items()):
            if not key.startswith("__"):
                self.places[path, key] = Place(holder, key, is_models, is_data)
                if type(value) not in _PLAIN:
                    self._look_into(f"{path}.{key}", value, is_models, is_data, is_followed)

    def _look_into(
        self, path: str, value: Any, is_models: bool, is_data: bool, by_user: bool
    ) -> None:
        """A library's object is entered only if one of the user's holds it."""
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, (dict, *_SEQUENCES)):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            for key, item in list(islice(items, _MOST_ITEMS)):
                if type(item) not in _PLAIN:
                    self._look_into(f"{path}[{key!r}]", item, is_models, is_data, by_user)
        elif isinstance(value, ModuleType):
            if self._is_users_file(value) and id(vars(value)) not in self._seen:
                self._enter(path, vars(value), False, is_data)
        elif isinstance(value, type):
            if self._is_users_file(sys.modules.get(value.__module__)):
                self._enter(path, value, False, is_data)
        elif type(value).__dictoffset__ and not isinstance(value, Tensor):
            is_users, is_data = self._is_users(value), is_data or isinstance(value, Dataset)
            package = type(value).__module__.partition(".")[0]
            if is_users or (by_user and package not in sys.stdlib_module_names):
                self._enter(path, value, is_models and is_users and not is_data, is_data)

    def _is_users(self, value: object) -> bool:
        """Or of a kind that only holds what the user has put there."""
        return isinstance(value, nn.Module | Dataset | SimpleNamespace | Namespace) or (
            self._is_users_file(sys.modules.get(type(value).__module__))
        )

    def _is_users_file(self, module: ModuleType | None) -> bool:
        return str(vars(module).get("__file__") if module else "").startswith(self._prefix)


@contextmanager
def noting_reads(places: Mapping[Name, Place]) -> Iterator[set[Name]]:
    """Gives the names of those that are read meanwhile, of the places that can be watched."""
    read: set[Name] = set()
    watches: dict[tuple[type, str], _Watch] = {}
    for name, place in places.items():
        if place.can_be_watched:
            kind, key = type(place.holder), place.key
            if (kind, key) not in watches:
                watches[kind, key] = _Watch(key, getattr(kind, key, ABSENT), read.add)
            watches[kind, key].names[id(place.holder)] = name
    with ExitStack() as stack:
        for (kind, key), watch in watches.items():
            stack.enter_context(patch.object(kind, key, watch, create=True))
        yield read


class _Watch:
    """Stands in a class, where Python looks before it looks in an instance."""

    def __init__(self, key: str, default: object, note: Callable[[Name], None]) -> None:
        self._key, self._default, self._note = key, default, note
        self.names: dict[int, Name] = {}

    def __get__(self, holder: object, kind: type) -> Any:
        # A torchmetrics object hashes its state, whenever anything goes through the modules.
        if (name := self.names.get(id(holder))) and sys._getframe(1).f_code.co_name != "__hash__":
            self._note(name)
        value = self._default if holder is None else vars(holder).get(self._key, self._default)
        if value is ABSENT:  # a module then looks among its buffers and children
            raise AttributeError(self._key)
        return value

    def __set__(self, holder: object, value: object) -> None:
        vars(holder)[self._key] = value

    def __delete__(self, holder: object) -> None:
        del vars(holder)[self._key]


class _Same:
    """Equal for the very same object, which it keeps alive so that no other gets its id."""

    __slots__ = ("_value",)

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._value is other._value

    def __hash__(self) -> int:
        return id(self._value)
