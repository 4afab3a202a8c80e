"""Keeps a user's code from the cluster's secrets, and leaves it the rest of the account's files.

Landlock can only allow, and a right to a folder holds for all beneath it. So the folders above a
secret are *frozen*: they get no rights, and each of their other entries gets all. Nothing in a
frozen folder can be added, removed or renamed, which also keeps the secret's path as it is.
"""

import os
import socket
import tempfile
from collections.abc import Iterable, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rainband.node import landlock
from rainband_worker.process import overlay

_frozen: set[Path] = set()
_guarded: set[Path] = set()
"""Both are empty in a process that is not confined."""


@dataclass(frozen=True)
class Confinement:
    """The paths need not exist."""

    hidden: list[Path]
    read_only: list[Path]
    """These can be read even if they are hidden too, or lie in a hidden folder."""
    own: list[Path]
    """The trainer's folder and its owner's packages, which may lie in a hidden one."""
    overlays: Path
    """For the files that cannot be made in a frozen folder."""


def remember(confinement: Confinement) -> None:
    """That this process is confined, for `explain`."""
    _guarded.update(map(_resolved, (*confinement.hidden, *confinement.read_only)))
    _frozen.update(_above([*confinement.hidden, *confinement.read_only]))


def confine(confinement: Confinement) -> None:
    """For good, with all that this process starts. It must have only one thread so far."""
    hidden = {_resolved(path) for path in confinement.hidden}
    read_only = {_resolved(path) for path in confinement.read_only}
    remember(confinement)
    here, home = _resolved(os.curdir), _resolved(os.path.expanduser("~"))  # noqa: PTH111
    # Machines may share a home folder, but not what else is on their disks.
    root = confinement.overlays.absolute() / socket.gethostname()
    if needs_overlay := bool({here, home} & _frozen):
        with suppress(OSError):
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
    rights = _rights(hidden, read_only, _frozen)
    landlock.restrict(rights | dict.fromkeys(confinement.own, landlock.EVERYTHING))
    if needs_overlay:
        with suppress(OSError):  # a home that cannot be written to
            overlay.lay_over(_frozen, hidden, root)
            _move_into(root, here, home)
    tempfile.tempdir = None  # so that it looks again for a folder that takes new files
    with suppress(FileNotFoundError):
        os.environ["TMPDIR"] = tempfile.gettempdir()


def explain(error: PermissionError) -> str:
    """Why it was raised, if that is confinement. Or else ""."""
    if not isinstance(error.filename, str | bytes | os.PathLike):
        return ""
    path = _resolved(os.fsdecode(error.filename))
    if not _guarded.isdisjoint([path, *path.parents]):
        return "A user's run cannot read the cluster's credentials or state, or change its Python."
    if path.parent in _frozen:
        return (
            f"A user's run cannot add to {path.parent} itself, since Rainband's own files lie "
            "beneath it. Use a folder in it that is there already, or run.files."
        )
    return ""


def _rights(hidden: Set[Path], read_only: Set[Path], frozen: Set[Path]) -> dict[Path, int]:
    guarded, above_hidden = hidden | read_only, {up for path in hidden for up in path.parents}
    rights = {}
    for folder in frozen:
        if hidden.isdisjoint([folder, *folder.parents]):
            if folder not in above_hidden:
                rights[folder] = landlock.READ
            is_open = read_only.isdisjoint([folder, *folder.parents])
            for entry in overlay.entries_of(folder):
                if entry not in frozen and entry not in guarded:
                    rights[entry] = landlock.EVERYTHING if is_open else landlock.READ
    return rights | dict.fromkeys(read_only - above_hidden, landlock.READ)


def _above(paths: Iterable[Path]) -> set[Path]:
    """With the folders of the links on the way, which could otherwise be made to lead elsewhere."""
    folders: set[Path] = set()
    for path in map(Path.absolute, paths):
        for step in (path, *path.parents):
            folders.update(_resolved(step).parents, [_resolved(step.parent)])
    return folders


def _move_into(root: Path, here: Path, home: Path) -> None:
    if home in _frozen:
        os.environ["HOME"] = str(overlay.place_of(home, root))
    if here in _frozen:
        os.chdir(place := overlay.place_of(here, root))
        os.environ["PWD"] = str(place)


def _resolved(path: str | Path) -> Path:
    return Path(os.path.realpath(path))
