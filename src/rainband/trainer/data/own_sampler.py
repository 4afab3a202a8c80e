"""A DataLoader's sampler, as it would be at the start of any epoch of a plain loop.

Two things change it. It may advance by itself each time that it is gone through, and the loop may
change it. A worker need not see every epoch, so we never touch the user's object. A copy is taken
through the earlier epochs instead, and whatever the loop has changed is laid over that.
"""

import hashlib
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from copy import deepcopy
from functools import cached_property
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.utils.data import Sampler

from rainband.errors import DataError
from rainband.trainer.randomness.seeds import own_generators

AsWhenDrawn = Callable[[Any, int], AbstractContextManager[None]]
"""Readies a sampler for an epoch, and gives the random state in which that is drawn."""


class OwnSampler:
    def __init__(self, name: str, sampler: Any, dataset: Any) -> None:
        """`name` begins an error."""
        self._name, self._users, self._dataset = name, sampler, dataset
        self._first: Any = None
        """A copy from before the first epoch."""
        self._advanced: Any = None
        """One that has been through `_epochs` epochs."""
        self._epochs = 0
        self._is_moved_by_a_pass = True
        self._first_digest = b""
        self._first_digests: list[dict[str, bytes]] = []

    def at(self, epoch: int, as_when_drawn: AsWhenDrawn) -> Any:
        """One that is ready to give that epoch."""
        sampler = self._copy_at(epoch, as_when_drawn) if self._has_first_copy else self._users
        set_epoch(sampler, epoch)
        return sampler

    @cached_property
    def _shared(self) -> dict[int, Any]:
        """What no copy has for itself. The generators are seeded for each epoch."""
        held = self._dataset, getattr(self._dataset, "dataset", None), *own_generators.found
        return {id(each): each for each in held}

    @cached_property
    def _has_first_copy(self) -> bool:
        """At the first epoch that is asked for, since the generators have been found by then."""
        try:
            self._first = self._copy(self._users)
            self._first_digest = self._digest(self._users)
        except (TypeError, pickle.PickleError):  # it holds an open file or the like
            return False
        self._first_digests = list(map(self._digests, parts_of(self._users)))
        self._advanced = self._copy(self._first)
        return True

    def _copy_at(self, epoch: int, as_when_drawn: AsWhenDrawn) -> Any:
        if epoch < self._epochs:
            self._advanced, self._epochs = self._copy(self._first), 0
        while self._epochs < epoch:
            self._advance(as_when_drawn)
        advanced = self._copy(self._advanced)
        if self._digest(self._users) == self._first_digest:
            return advanced
        changed = self._copy(self._users)
        every = map(parts_of, (self._users, changed, advanced, self._first))
        for digests, *parts in zip(self._first_digests, *every, strict=False):
            if len(set(map(type, parts))) == 1:
                self._merge(digests, *parts)
        return changed

    def _advance(self, as_when_drawn: AsWhenDrawn) -> None:
        sampler, epoch = self._advanced, self._epochs
        with as_when_drawn(sampler, epoch):
            if self._is_moved_by_a_pass:
                before = epoch == 0 and self._digest(sampler)
                deque(sampler, maxlen=0)
                self._is_moved_by_a_pass = not before or before != self._digest(sampler)
        self._epochs += 1

    def _merge(
        self, first_digests: Mapping[str, bytes], users: Any, into: Any, advanced: Any, first: Any
    ) -> None:
        """Of one part of the sampler: takes the attributes that the loop has left alone."""
        digests, inner = self._digests(users), set(map(id, parts_of(advanced)))
        for name, value in getattr(advanced, "__dict__", {}).items():
            if id(value) in inner:
                continue
            others = getattr(first, name, None), getattr(into, name, None)
            if digests.get(name) == first_digests.get(name):
                vars(into)[name] = value
            elif _is_another_count(value, others) and not hasattr(into, "set_epoch"):
                raise DataError(
                    f"{self._name} counts {name} up by itself, and the loop changes it too, "
                    "perhaps by going through the loader; a worker that joins could not tell its "
                    "value, so give the sampler a set_epoch(epoch) that sets it"
                )

    def _copy(self, sampler: Any) -> Any:
        return deepcopy(sampler, dict(self._shared))

    def _digests(self, part: Any) -> dict[str, bytes]:
        return {name: self._digest(held) for name, held in getattr(part, "__dict__", {}).items()}

    def _digest(self, value: object) -> bytes:
        """It is the same for as long as the value is."""
        digest = hashlib.blake2b()
        _Pickler(SimpleNamespace(write=digest.update), self._shared).dump(value)
        return digest.digest()


class _Pickler(pickle.Pickler):
    def __init__(self, file: Any, shared: Mapping[int, Any]) -> None:
        super().__init__(file, protocol=4)
        self._shared = shared

    def persistent_id(self, value: Any) -> int | bytes | None:
        if id(value) in self._shared or isinstance(value, type | FunctionType | ModuleType):
            return id(value)
        if isinstance(value, torch.Tensor) and value.layout is torch.strided:
            return value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return None


def _is_another_count(value: object, others: tuple[object, ...]) -> bool:
    return isinstance(value, int) and all(isinstance(n, int) and n != value for n in others)


def set_epoch(sampler: object, epoch: int) -> None:
    for part in parts_of(sampler):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


def parts_of(sampler: object) -> Iterator[Any]:
    """A sampler and those that it wraps."""
    parts = [sampler]
    for part in parts:
        yield part
        for name, held in getattr(part, "__dict__", {}).items():
            is_sampler = isinstance(held, Sampler) or name.endswith("sampler")
            if is_sampler and not any(held is each for each in parts):
                parts.append(held)
