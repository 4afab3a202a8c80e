"""Chooses a file's reader by its name, and names the file when that fails."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rainband.data import remote
from rainband.data.file import File
from rainband.data.formats import arrays, parquet, tar
from rainband.data.formats.columns import Column, Key, Rows
from rainband.errors import DataError, ModelError, RainbandError

_TARS = ".tar", ".tar.gz", ".tgz"
_SUFFIXES = ".npz", ".safetensors", ".pt", ".pth", ".parquet", *_TARS


def suffix_of(file: File) -> str:
    name = file.name.lower()
    if not (suffix := next(filter(name.endswith, _SUFFIXES), None)):
        raise ModelError(f"{file} is none of {', '.join(_SUFFIXES)}; narrow the pattern")
    return suffix


def is_tar(file: File) -> bool:
    return suffix_of(file) in _TARS


def describe(file: File) -> dict[Key, Column]:
    """Without reading the data, where the format allows that. A tar does not."""
    suffix = suffix_of(file)
    with _reading(file), remote.open_in_place(file) as stream:
        if suffix == ".parquet":
            return parquet.describe(file, stream)
        return arrays.describe(file, suffix, stream)


def scan(file: File, path: Path, keys: Sequence[Key] | None) -> tuple[int, list[Key]]:
    """A tar's number of samples, and its keys. `path` is the file, or a copy of it."""
    with _reading(file):
        return tar.scan(file, path, keys)


def load(file: File, path: Path, keys: list[Key]) -> Sequence[Rows]:
    suffix = suffix_of(file)
    with _reading(file):
        if suffix in _TARS:
            return tar.load(file, path, keys)
        if suffix == ".parquet":
            return parquet.load(path, keys)
        return arrays.load(file, suffix, path, keys)


@contextmanager
def _reading(file: File) -> Iterator[None]:
    try:
        yield
    except (RainbandError, MemoryError):
        raise
    except Exception as error:  # each reader has many kinds of its own
        if isinstance(error, OSError) and error.strerror:
            raise DataError(f"cannot read {file}: {error.strerror}") from None
        reason = str(error).partition("\n")[0][:200]
        contents = "samples" if is_tar(file) else "arrays"
        raise DataError(
            f"{file} is not a whole {suffix_of(file)} file of {contents}: {reason}"
        ) from None
