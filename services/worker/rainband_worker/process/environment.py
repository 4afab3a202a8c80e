"""What a run adds to the worker's Python: its variables, and the packages that it requires."""

import hashlib
import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from rainband.disk import xdg
from rainband.disk.locks import Lock
from rainband.errors import RainbandError
from rainband.job.requirements import to_install
from rainband.spec import RunSpec
from rainband.text import abridged, listed

_STAND_IN = "rainband-stand-in"


@dataclass(frozen=True)
class Environment:
    variables: dict[str, str]
    requires: list[str]
    """Empty if there is nothing to install."""
    packages: Path
    """They go there, ahead of the worker's own. The folder appears once it is whole."""

    @classmethod
    def of(cls, spec: RunSpec, owner: str, own: Mapping[str, str] | None) -> "Environment | None":
        """`own` are the worker's packages, or None if it installs no others."""
        python, variables = platform.python_version(), spec.env or {}
        requires = to_install(spec.requires or (), own, python) if own else []
        if not (variables or requires):
            return None
        sources = {name: value for name, value in variables.items() if name.startswith("UV_")}
        basis = sorted(requires), sources, dict(own or {}), sys.version, platform.machine()
        # A user's code may change its packages, so no other user's runs get them.
        home = xdg.state_home() / "rainband" / "packages" / _digest(owner)
        return cls(variables, requires, home / _digest(basis))

    @property
    def is_ready(self) -> bool:
        return not self.requires or self.packages.exists()

    def for_process(self) -> dict[str, str]:
        variables = os.environ | self.variables
        for name, first in {"PYTHONPATH": self.packages, "PATH": self.packages / "bin"}.items():
            if self.requires:
                variables[name] = os.pathsep.join(filter(None, [str(first), variables.get(name)]))
        return variables

    def install(self, pause: Callable[[], None]) -> None:
        """`pause` is called whenever there is only waiting to do, and may raise to give up."""
        with ExitStack() as stack:
            (lock := self.packages.with_suffix(".lock")).touch()
            while not self.is_ready:
                try:
                    stack.enter_context(Lock(lock))
                    break
                except BlockingIOError:  # another of this machine's workers is at it
                    pause()
            if not self.is_ready:
                shutil.rmtree(draft := self.packages.with_suffix(".draft"), ignore_errors=True)
                stack.callback(shutil.rmtree, draft, ignore_errors=True)
                self._fill(draft, pause)
                draft.rename(self.packages)

    def _fill(self, draft: Path, pause: Callable[[], None]) -> None:
        """uv sees only what is in its target. So that it leaves out what the worker has, each of
        those packages is there meanwhile, as a description with no files."""
        wanted = abridged(listed(self.requires, most=10), 300)
        print(f"installing {wanted}", flush=True)
        for distribution in _distributions().values():
            _add_stand_in(distribution, draft)
        with tempfile.TemporaryDirectory(dir=draft.parent) as scratch:
            (requirements := Path(scratch, "requires")).write_text("\n".join(self.requires))
            (constraints := Path(scratch, "worker")).write_text("\n".join(_constraints()))
            command = [find_uv_bin(), "pip", "install", "--python", sys.executable]
            command += ["--target", str(draft), "-r", str(requirements), "-c", str(constraints)]
            command += ["--cache-dir", str(draft.parent / "uv"), "--compile-bytecode"]
            status, said = _run(command, os.environ | self.variables, Path(scratch), pause)
        if status:
            reason = " ".join(said.split("error:", 1)[-1].split())
            raise RainbandError(f"cannot install {wanted} beside this worker's torch: {reason}")
        for mark in list(draft.glob(f"*.dist-info/{_STAND_IN}")):
            shutil.rmtree(mark.parent)


def _run(
    command: list[str], variables: Mapping[str, str], folder: Path, pause: Callable[[], None]
) -> tuple[int, str]:
    """Passes on what it prints, as it comes."""
    said = ""
    with (folder / "log").open("w") as sink, (folder / "log").open(errors="replace") as log:
        plain = {"NO_COLOR": "1", "UV_NO_PROGRESS": "1", "UV_NO_WRAP": "1"}
        process = subprocess.Popen(
            command, cwd=folder, env=plain | dict(variables), stdout=sink, stderr=sink
        )
        status = None
        while status is None:
            pause()
            status, news = process.poll(), log.read()
            print(news, end="", flush=True)
            said += news
    return status, said


def _distributions() -> dict[str, importlib.metadata.Distribution]:
    found: dict[str, importlib.metadata.Distribution] = {}
    for each in importlib.metadata.distributions():
        with suppress(OSError, ValueError, TypeError):  # what a broken install has left
            if "Name" in each.metadata and "Version" in each.metadata:
                found.setdefault(canonicalize_name(each.name), each)
    return found


def _add_stand_in(distribution: importlib.metadata.Distribution, target: Path) -> None:
    name = canonicalize_name(distribution.name).replace("-", "_")
    (folder := target / f"{name}-{distribution.version}.dist-info").mkdir(parents=True)
    about = [f"Name: {distribution.name}", f"Version: {distribution.version}"]
    about += [
        f"Provides-Extra: {each}" for each in distribution.metadata.get_all("Provides-Extra", [])
    ]
    # What it needs in any case, the worker has, if perhaps under other names as with conda.
    about += [f"Requires-Dist: {each}" for each in distribution.requires or () if "extra" in each]
    (folder / "METADATA").write_text("\n".join(["Metadata-Version: 2.1", *about, ""]), "utf-8")
    (folder / "RECORD").write_text(
        "".join(f"{folder.name}/{n},,\n" for n in ("METADATA", "RECORD", _STAND_IN))
    )
    (folder / _STAND_IN).touch()


def _constraints() -> Iterator[str]:
    """PyTorch and Rainband stay as they are, and so must be able to work with all the rest."""
    own = _distributions()
    for distribution in filter(None, map(own.get, ("torch", "rainband"))):
        yield f"{distribution.name}=={distribution.version}"
        for requirement in map(Requirement, distribution.requires or ()):
            applies = not requirement.marker or requirement.marker.evaluate({"extra": ""})
            if applies and requirement.name != "torch":
                yield f"{requirement.name}{requirement.specifier}"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
