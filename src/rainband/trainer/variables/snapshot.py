"""Notes what the user's variables hold, and later finds what has changed in them."""

import heapq
import operator
import zlib
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from rainband.trainer.model.signs import data_of, digest
from rainband.trainer.packing import PLAIN
from rainband.trainer.variables.parts import (
    SEQUENCES,
    WHOLE,
    Anatomy,
    Parts,
    Place,
    descend,
    labelled,
    put,
)
from rainband.trainer.variables.scopes import UNSET, Globals

SHORT = 256
"""The most values in a list or an array that is cheap enough to be followed at every batch."""
_LONG = 64
"""A container with more entries may hold samples, so all else is looked at first."""
_EFFORT, _SAMPLE_COST = 200_000, 10
_CHANGED = object()
"""A sign that no array has."""
_SAMPLED = 1 << 16
"""Of a larger array, only so many values are compared."""


class Change(NamedTuple):
    at: Place
    """Of the holder."""
    holder: Any
    key: Any
    old: Any
    """For an array that has changed in place: its copy, or None."""
    new: Any

    @property
    def place(self) -> Place:
        if self.key is WHOLE:
            return self.at
        return (*self.at, self.key if type(self.key) in PLAIN else "#")

    def undo(self) -> bool:
        """False if the old value is gone. A new name stays, since compiled code may need it."""
        if self.key is WHOLE and self.old is None:
            return False
        if not (self.old is UNSET and isinstance(self.holder, Globals)):
            put(self.holder, self.key, self.old)
        return True


@dataclass(slots=True)
class Node:
    place: Place
    value: Any
    parts: Parts | range | None
    sign: object = None
    copy: Any = None


