"""Tar shards in WebDataset's layout: `cat.jpg` and `cat.cls` are the sample `cat`."""

import gzip
import io
import os
import posixpath
import tarfile
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from rainband.data.file import File
from rainband.data.formats.columns import Key, Rows
from rainband.data.formats.members import Member
from rainband.errors import DataError

NAME = "__key__"
"""The key that gives a sample's name."""

_Samples = dict[str, dict[str, tuple[int, int]]]
"""The size and offset of each member, by the sample's name and then by extension."""


def scan(file: File, path: Path, keys: Sequence[Key] | None) -> tuple[int, list[Key]]:
    """Without `keys`, they are the extensions that most of the samples have."""
    with _open(path) as stream:
        samples = _index(file, stream)
    if keys is None:
        usual = Counter(tuple(sorted(members)) for members in samples.values()).most_common(1)
        keys = usual[0][0] if usual else ()
    for key in set(keys) - {NAME}:
        _choose(file, samples, key)
    return len(samples), [*keys]


def load(file: File, path: Path, keys: list[Key]) -> list[Rows]:
    """A plain shard stays on the disk. A compressed one has to be unpacked, into memory."""
    with _open(path) as stream:
        if isinstance(stream, gzip.GzipFile):
            data = stream.read()
            samples = _index(file, io.BytesIO(data))
            read: Callable[[int, int], bytes] = partial(_slice, data)
        else:
            samples, descriptor = _index(file, stream), os.dup(stream.fileno())
            read = partial(os.pread, descriptor)  # with no position for forked readers to share
            weakref.finalize(read, os.close, descriptor)
    names = list(samples)
    return [names if key == NAME else _Members(file, samples, names, key, read) for key in keys]


class _Members:
    def __init__(
        self,
        file: File,
        samples: _Samples,
        names: list[str],
        key: Key,
        read: Callable[[int, int], bytes],
    ) -> None:
        self._file, self._names, self._read = file, names, read
        self._extensions = _choose(file, samples, key)
        self._spans = np.array(
            [samples[n][e] for n, e in zip(names, self._extensions, strict=True)]
        )

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, row: int) -> Member:
        name = f"{self._names[row]}.{self._extensions[row]}"
        return Member(self._file, name, self._read(*self._spans[row].tolist()))


def _slice(data: bytes, size: int, offset: int) -> bytes:
    return data[offset : offset + size]


def _open(path: Path) -> io.BufferedIOBase:
    """By its contents, since a download may have been unpacked and have kept its name."""
    with path.open("rb") as stream:
        is_packed = stream.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_packed else path.open("rb")


def _index(file: File, stream: io.BufferedIOBase) -> _Samples:
    """Samples are in the order of their first members. The others may be anywhere."""
    samples: _Samples = {}
    spans: dict[str, tuple[int, int]] = {}
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive:
            name = posixpath.normpath(member.name)
            if member.isreg() and not member.issparse():
                spans[name] = member.size, member.offset_data
            elif member.islnk() and (target := posixpath.normpath(member.linkname)) in spans:
                spans[name] = spans[target]
            stem, _, extension = (base := posixpath.basename(name)).partition(".")
            if member.isdir() or not stem or not extension:  # as `._cat.jpg` and `LICENSE` are
                continue
            if name not in spans:
                raise DataError(
                    f"in {file}, {name} is a link or a special file; make the shard with "
                    "tar --dereference, and without --sparse"
                )
            members = samples.setdefault(name.removesuffix(base) + stem, {})
            if extension.lower() in members:
                raise DataError(f"{file} holds {name} twice; give each sample a name of its own")
            members[extension.lower()] = spans[name]
        # tarfile takes a header that is missing or damaged for the end.
        is_ended = stream.tell() == archive.offset + tarfile.BLOCKSIZE
    if not is_ended or any(rest.strip(b"\0") for rest in iter(partial(stream.read, 1 << 20), b"")):
        raise ValueError(
            f"it is cut short, damaged or joined to another at byte {archive.offset:,}"
        )
    return samples


def _choose(file: File, samples: _Samples, key: Key) -> list[str]:
    """Each sample's extension for a key, which may offer several, as `jpg;png` does."""
    offered, chosen = [each.lstrip(".") for each in str(key).lower().split(";")], []
    for name, members in samples.items():
        if not (extension := next(filter(members.__contains__, offered), None)):
            has = ", ".join(map(repr, members))
            raise DataError(f"in {file} the sample {name} has no {key!r}; it has {has}")
        chosen.append(extension)
    return chosen
