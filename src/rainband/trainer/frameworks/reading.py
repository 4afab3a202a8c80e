"""Notices when the user's code reads certain attributes or globals."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FunctionType, SimpleNamespace
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

from rainband.trainer.variables.parts import Place
from rainband.trainer.variables.scopes import UNSET, Globals

_UNWATCHED = Tensor, type, SimpleNamespace, nn.Sequential, nn.ModuleList, nn.ModuleDict


@dataclass(frozen=True, slots=True)
class Attribute:
    """Or a global."""

    place: Place
    holder: Any = field(compare=False)

    @classmethod
    def around(cls, place: Place, holders: list[Any]) -> "Attribute":
        """The nearest through which code gets at this place, which may be in a list or closure."""
        for depth, holder in reversed(list(enumerate(holders))):
            is_passed = isinstance(holder, dict | list | tuple | deque | FunctionType)
            if type(holder).__dictoffset__ and not is_passed:
                return cls(place[: depth + 2], holder)
        return cls(place, holders[-1])

    @property
    def can_be_watched(self) -> bool:
        return bool(type(self.holder).__dictoffset__) and not isinstance(self.holder, _UNWATCHED)


@contextmanager
def noting_reads(attributes: Iterable[Attribute]) -> Iterator[set[Attribute]]:
    """Gives those that are read meanwhile, but for globals."""
    read: set[Attribute] = set()
    watches: dict[tuple[type, str], _Watch] = {}
    for each in attributes:
        if each.can_be_watched and not isinstance(each.holder, Globals):
            kind, key = type(each.holder), each.place[-1]
            if (kind, key) not in watches:
                watches[kind, key] = _Watch(key, getattr(kind, key, UNSET), read.add)
            watches[kind, key].attributes[id(each.holder)] = each
    with ExitStack() as stack:
        for (kind, key), watch in watches.items():
            stack.enter_context(patch.object(kind, key, watch, create=True))
        yield read


@contextmanager
def withholding(
    attributes: Iterable[Attribute], refusal: Callable[[Attribute], Exception]
) -> Iterator[None]:
    """Nothing can watch a global, but Python says so when one is missing."""
    held = {
        each: each.holder.names.pop(each.place[-1])
        for each in attributes
        if isinstance(each.holder, Globals) and each.place[-1] in each.holder.names
    }
    try:
        yield
    except NameError as error:
        for each in (each for each in held if each.place[-1] == error.name):
            raise refusal(each) from None
        raise
    finally:
        for each, value in held.items():
            each.holder.names.setdefault(each.place[-1], value)


class _Watch:
    """Stands in a class, where Python looks before it looks in an instance."""

    def __init__(self, key: str, default: object, note: Callable[[Attribute], None]) -> None:
        self._key, self._default, self._note = key, default, note
        self.attributes: dict[int, Attribute] = {}

    def __get__(self, holder: object, kind: type) -> Any:
        # A torchmetrics object hashes its state, whenever anything goes through the modules.
        own = self.attributes.get(id(holder))
        if own and sys._getframe(1).f_code.co_name != "__hash__":
            self._note(own)
        value = self._default if holder is None else vars(holder).get(self._key, self._default)
        if value is UNSET:  # a module then looks among its buffers and children
            raise AttributeError(self._key)
        return value

    def __set__(self, holder: object, value: object) -> None:
        vars(holder)[self._key] = value

    def __delete__(self, holder: object) -> None:
        del vars(holder)[self._key]