class Snapshot:
    """It holds what the variables refer to, and copies only short arrays."""

    def __init__(self, anatomy: Anatomy, is_thorough: bool) -> None:
        self._anatomy, self._is_thorough = anatomy, is_thorough
        self.nodes: dict[int, Node] = {}
        """By the value's id."""
        self.scopes: dict[str, Any] = {}

    @classmethod
    def of_all(
        cls, anatomy: Anatomy, scopes: Mapping[str, Any], closed: Container[int] = ()
    ) -> "Snapshot":
        """Of all that the scopes lead to. What is `closed`, by id or address, is only noted."""
        snapshot = cls(anatomy, is_thorough=True)
        snapshot._walk(scopes, closed)
        return snapshot

    @classmethod
    def of(
        cls, anatomy: Anatomy, found: Iterable[tuple[Place, Any]], is_thorough: bool = False
    ) -> "Snapshot":
        """Of these values alone. Unless it `is_thorough`, it is quick enough for every batch."""
        (snapshot := cls(anatomy, is_thorough)).add(found)
        return snapshot

    def add(self, found: Iterable[tuple[Place, Any]]) -> None:
        for place, value in found:
            if type(value) in PLAIN or value is UNSET or id(value) in self.nodes:
                continue
            if type(value) is list and len(value) > SHORT and not self._is_thorough:
                self.nodes[id(value)] = Node(place, value, range(len(value)))
            else:
                self._add(place, value)

    def add_from(self, other: "Snapshot", places: Container[Place]) -> None:
        """What that has noted at these places."""
        for key, node in other.nodes.items():
            if node.place in places and not (node.sign and node.copy is None):
                self.nodes.setdefault(key, replace(node, sign=node.sign and _CHANGED))

    def let_go(self, places: Collection[Place]) -> None:
        """Of the values there, which will count as changed."""
        for node in self.nodes.values() if places else ():
            for place in (place for place in places if place[:-1] == node.place):
                if isinstance(node.parts, dict):
                    node.parts.pop(place[-1], None)

    def count_as_changed(self, array: Any) -> None:
        """However little of it differs."""
        if is_dense(array) and (node := self.nodes.get(id(array))):
            node.sign = _CHANGED

    def find(self, place: Place) -> Any:
        """What was there, or UNSET."""
        return descend(self.scopes.get(place[0], UNSET), place[1:], self._parts_then)

    def copy_too(self, arrays: Iterable[Any]) -> None:
        """So that changes to these can be undone, whatever their size."""
        for array in arrays:
            if is_dense(array) and (node := self.nodes.get(id(array))):
                node.copy = _copy(array)

    def changes(self) -> Iterator[Change]:
        for node in self.nodes.values():
            at, holder, before = node.place, node.value, node.parts
            if node.sign is not None and node.sign != self._sign(holder):
                yield Change(at, holder, WHOLE, node.copy, holder)
            if isinstance(before, dict):
                now: Any = self._anatomy.parts(holder) or {}
                if len(now) == len(before) and _are_same(now, before):
                    continue
                for key, new in now.items():
                    if (old := before.get(key, UNSET)) is not new and not _are_equal(old, new):
                        yield Change(at, holder, key, old, new)
                for key in before.keys() - now.keys():
                    yield Change(at, holder, key, before[key], UNSET)
            elif before is not None and _differs(before, holder):
                if isinstance(holder, list) and len(before) == len(holder) <= SHORT:
                    pairs = enumerate(zip(before, holder, strict=True))
                    yield from (Change(at, holder, n, a, b) for n, (a, b) in pairs if a is not b)
                else:
                    yield Change(at, holder, WHOLE, before, holder)

    def _walk(self, scopes: Mapping[str, Any], closed: Container[int]) -> None:
        self.scopes = dict(scopes)
        queue = [(1, n, (name,), scope) for n, (name, scope) in enumerate(scopes.items())]
        count, effort = len(queue), 0
        while queue and effort < _EFFORT:
            rank, _, place, value = heapq.heappop(queue)
            effort += 1 if rank == 1 else _SAMPLE_COST
            if id(value) in self.nodes:
                continue
            node = self._add(place, value, closed)
            for inner, child in self._children(node):
                size = len(child) if issubclass(type(child), (dict, *SEQUENCES)) else -1
                is_data = size >= 0 and issubclass(type(value), Dataset)
                if is_data and _may_be_cache(child):
                    self.nodes.setdefault(id(child), Node(inner, child, None))
                elif is_data and size > _LONG:  # its samples, which are not looked into
                    self.nodes.setdefault(id(child), Node(inner, child, tuple(child)))
                else:
                    count += 1
                    heapq.heappush(
                        queue, (rank * size if size > _LONG else rank, count, inner, child)
                    )

    def _children(self, node: Node) -> Iterator[tuple[Place, Any]]:
        value, anatomy, kind = node.value, self._anatomy, type(node.value)
        if isinstance(node.parts, dict | tuple) and not issubclass(kind, set | frozenset):
            for label, part in islice(labelled(node.parts), _EFFORT // _SAMPLE_COST):
                if type(part) not in PLAIN:
                    yield (*node.place, label), part
        if kind is ModuleType or kind is FunctionType:
            names = vars(value) if kind is ModuleType else value.__globals__
            if (name := str(names.get("__name__"))) not in self.scopes and anatomy.code.has_globals(
                names
            ):
                self.scopes[name] = Globals(names)
                yield (name,), self.scopes[name]

    def _add(self, place: Place, value: Any, closed: Container[int] = ()) -> Node:
        parts = None if id(value) in closed else self._anatomy.parts(value)
        node = self.nodes[id(value)] = Node(place, value, parts)
        if is_dense(value) and address(value) not in closed:
            node.sign = self._sign(value)
            node.copy = _copy(value) if size_of(value) <= SHORT else None
        return node

    def _parts_then(self, value: Any) -> Parts | None:
        node = self.nodes.get(id(value))
        return None if node is None or isinstance(node.parts, range) else node.parts

    def _sign(self, array: Any) -> object:
        """PyTorch does not count changes through `.data` or NumPy, so values are compared too."""
        stride = -(-size_of(array) // _SAMPLED) or 1
        if isinstance(array, np.ndarray):
            return array.shape, zlib.crc32(array.flat[::stride].tobytes())
        version = 0 if array.is_inference() else array._version
        if not (self._is_thorough and array.numel()):
            return version
        if stride > 1:
            array = data_of(array).take(torch.arange(0, array.numel(), stride, device=array.device))
        return version, stride, digest(array)


def is_dense(value: object) -> bool:
    """An ordinary tensor or array of numbers."""
    if type(value) is np.ndarray:
        return value.dtype.kind in "biuf"
    if type(value) is Tensor or type(value) is nn.Parameter:
        is_odd = value.is_nested or value.is_quantized or value.is_meta
        return value.layout is torch.strided and not is_odd
    return False


def size_of(array: Any) -> int:
    return int(array.numel() if isinstance(array, Tensor) else array.size)


def address(array: Any) -> int:
    """Of the memory that a tensor and its views lie in."""
    return data_of(array).untyped_storage().data_ptr() if isinstance(array, Tensor) else id(array)


def _may_be_cache(container: Any) -> bool:
    return type(container) not in (list, tuple) or not container or container[-1] is None


def _copy(array: Any) -> Any:
    return data_of(array).clone() if isinstance(array, Tensor) else array.copy()


def _are_equal(old: Any, new: Any) -> bool:
    return type(old) is type(new) and type(old) in PLAIN and bool(old == new)


def _are_same(one: dict[Any, Any], other: dict[Any, Any]) -> bool:
    return all(map(operator.is_, one.values(), other.values())) and all(
        map(operator.is_, one, other)
    )


def _differs(before: tuple[Any, ...] | range, now: Any) -> bool:
    if len(before) != len(now) or isinstance(before, range):
        return len(before) != len(now)
    return not all(map(operator.is_, before, now))
