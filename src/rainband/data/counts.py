"""How many samples each tar shard holds, which only reading all of it can tell for certain."""

import hashlib
import json
import sqlite3
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from rainband.data import remote
from rainband.data.cache import private_folder
from rainband.data.file import File
from rainband.errors import DataError, ModelError

_MOST_REMEMBERED = 1_000_000
_SLOW_BYTES = 10**10
_UNUSABLE = OSError, sqlite3.Error
"""A cache that cannot be read or written costs only time."""


def count_shards(
    files: Sequence[File], given: int | Sequence[int] | None, scan: Callable[[File], int]
) -> list[int]:
    """A count of 0 stands for none: a shard that is never read would never be verified."""
    counts = _checked(given, len(files))
    each = remote.in_threads if any(file.is_remote for file in files) else map
    index_of = cache(_index_of)

    def fill(find: Callable[[list[File]], Iterable[int]]) -> None:
        if unknown := [number for number, count in enumerate(counts) if not count]:
            for number, count in zip(unknown, find([files[n] for n in unknown]), strict=True):
                counts[number] = count

    def scan_all(unknown: list[File]) -> Iterator[int]:
        if (size := sum(file.size for file in unknown)) > _SLOW_BYTES:
            warnings.warn(
                f"Files is reading {size / 1e9:,.0f} GB of shards to count their samples; to start "
                "at once, give it counts, or put a sizes.json beside the shards",
                stacklevel=1,
            )
        for file, count in zip(unknown, each(scan, unknown), strict=True):
            _remember(file, count)
            yield count

    fill(_recall)
    fill(lambda unknown: (index_of(_folder_of(file)).get(file.name, 0) for file in unknown))
    fill(lambda unknown: each(_from_stats, unknown))
    fill(scan_all)
    return counts


def _checked(given: int | Sequence[int] | None, files: int) -> list[int]:
    if given is None:
        return [0] * files
    # The last shard holds what was left over.
    counts = [given] * (files - 1) + [0] if isinstance(given, int) else given
    is_list = isinstance(counts, Sized) and not isinstance(counts, str)
    if not is_list or not all(hasattr(n, "__index__") and n >= 0 for n in counts):
        raise ModelError(
            f"Files: counts is {given!r:.60}; it must be a number of samples, or a list of them"
        )
    if len(counts) != files:
        raise ModelError(f"Files: counts has {len(counts):,} numbers, for {files:,} shards")
    return [int(count) for count in counts]


def _folder_of(file: File) -> Path | str:
    place = file.place
    return place.parent if isinstance(place, Path) else place.partition("?")[0].rpartition("/")[0]


def _index_of(folder: Path | str) -> dict[str, int]:
    """From OpenCLIP's `sizes.json`, or timm's `_info.json`."""

    def of_sizes(sizes: Any) -> dict[str, int]:
        return {name: int(count) for name, count in sizes.items()}

    def of_info(info: Any) -> dict[str, int]:
        lists = ((split["filenames"], split["shard_lengths"]) for split in info["splits"].values())
        return of_sizes({name: n for pair in lists for name, n in zip(*pair, strict=True)})

    return _sidecar(folder, "sizes.json", of_sizes) or _sidecar(folder, "_info.json", of_info)


def _from_stats(file: File) -> int:
    """img2dataset writes `00000_stats.json` beside `00000.tar`."""
    name = f"{file.name.partition('.')[0]}_stats.json"
    found = _sidecar(_folder_of(file), name, lambda stats: {name: int(stats["successes"])})
    return found.get(name, 0)


def _sidecar(
    folder: Path | str, name: str, parse: Callable[[Any], dict[str, int]]
) -> dict[str, int]:
    """Empty if there is none, or if it is some other tool's file of that name."""
    with suppress(OSError, DataError, ValueError, LookupError, TypeError, AttributeError):
        if isinstance(folder, Path):
            text = (folder / name).read_bytes()
        else:
            text = remote.ask(f"{folder}/{name}", lambda store, path: store.cat_file(path))
        return {shard: count for shard, count in parse(json.loads(text)).items() if count > 0}
    return {}


def _recall(files: list[File]) -> list[int]:
    with suppress(*_UNUSABLE), _memory() as database:
        query = "SELECT samples FROM counts WHERE file = ?"
        return [(database.execute(query, [_key(file)]).fetchone() or [0])[0] for file in files]
    return [0] * len(files)


def _remember(file: File, count: int) -> None:
    with suppress(*_UNUSABLE), _memory() as database:
        row = database.execute("REPLACE INTO counts VALUES (?, ?)", [_key(file), count]).lastrowid
        database.execute("DELETE FROM counts WHERE rowid <= ? - ?", [row, _MOST_REMEMBERED])


def _key(file: File) -> bytes:
    return hashlib.sha256(file.identity).digest()


@contextmanager
def _memory() -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(private_folder() / "counts.db", isolation_level=None)) as database:
        database.execute("PRAGMA synchronous = OFF")
        database.execute("CREATE TABLE IF NOT EXISTS counts (file BLOB PRIMARY KEY, samples INT)")
        yield database
