"""Finds objects of some kinds among all that the user's code holds, without running any of it."""

import gc
import heapq
import os
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

_LEAVES = str, bytes, int, float, type(None), torch.Tensor, np.ndarray, np.generic, FrameType
_CONTAINERS = {list, tuple, set, frozenset, deque, dict, defaultdict, OrderedDict}
_LONG = 64
"""A container with more entries probably holds samples, so all else is searched first."""
_MAX_ENTRIES = 2_000
"""Of one container."""
_EFFORT, _SAMPLE_COST = 1_000_000, 50
"""A reference costs 1 to follow, or more if it is inside a long container."""


class Search:
    """Looks in the globals and classes of modules only if they are the user's own: those that are
    imported from `folder` from now on, or with `is_imported` at any time."""

    def __init__(self, folder: Path, is_imported: bool = False) -> None:
        self._prefix = f"{folder}{os.sep}"
        self._newest = "" if is_imported else next(reversed(sys.modules))

    def find(self, kinds: tuple[type, ...], holders: Iterable[object]) -> Iterator[Any]:
        own = self._own_modules()
        queue: list[tuple[int, int, Any]] = [(1, 0, [*holders, *map(vars, own.values())])]
        seen: dict[int, object] = {}
        effort = 0
        while queue and effort < _EFFORT:
            rank, _, holder = heapq.heappop(queue)
            if issubclass(type(holder), kinds):
                yield holder
                continue
            for held in islice(_held_by(holder, own), _MAX_ENTRIES):
                effort += 1 if rank == 1 else _SAMPLE_COST
                if not issubclass(type(held), _LEAVES) and id(held) not in seen:
                    seen[id(held)] = held
                    size = len(held) if type(held) in _CONTAINERS else 1
                    heapq.heappush(queue, (rank * size if size > _LONG else rank, len(seen), held))

    def _own_modules(self) -> dict[str, ModuleType]:
        # Looking at the older ones would copy thousands of the spawner's pages.
        names = list(takewhile(self._newest.__ne__, reversed(sys.modules)))
        modules = ((name, sys.modules.get(name)) for name in sorted(names))
        return {
            name: module
            for name, module in modules
            if type(module) is ModuleType
            and str(vars(module).get("__file__")).startswith(self._prefix)
            and "site-packages" not in str(module.__file__)[len(self._prefix) :]
        }


def _held_by(holder: Any, own: dict[str, ModuleType]) -> Iterable[Any]:
    kind = type(holder)
    if kind in _CONTAINERS:  # of which `get_referents` would copy the whole
        return list(islice(holder.values() if isinstance(holder, dict) else holder, _MAX_ENTRIES))
    if kind is FunctionType:
        return holder.__closure__, holder.__defaults__, holder.__kwdefaults__, holder.__dict__
    if issubclass(kind, type):
        members = vars(holder)
        return [*members.values(), *holder.__bases__] if members.get("__module__") in own else ()
    return () if issubclass(kind, ModuleType) else gc.get_referents(holder)
