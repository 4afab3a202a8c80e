"""The files that a pattern or a list names, in the same order on a disk and in a store.

Runs are resumed in this order, so it must never change.
"""

import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from rainband import stores
from rainband.data import remote
from rainband.data.file import File
from rainband.errors import DataError, ModelError

PathLike = str | os.PathLike[str]
_Entries = dict[str, dict[str, Any]]
"""What a store tells of each thing in a folder, by name."""

_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_WORTH_A_LISTING = 16
"""Files that are named one by one in one folder."""


def find(source: PathLike | Iterable[PathLike]) -> list[File]:
    entries = [source] if isinstance(source, str | os.PathLike) else list(source)
    if not entries:
        raise ModelError("Files was given an empty list")
    found = [each for entry in entries for each in _matches(os.fspath(entry))]
    named = _look_up([each for each in found if isinstance(each, str)])
    return [named[each] if isinstance(each, str) else each for each in found]


def _matches(pattern: str) -> list[File | str]:
    """A URL without wildcards is left as it is, to be looked up together with the others."""
    url = stores.url_in(pattern)
    is_local = not url or url.startswith("file:")
    # Braces may also be part of a name.
    if is_local and (paths := _on_disk(url.removeprefix("file://") if url else pattern)):
        return [File.on_disk(path) for path in paths]
    if spellings := _spell_out(pattern):
        return [each for spelling in spellings for each in _matches(spelling)]
    if is_local or not url:
        raise DataError(f"no file matches {pattern} on this worker, in {Path.cwd()}")
    if not _first_wildcard(url):
        return [url]
    if not (files := _in_store(url)) and "*" in url:
        raise DataError(f"no file matches {stores.shown(url)}")
    return [*files] or [url]  # brackets may be part of a name too


def _spell_out(pattern: str) -> list[str]:
    """The first `{08..11}` or `{a,b}`, as a shell does."""
    if not (braces := _BRACES.search(pattern)):
        return []
    first, last, choices = braces.groups()
    if choices:
        words = choices.split(",")
    else:
        width = max(len(end) if end.startswith("0") and end != "0" else 0 for end in (first, last))
        step = 1 if int(first) <= int(last) else -1
        words = [str(n).zfill(width) for n in range(int(first), int(last) + step, step)]
    return [pattern[: braces.start()] + word + pattern[braces.end() :] for word in words]


def _on_disk(pattern: str) -> list[Path]:
    if (path := Path(pattern).expanduser()).is_file():
        return [path]
    return sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207


def _first_wildcard(url: str) -> re.Match[str] | None:
    """On the web, a question mark begins the query."""
    return re.match(r"[^?*]*\*" if url.startswith("http") else r".*?[*?[]", url)


def _in_store(pattern: str) -> list[File]:
    wildcard = _first_wildcard(pattern)
    cut = pattern.rindex("/", 0, wildcard.end() if wildcard else None) + 1
    found = _walk(pattern[:cut], pattern[cut:].split("/"), cache(_entries))
    return sorted(set(found), key=lambda file: str(file.place).split("/"))  # as paths compare


def _walk(folder: str, parts: list[str], entries: Callable[[str], _Entries]) -> Iterator[File]:
    """By the rules of `glob`. fsspec's would take a folder that fails to list for an empty one."""
    part, *rest = parts
    if part == "**":
        yield from _walk(folder, rest or ["*"], entries)
    for name, details in entries(folder).items():
        if not fnmatchcase(name, part) or (name.startswith(".") and not part.startswith(".")):
            continue
        is_folder = details["type"] == "directory"
        if is_folder and (below := parts if part == "**" else rest):
            yield from _walk(f"{folder}{name}/", below, entries)
        elif not is_folder and not rest:
            yield _as_listed(folder + name, details) or remote.look_at(folder + name)


def _entries(folder: str) -> _Entries:
    def listed(store: Any, path: str) -> list[dict[str, Any]]:
        with suppress(FileNotFoundError):
            everything = store.ls(path, detail=True)
            return [each for each in everything if each["name"].rstrip("/") != path.rstrip("/")]
        return []

    found = remote.ask(folder, listed, "list")
    return {details["name"].rstrip("/").rpartition("/")[2]: details for details in found}


def _as_listed(url: str, details: dict[str, Any]) -> File | None:
    """None for a link, or for a line of a web server's index, which tell too little."""
    is_whole = details["type"] == "file" and details.get("size") is not None
    return File.in_store(url, details) if is_whole else None


def _look_up(urls: list[str]) -> dict[str, File]:
    known: dict[str, File] = {}
    for folder, count in Counter(url[: url.rindex("/") + 1] for url in urls).items():
        if count >= _WORTH_A_LISTING and not folder.startswith("http"):
            with suppress(DataError):  # one may be allowed to read, and not to list
                for name, details in _entries(folder).items():
                    if file := _as_listed(folder + name, details):
                        known[folder + name] = file
    rest = [url for url in urls if url not in known]
    return known | dict(zip(rest, remote.in_threads(remote.look_at, rest), strict=True))
