"""Substitutes for the folders that a confined trainer cannot add to, such as the home folder.

Each has a link to every entry of the real one, so `data/` and `~/.cache` lead where they always
did. What is new stays in the substitute, where the machine's later trainers find it.
"""

import os
import time
from collections.abc import Set
from contextlib import suppress
from pathlib import Path


def place_of(folder: Path, root: Path) -> Path:
    """The substitutes lie as the real folders do, so `..` works too."""
    return root.joinpath(*folder.parts[1:])


def entries_of(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []


def lay_over(folders: Set[Path], hidden: Set[Path], root: Path) -> None:
    """Brings the substitutes up to date. Other trainers may be doing the same."""
    for folder in (each for each in folders if hidden.isdisjoint([each, *each.parents])):
        place = place_of(folder, root)
        place.mkdir(parents=True, exist_ok=True)
        real = set(entries_of(folder)) - hidden - folders
        for link in entries_of(place):
            with suppress(OSError):
                if link.readlink() == folder / link.name and folder / link.name not in real:
                    link.unlink()
        for entry in real:
            with suppress(OSError):
                _link(place / entry.name, entry)


def _link(link: Path, entry: Path) -> None:
    """What a trainer made earlier under the same name gives way to the real one, but is kept."""
    if os.path.lexists(link) and not (link.is_symlink() and link.readlink() == entry):
        link.rename(link.with_name(f"{link.name}.{time.time_ns()}"))
    link.symlink_to(entry)
