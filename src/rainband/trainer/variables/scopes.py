"""The frames and the modules of the user's code, whose names can be read and bound."""

import ctypes
import inspect
import os
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

UNSET: Any = object()
"""The value of a name, key or attribute that is not there."""

_OURS = {"rainband", "rainband_worker"}
_OF_ANY_MODULE = "__builtins__", "__loader__", "__spec__", "__warningregistry__", "__annotations__"
_WRITES_THROUGH = sys.version_info >= (3, 13)


def is_ours(module: str) -> bool:
    return module.partition(".")[0] in _OURS


@dataclass(eq=False)
class Globals:
    names: dict[str, Any]

    def read(self) -> dict[str, Any]:
        names = self.names.copy()
        for name in _OF_ANY_MODULE:
            names.pop(name, None)
        return names

    def bind(self, name: str, value: Any) -> None:
        if value is UNSET:
            self.names.pop(name, None)
        else:
            self.names[name] = value


@dataclass(eq=False)
class Locals:
    frame: FrameType

    def read(self) -> dict[str, Any]:
        names = dict(cache := self.frame.f_locals)
        # The cache would keep a batch's tensors alive, but it may be the user's own `locals()`.
        if not (_WRITES_THROUGH or any(value is cache for value in names.values())):
            cache.clear()
        return names

    def bind(self, name: str, value: Any) -> None:
        """As a debugger does. A local is never unbound, which only some Pythons could do."""
        if value is not UNSET:
            self.frame.f_locals[name] = value
            if not _WRITES_THROUGH:
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.frame), 0)


Scope = Globals | Locals


class OwnCode:
    """The files in the run's folder, and the package that has the loop if that lies elsewhere."""

    def __init__(self, folder: Path) -> None:
        """The loop is to be among the callers."""
        self._prefix = f"{folder}{os.sep}"
        self._loops = next((frame.f_globals for frame in _stack() if not _passes_on(frame)), {})
        self._package = _name(self._loops).partition(".")[0]

    def has_globals(self, names: dict[str, Any]) -> bool:
        module, file = _name(names), str(Path(str(names.get("__file__") or os.sep)).absolute())
        if names is self._loops or module.partition(".")[0] == self._package != "__main__":
            return True
        is_installed = "site-packages" in file[len(self._prefix) :] or is_ours(module)
        return file.startswith(self._prefix) and not is_installed

    def has_class(self, kind: type) -> bool:
        module = str(kind.__module__)
        names = getattr(sys.modules.get(module), "__dict__", {})
        return module.partition(".")[0] == self._package or self.has_globals(names)

    def frames(self) -> list[FrameType]:
        """Among the callers, from the innermost."""
        return [frame for frame in _stack() if self.has_globals(frame.f_globals)]

    def scopes(self) -> dict[str, Scope]:
        """Of those frames, under names that are the same on every worker."""
        scopes: dict[str, Scope] = {}

        def add(name: str, scope: Scope) -> None:
            add(f"{name}+", scope) if name in scopes else scopes.update({name: scope})

        frames = self.frames()[::-1]
        for names in {id(frame.f_globals): frame.f_globals for frame in frames}.values():
            add(_name(names), Globals(names))
        for frame in (frame for frame in frames if frame.f_code.co_flags & inspect.CO_OPTIMIZED):
            add(f"{_name(frame.f_globals)}:{frame.f_code.co_qualname}", Locals(frame))
        return scopes


def _stack() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]


def _passes_on(frame: FrameType) -> bool:
    """It stands between the loop and us, as a progress bar does."""
    code, package = frame.f_code, _name(frame.f_globals).partition(".")[0]
    is_iterator = code.co_flags & inspect.CO_GENERATOR or code.co_name == "__next__"
    return bool(is_iterator) or package in _OURS or package == "contextlib"


def _name(names: dict[str, Any]) -> str:
    return str(names.get("__name__"))
