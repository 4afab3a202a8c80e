"""The files that a run sends back: how many and how large they may be, and under which names.

The worker, the coordinator and the client each apply these rules, and the client may be on
Windows or macOS.
"""

import hashlib
import itertools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import BinaryIO

FOLDER = "files"
PROJECT = "project/"
"""Begins the name of a file that was written in a project's folder, and not in `run.files`."""
MAX_FILE_BYTES = 50 * 10**9
MAX_TOTAL_BYTES = 100 * 10**9
MAX_FILES = 10_000
MAX_RELAYED_BYTES = 256 * 10**6
"""Of one run's files, in the memory of shard 0."""
_READ_BYTES = 1 << 20
_MAX_NAME_BYTES = 500
_MAX_PART_BYTES = 200
"""File systems take 255, and a draft's name is longer than its file's."""

_HIDDEN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_NOT_ON_WINDOWS = re.compile(
    r'[<>:"\\|?*]|[. ]$|^(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[\d¹²³]) *(\.|$)', re.IGNORECASE
)


@dataclass(frozen=True)
class ReturnedFile:
    name: str
    """Relative to `run.files`, with `/` between its parts."""
    size: int
    sha256: str


History = Mapping[str, int]
"""A version vector: for each trainer whose changes are in a file, the number of its latest."""


@dataclass(frozen=True)
class Change:
    """One version of a file, whole."""

    name: str
    history: History
    data: bytes | None
    """None if the file has been deleted."""


def includes(new: History, old: History) -> bool:
    """Whether the first version was made from the second, or is the same, and so may replace it."""
    return all(new.get(author, 0) >= number for author, number in old.items())


def merged(one: History, other: History) -> History:
    return {author: max(one.get(author, 0), other.get(author, 0)) for author in {*one, *other}}


def chunks(file: BinaryIO, size: int) -> Iterator[bytes]:
    """Of its first `size` bytes, or as many as it has."""
    for offset in range(0, size, _READ_BYTES):
        yield os.pread(file.fileno(), min(_READ_BYTES, size - offset), offset)


def begins_with(file: BinaryIO, content: ReturnedFile) -> bool:
    digest = hashlib.sha256()
    for chunk in chunks(file, content.size):
        digest.update(chunk)
    return digest.hexdigest() == content.sha256


def name_fault(name: str) -> str | None:
    """Why no file may have this name, if that is so."""
    try:
        encoded = name.encode()
    except UnicodeEncodeError:
        return "its name is not UTF-8"
    parts = name.split("/")
    if {"", ".", ".."} & set(parts):
        return "its name does not lead into the folder"
    if _HIDDEN.search(name):
        return "its name has a control character"
    if len(encoded) > _MAX_NAME_BYTES or max(map(len, encoded.split(b"/"))) > _MAX_PART_BYTES:
        return f"its name is over {_MAX_NAME_BYTES} bytes, or a part of it over {_MAX_PART_BYTES}"
    if any(map(_NOT_ON_WINDOWS.search, parts)):
        return (
            'Windows allows no name with one of <>:"\\|?*, with a dot or a space at its end, or '
            "of a device such as aux"
        )
    return None


def earlier_names(name: str) -> Iterator[str]:
    """For a file that has to make way: `log.earlier-1.txt`, `log.earlier-2.txt` and so on."""
    path = PurePosixPath(name)
    for number in itertools.count(1):
        yield str(path.with_name(f"{path.stem}.earlier-{number}{path.suffix}"))


class Listing(Mapping[str, ReturnedFile]):
    """One run's files by name."""

    def __init__(self, files: Iterable[ReturnedFile] = ()) -> None:
        self._files: dict[str, ReturnedFile] = {}
        self._spellings: dict[str, str] = {}
        self._folders: Counter[str] = Counter()
        self._bytes = 0
        for file in files:
            self.add(file)

    def __getitem__(self, name: str) -> ReturnedFile:
        return self._files[name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._files))

    def __len__(self) -> int:
        return len(self._files)

    def bytes_with(self, name: str, size: int) -> int:
        """Of all files, once such a one has been added or has replaced the one of its name."""
        return self._bytes - (self._files[name].size if name in self._files else 0) + size

    def refusal(self, name: str, size: int) -> str | None:
        """Why such a file cannot be added, or replace the one of its name, if that is so."""
        if fault := name_fault(name):
            return fault
        if size > MAX_FILE_BYTES:
            return f"it is over the limit of {MAX_FILE_BYTES / 1e9:g} GB for a file"
        if self.bytes_with(name, size) > MAX_TOTAL_BYTES:
            return f"the run's files would be over their limit of {MAX_TOTAL_BYTES / 1e9:g} GB"
        if name in self._files:
            return None
        if len(self) >= MAX_FILES:
            return f"the run has reached its limit of {MAX_FILES:,} files"
        folded = _folded(name)
        if self._folders[folded]:
            return "its name clashes with that of a folder"
        for taken in (folded, *_parents(folded)):
            if taken in self._spellings:
                return f"its name clashes with {self._spellings[taken]} on Windows and macOS"
        return None

    def add(self, file: ReturnedFile) -> None:
        self.discard(file.name)
        folded = _folded(file.name)
        self._files[file.name], self._spellings[folded] = file, file.name
        self._folders.update(_parents(folded))
        self._bytes += file.size

    def discard(self, name: str) -> None:
        if file := self._files.pop(name, None):
            folded = _folded(name)
            self._spellings.pop(folded, None)
            self._folders.subtract(_parents(folded))
            self._bytes -= file.size


def _folded(name: str) -> str:
    """Alike for two names that a Mac or a Windows machine takes for one."""
    return unicodedata.normalize("NFD", name).upper().casefold()


def _parents(name: str) -> list[str]:
    return [name[:index] for index, character in enumerate(name) if character == "/"]
