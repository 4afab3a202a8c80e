"""The user's model file: importing it, calling its functions, and reporting its exceptions."""

import importlib.machinery
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from rainband.errors import ModelError
from rainband.text import encodable

_MAX_HEADLINE = 500
_MAX_TRACEBACK = 20_000


class ModelFile:
    """The functions that a run is made of, by their names. A script's come from `prepare`."""

    def __init__(self, path: Path, params: Mapping[str, Any], members: object) -> None:
        self.path, self.name = path, path.name
        self._remarks: set[str] = set()
        self._params = deepcopy(dict(params))
        self.supplied: dict[str, Any] = {}
        """Functions that go before the file's own, such as a framework's."""
        self._members, self.is_script = members, not inspect.ismodule(members)
        self.passed_over: list[str] = []
        """Remarks for the run's first lines."""
        self.keys: dict[str, Any] = {}
        """Dotted spec keys that the code gives. The spec's own go before them."""

    @classmethod
    def load(cls, path: Path, params: Mapping[str, Any]) -> "ModelFile":
        sys.path.insert(0, str(path.parent))
        sys.argv = [path.name]
        # Under its own name, so that its neighbours can import it, unless that name is taken.
        name = f"{path.stem}_model_file" if path.stem in sys.modules else path.stem
        loader = importlib.machinery.SourceFileLoader(name, str(path))
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        return cls(path, params, module)

    def optional(self, name: str, *positional: str, **offered: object) -> Callable[..., Any] | None:
        """The function, with `params` and whichever of `offered` it asks for filled in."""
        function = self.supplied.get(name, getattr(self._members, name, None))
        if function is None:
            return None
        usage = f"{name}({', '.join(positional)})"
        if not callable(function) or isinstance(function, nn.Module):
            kind = type(function).__name__
            raise ModelError(f"{self.name}: {name} is a {kind}; it must be a function, {usage}")
        offered["params"] = self._params
        try:
            signature = inspect.signature(function)
            wanted = {key: value for key, value in offered.items() if key in signature.parameters}
            signature.bind(*positional, **wanted)
        except (TypeError, ValueError) as error:
            extras = " or ".join(offered)
            raise ModelError(
                f"{self.name}: {name} cannot be called as {usage}: {error}; "
                f"the only argument that it may add is {extras}"
            ) from None
        return partial(function, **wanted)

    def if_meant(self, name: str, *positional: str) -> Callable[..., Any] | None:
        """For a name so common that a file may have it for something else."""
        try:
            return self.optional(name, *positional)
        except ModelError as error:
            if self.is_script:  # which has passed it on purpose
                raise
            if inspect.isfunction(self.names[name]):
                self.passed_over.append(f"{error}; so the run does not call it")
            return None

    def required(self, name: str) -> Callable[..., Any]:
        function = self.optional(name)
        if function is None:
            raise ModelError(f"{self.name} must define {name}()")
        return function

    @property
    def names(self) -> dict[str, object]:
        """All that it has at its top level."""
        names = vars(self._members) | self.supplied
        return {name: value for name, value in names.items() if value is not None}

    @property
    def kept(self) -> list[object]:
        """What a script has given to `prepare` to keep."""
        keep = self.names.get("keep") if self.is_script else None
        return list(keep.values()) if isinstance(keep, Mapping) else []

    def remark(self, text: str) -> None:
        """Tells the user once, among what the file itself prints."""
        if text not in self._remarks:
            self._remarks.add(text)
            print(encodable(text), flush=True)

    def wrong(self, function: str, value: object, wanted: str) -> ModelError:
        shape = getattr(value, "shape", None)
        found = type(value).__name__ + ("" if shape is None else f" of shape {tuple(shape)}")
        return ModelError(f"{self.name}: {function} returned {found}; it must return {wanted}")


def users_traceback(error: BaseException, folder: Path) -> str:
    """The traceback without our frames, and with the paths that the user knows."""
    loaded = filter(None, map(sys.modules.get, ("rainband", "rainband_worker")))
    ours = [f"{package.__path__[0]}{os.sep}" for package in loaded]
    report = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = report
    while link is not None:
        link.stack[:] = [
            frame
            for frame in link.stack
            if not frame.filename.startswith((*ours, "<frozen importlib"))
        ]
        link = link.__cause__ or link.__context__
    text = encodable("".join(report.format()).replace(f"{folder}{os.sep}", ""))
    if len(text) <= _MAX_TRACEBACK:
        return text
    half = _MAX_TRACEBACK // 2  # the frames come before a long message, so keep both ends
    return f"{text[:half]}\n[...]\n{text[-half:]}"


def headline(error: BaseException) -> str:
    """The exception's type and the first line of its message."""
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return f"the code exited with status {error.code or 0}; what it printed is in the run's log"
    # A syntax error's place comes before that, indented, and any notes come after it.
    parts = traceback.format_exception_only(error)
    line = next(part for part in parts if not part.startswith(" ")).splitlines()[0]
    return encodable(line)[:_MAX_HEADLINE]
