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
_WRITES_THROUGH = sys.version_info >= (3, 13)


def is_ours(module: str) -> bool:
    return module.partition(".")[0] in _OURS


@dataclass(eq=False)
class Globals:
    names: dict[str, Any]

    def read(self) -> dict[str, Any]:
        return {name: value for name, value in self.names.items() if name[:2] != "__"}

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
        callers = (
            frame.f_globals
            for frame in _stack()
            if not (frame.f_code.co_flags & inspect.CO_GENERATOR or is_ours(_name(frame.f_globals)))
        )
        self._loops = next(callers, {})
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
        for frame in reversed(self.frames()):
            module = _name(frame.f_globals)
            scopes.setdefault(module, Globals(frame.f_globals))
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                name = f"{module}:{frame.f_code.co_qualname}"
                while name in scopes:
                    name += "+"
                scopes[name] = Locals(frame)
        return scopes


def _stack() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]


def _name(names: dict[str, Any]) -> str:
    return str(names.get("__name__"))
