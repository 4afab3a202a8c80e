"""A dataset in many files, which together need not fit in memory."""

import glob
import os
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from rainband.data import formats
from rainband.data.formats import Column, Key
from rainband.errors import DataError, ModelError

PathLike = str | os.PathLike[str]


class Files(Dataset[Any]):
    """Each file holds arrays with a row for each sample, under the same names.

    `source` is a glob pattern, whose matches are taken in the order of their names, or a list of
    paths. A sample is a tuple of its rows of `keys`, in that order; without `keys` it is a dict of
    them all, or a tuple if the files hold tuples.

    Shuffling deals the files into groups of `window`, and mixes the samples within each group.
    At most two groups are in memory.
    """

    def __init__(
        self,
        source: PathLike | Iterable[PathLike],
        keys: Sequence[Key] | None = None,
        window: int = 4,
    ) -> None:
        if window < 1:
            raise ModelError(f"Files: window is {window}; it must be 1 or more")
        self.window = window
        self.paths = _find(source)
        first = formats.describe(self.paths[0])
        # A value without rows, such as a version number, is no part of any sample.
        found = [key for key, column in first.items() if column.shape]
        self._keys: list[Key] = (
            found if keys is None else [keys] if isinstance(keys, str) else [*keys]
        )
        self._as_dict = keys is None and all(isinstance(key, str) for key in self._keys)
        if not self._keys:
            raise DataError(f"{self.paths[0]} holds no arrays of numbers")
        counts = [self._count(path, formats.describe(path), first) for path in self.paths]
        self._starts = np.cumsum([0, *counts])
        self._open: OrderedDict[int, list[Tensor]] = OrderedDict()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= index < len(self):
            raise IndexError(f"sample {index} of {len(self)}")
        return self.__getitems__([index % len(self)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        numbers = np.searchsorted(self._starts, indices, side="right") - 1
        samples: list[Any] = [None] * len(indices)
        for place in np.argsort(numbers, kind="stable"):  # so that no file is read twice
            row = int(indices[place] - self._starts[numbers[place]])
            # Copies, since a view would keep its whole file in memory.
            values = [column[row].clone() for column in self._file(int(numbers[place]))]
            samples[place] = (
                dict(zip(self._keys, values, strict=True)) if self._as_dict else (*values,)
            )
        return samples

    def shuffled(self, seed: int) -> "Order":
        return Order(self._starts, self.window, seed)

    def _file(self, number: int) -> list[Tensor]:
        if number not in self._open:
            if len(self._open) >= 2 * self.window:
                self._open.popitem(last=False)
            columns = formats.load(self.paths[number], self._keys)
            if any(len(c) != self._starts[number + 1] - self._starts[number] for c in columns):
                raise DataError(f"{self.paths[number]} has changed since the run began")
            self._open[number] = columns
        self._open.move_to_end(number)
        return self._open[number]

    def _count(self, path: Path, columns: dict[Key, Column], first: dict[Key, Column]) -> int:
        for key in self._keys:
            if key not in columns or not columns[key].shape:
                has = ", ".join(repr(name) for name, column in columns.items() if column.shape)
                raise DataError(f"{path} has no array {key!r}; it has {has or 'none'}")
            own, usual = (f"{c.dtype} {list(c.shape[1:])}" for c in (columns[key], first[key]))
            if own != usual:
                raise DataError(
                    f"in {path} a sample of {key!r} is {own}, but in {self.paths[0]} it is {usual}"
                )
        lengths = {key: columns[key].shape[0] for key in self._keys}
        if len(set(lengths.values())) > 1:
            raise DataError(f"the arrays of {path} have different numbers of rows: {lengths}")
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

    def _mix(self, number: int) -> NDArray[np.int64]:
        if number in self._mixed:
            return self._mixed[number]
        ranges = [np.arange(self._starts[n], self._starts[n + 1]) for n in self._groups[number]]
        return np.random.RandomState([self._seed, number]).permutation(np.concatenate(ranges))


def _find(source: PathLike | Iterable[PathLike]) -> list[Path]:
    if isinstance(source, str | os.PathLike):
        pattern = Path(source).expanduser()
        names = [str(pattern)] if pattern.is_file() else glob.glob(str(pattern), recursive=True)  # noqa: PTH207
        paths = sorted(map(Path, names))
        if not paths:
            raise DataError(f"no file matches {source} on this worker, in {Path.cwd()}")
    elif not (paths := [Path(path).expanduser() for path in source]):
        raise ModelError("Files was given an empty list")
    for path in paths:
        if path.suffix.lower() not in formats.SUFFIXES:
            raise ModelError(f"{path} is none of {', '.join(formats.SUFFIXES)}; narrow the pattern")
    return paths
