"""A dataset in many files, which together need not fit in memory, or on this machine's disk."""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from rainband.data import cache, listing, remote
from rainband.data.counts import count_shards
from rainband.data.fetcher import Fetcher
from rainband.data.file import File
from rainband.data.formats import kinds
from rainband.data.formats.columns import Column, Key, Rows
from rainband.data.formats.members import Member
from rainband.data.listing import PathLike
from rainband.errors import DataError, ModelError


class Files(Dataset[Any]):
    """Files of arrays or Parquet, with a row for each sample, or tar shards as WebDataset's are.

    `source` is a path or a URL with wildcards or braces, whose matches are taken in the order of
    their names, or a list of those. A sample is a tuple of its values of `keys`, in that order;
    without `keys` it is a dict of them all, or a tuple if the files hold tuples. `decode` has a
    function for any key, which gets the row or the tar member's bytes, and gives the value.

    Shuffling deals the files into groups of `window`, and mixes the samples within each group.
    At most two groups are in memory. Remote files are read from a cache of `cache_gb` on disk.

    `counts` saves reading tar shards at the start. It is the number of samples in every shard but
    the last, or a list with each shard's.
    """

    def __init__(
        self,
        source: PathLike | Iterable[PathLike],
        keys: Sequence[Key] | None = None,
        window: int = 4,
        *,
        decode: Mapping[Any, Callable[[Any], Any]] | None = None,
        counts: int | Sequence[int] | None = None,
        cache_gb: float = 50,
    ) -> None:
        if window < 1:
            raise ModelError(f"Files: window is {window}; it must be 1 or more")
        if not 0 < cache_gb < float("inf"):
            raise ModelError(f"Files: cache_gb is {cache_gb}; it must be a number above 0")
        self.window = window
        self._limit = int(cache_gb * 1e9)
        self._files = listing.find(source)
        self.paths = [file.place for file in self._files]
        self.is_remote = any(file.is_remote for file in self._files)
        self._open: OrderedDict[int, tuple[Sequence[Rows], cache.Copy | None]] = OrderedDict()
        self._fetcher: Fetcher | None = None
        self._keys: list[Key] = [] if keys is None else [keys] if isinstance(keys, str) else [*keys]
        if keys is not None and not self._keys:
            raise ModelError("Files: keys is empty; leave it out to get them all")
        sizes = self._count_shards(counts) if self._are_tars() else self._count_rows(counts)
        self._starts = np.cumsum([0, *sizes])
        self._as_dict = keys is None and all(isinstance(key, str) for key in self._keys)
        self._decode = dict(decode or {})
        for key in self._decode.keys() - self._keys:
            raise ModelError(f"Files: decode has {key!r}, which is none of the keys {self._keys}")

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= index < len(self):
            raise IndexError(f"sample {index} of {len(self)}")
        return self.__getitems__([index % len(self)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        numbers = np.searchsorted(self._starts, indices, side="right") - 1
        samples: list[Any] = [None] * len(indices)
        for number in np.unique(numbers).tolist():  # so that no file is read twice
            columns = self._columns(number)
            for place in np.flatnonzero(numbers == number).tolist():
                row = int(indices[place] - self._starts[number])
                values = map(self._value, self._keys, [column[row] for column in columns])
                samples[place] = (
                    dict(zip(self._keys, values, strict=True)) if self._as_dict else (*values,)
                )
        return samples

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": OrderedDict(), "_fetcher": None}

    def shuffled(self, seed: int) -> "Order":
        return Order(self._starts, self.window, seed)

    def files_from(self, index: int) -> Iterable[int]:
        """By their numbers: the one that holds this sample, and all that follow."""
        return range(self.files_of([index])[0], len(self._files))

    def files_of(self, indices: Sequence[int] | NDArray[np.int64]) -> list[int]:
        """By their numbers, in the order in which these samples first need them."""
        numbers = np.searchsorted(self._starts, indices, side="right") - 1
        return list(dict.fromkeys(numbers.tolist()))

    def fetch_ahead(self, upcoming: Iterable[int], files: int, samples: int = 0) -> None:
        """Starts on the first of `upcoming`: so many files, and more to make so many samples."""
        wanted: dict[File, None] = {}
        for number in upcoming:
            if count := self._count_of(number):
                wanted[self._files[number]] = None
                files, samples = files - 1, samples - count
            if files <= 0 and samples <= 0:
                break
        self._own_fetcher().want([file for file in wanted if file.is_remote])

    def _value(self, key: Key, stored: Any) -> Any:
        decode = self._decode.get(key)
        if isinstance(stored, Member):
            return decode(stored.data) if decode else stored.decoded()
        # A copy, since a view would keep its whole file in memory.
        value = stored.clone() if isinstance(stored, Tensor) else stored
        return decode(value) if decode else value

    def _columns(self, number: int) -> Sequence[Rows]:
        file = self._files[number]
        if not file.is_remote:  # every time, since an open one is still read from the disk
            remote.check(file)
        if number not in self._open:
            if len(self._open) >= 2 * self.window:
                self._open.popitem(last=False)
            path, copy = self._on_disk(file)
            columns = kinds.load(file, path, self._keys)
            if not copy:
                remote.check(file)
            if (found := len(columns[0])) != (count := self._count_of(number)):
                raise DataError(
                    f"{file} has {found:,} samples, and the run began with {count:,} for it; "
                    "correct counts, or the file beside the shards that gives their sizes"
                )
            self._open[number] = columns, copy
        self._open.move_to_end(number)
        return self._open[number][0]

    def _count_of(self, number: int) -> int:
        return int(self._starts[number + 1] - self._starts[number])

    def _on_disk(self, file: File) -> tuple[Path, cache.Copy | None]:
        """The path is good for as long as the copy is kept."""
        if isinstance(file.place, Path):
            return file.place, None
        copy = self._own_fetcher().copy_of(file)
        return copy.path, copy

    def _own_fetcher(self) -> Fetcher:
        """A forked process has none of its parent's threads, which may have held the lock."""
        if not self._fetcher or self._fetcher.pid != os.getpid():
            self._fetcher = Fetcher(self._limit)
        return self._fetcher

    def _are_tars(self) -> bool:
        examples = {kinds.is_tar(file): file for file in self._files}
        if len(examples) > 1:
            raise ModelError(
                f"{examples[True]} is a tar shard and {examples[False]} is not; narrow the pattern"
            )
        return True in examples

    def _count_shards(self, given: int | Sequence[int] | None) -> list[int]:
        def scan(file: File) -> tuple[int, list[Key]]:
            path, _copy = self._on_disk(file)
            return kinds.scan(file, path, self._keys or None)

        counts = count_shards(self._files, given, lambda file: scan(file)[0])
        if not any(counts):
            raise DataError(f"{self._files[0]} holds no samples, such as 1.jpg with 1.cls")
        self._keys = self._keys or scan(self._files[np.flatnonzero(counts)[0]])[1]
        return counts

    def _count_rows(self, given: object) -> list[int]:
        if given is not None:
            raise ModelError(f"Files: counts is for tar shards; {self._files[0]} tells its own")
        first = kinds.describe(self._files[0])
        self._keys = self._keys or list(first)
        if not self._keys:
            raise DataError(f"{self._files[0]} holds no arrays of numbers")
        each = remote.in_threads if self.is_remote else map
        return list(each(partial(self._rows_of, first), self._files))

    def _rows_of(self, first: dict[Key, Column], file: File) -> int:
        columns = kinds.describe(file)
        for key in self._keys:
            if key not in columns:
                has = ", ".join(map(repr, columns))
                raise DataError(f"{file} has no array {key!r}; it has {has or 'none'}")
            own, usual = columns[key].kind, first[key].kind
            if own and usual and own != usual:
                raise DataError(
                    f"in {file} a sample of {key!r} is {own}, but in {self._files[0]} it is {usual}"
                )
        lengths = {key: columns[key].rows for key in self._keys}
        if len(set(lengths.values())) > 1:
            raise DataError(f"the arrays of {file} have different numbers of rows: {lengths}")
        return lengths[self._keys[0]]


class Order:
    """One epoch's permutation of the samples, worked out a group of files at a time."""

    def __init__(self, starts: NDArray[np.int64], window: int, seed: int) -> None:
        self._starts, self._seed = starts, seed
        dealt = np.random.RandomState(seed).permutation(len(starts) - 1)
        self._groups = [dealt[at : at + window] for at in range(0, len(dealt), window)]
        sizes = np.diff(starts)
        self._bounds = np.cumsum([0, *(sizes[group].sum() for group in self._groups)])
        self._mixed: dict[int, NDArray[np.int64]] = {}

    def __getitem__(self, positions: slice) -> NDArray[np.int64]:
        start, stop = positions.start, positions.stop
        first, last = np.searchsorted(self._bounds, [start, stop - 1], side="right") - 1
        self._mixed = {n: self._mix(n) for n in range(first, last + 1)}
        shares = ((mixed, self._bounds[n]) for n, mixed in self._mixed.items())
        return np.concatenate([mixed[max(start - at, 0) : stop - at] for mixed, at in shares])

    def files_from(self, position: int) -> Iterator[int]:
        """By their numbers: those of the group that is being read there, and all that follow."""
        first = int(np.searchsorted(self._bounds, position, side="right")) - 1
        for number in range(first, len(self._groups)):
            yield from self._groups[number].tolist()

    def _mix(self, number: int) -> NDArray[np.int64]:
        if number in self._mixed:
            return self._mixed[number]
        ranges = [np.arange(self._starts[n], self._starts[n + 1]) for n in self._groups[number]]
        return np.random.RandomState([self._seed, number]).permutation(np.concatenate(ranges))
