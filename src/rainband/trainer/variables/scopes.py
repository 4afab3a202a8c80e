"""The frames and the modules of the user's code, whose names can be read and bound."""

import ctypes
import dis
import inspect
import os
import sys
import traceback
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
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
        """Less what Python and `torch.compile` keep there."""
        return {name: value for name, value in self.names.copy().items() if name[:2] != "__"}

    def bind(self, name: str, value: Any) -> None:
        if value is UNSET:
            self.names.pop(name, None)
        else:
            self.names[name] = value


@dataclass(eq=False)
class Locals:
    frame: FrameType

    def read(self) -> dict[str, Any]:
        names = dict(copy := self.frame.f_locals)
        # That copy would keep a batch's tensors alive, but it may be the user's own `locals()`.
        if not (_WRITES_THROUGH or any(value is copy for value in names.values())):
            copy.clear()
        return names

    def bind(self, name: str, value: Any) -> None:
        """As a debugger does. A local is never unbound, which only some Pythons could do."""
        if value is not UNSET:
            self.frame.f_locals[name] = value
            if not _WRITES_THROUGH:
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.frame), 0)

    def may_use_later(self, name: str) -> bool:
        """Than the `for` loop whose next item it is waiting for, if it is."""
        return name in _names_after(self.frame.f_code, self.frame.f_lasti)


Scope = Globals | Locals


class OwnCode:
    """The files in the run's folder, and the package that has the loop if that lies elsewhere."""

    def __init__(self, folder: Path) -> None:
        """The loop is to be among the callers."""
        self._prefix = f"{folder}{os.sep}"
        self._has_file = cache(self._lies_in_folder)
        self._loops = next((frame.f_globals for frame in _stack() if not _passes_on(frame)), {})
        self._package = _name(self._loops).partition(".")[0]

    def has_globals(self, names: dict[str, Any]) -> bool:
        module = _name(names)
        if names is self._loops or module.partition(".")[0] == self._package != "__main__":
            return True
        return not is_ours(module) and self._has_file(str(names.get("__file__") or os.sep))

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

    def _lies_in_folder(self, file: str) -> bool:
        file = str(Path(file).absolute())
        return file.startswith(self._prefix) and "site-packages" not in file[len(self._prefix) :]


@cache
def _names_after(code: CodeType, offset: int) -> set[str]:
    instructions = list(dis.get_instructions(code))
    current = [each for each in instructions if each.offset <= offset][-1]
    end = current.argval if current.opname == "FOR_ITER" else 0
    later = (each.argval for each in instructions if each.offset >= end and "FAST" in each.opname)
    names = (name for each in later for name in (each if type(each) is tuple else [each]))
    return {*names, *code.co_cellvars, *code.co_freevars}


def _stack() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]


def _passes_on(frame: FrameType) -> bool:
    """It stands between the loop and us, as a progress bar does."""
    code, package = frame.f_code, _name(frame.f_globals).partition(".")[0]
    is_iterator = code.co_flags & inspect.CO_GENERATOR or code.co_name == "__next__"
    return bool(is_iterator) or package in _OURS or package == "contextlib"


def _name(names: dict[str, Any]) -> str:
    return str(names.get("__name__"))
