"""Reads one file of samples: `.npz`, `.safetensors` or `.pt`, never running code from it."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from rainband.errors import DataError
from rainband.tensors.flat import DTYPES

SUFFIXES = (".npz", ".safetensors", ".pt", ".pth")
Key = str | int
"""An array's name; or its position, in a `.pt` file that holds a tuple."""


class Column(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


def describe(path: Path) -> dict[Key, Column]:
    """Without reading the data, where the format allows that."""
    with _reading(path):
        if path.suffix.lower() == ".npz":
            return dict(_npz_columns(path))
        if path.suffix.lower() == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                parts = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
                return {
                    k: Column(DTYPES[p.get_dtype()], (*p.get_shape(),)) for k, p in parts.items()
                }
        tensors = _load_pt(path, mmap=zipfile.is_zipfile(path))
        return {key: Column(tensor.dtype, (*tensor.shape,)) for key, tensor in tensors.items()}


def load(path: Path, keys: list[Key]) -> list[Tensor]:
    with _reading(path):
        if path.suffix.lower() == ".npz":
            with np.load(path, allow_pickle=False) as arrays:
                return [_from_numpy(arrays[str(key)]) for key in keys]
        if path.suffix.lower() == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                return [file.get_tensor(str(key)) for key in keys]
        tensors = _load_pt(path, mmap=False)
        return [tensors[key] for key in keys]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (DataError, MemoryError):
        raise
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:  # each reader has many kinds of its own
        reason = str(error).partition("\n")[0][:200]
        raise DataError(f"{path} is not a whole {path.suffix} file of arrays: {reason}") from None


def _npz_columns(path: Path) -> Iterator[tuple[Key, Column]]:
    readers = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                shape, _, dtype = readers[np.lib.format.read_magic(member)[0]](member)
            key = name.removesuffix(".npy")
            if dtype.kind in "biufc":
                yield key, Column(_from_numpy(np.empty(0, dtype)).dtype, shape)


def _from_numpy(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))


def _load_pt(path: Path, mmap: bool) -> dict[Key, Tensor]:
    content = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    if isinstance(content, Tensor):
        content = [content]
    if not isinstance(content, Mapping | list | tuple):
        raise DataError(f"{path} holds a {type(content).__name__}, not a dict or tuple of tensors")
    items = content.items() if isinstance(content, Mapping) else enumerate(content)
    return {key: value for key, value in items if isinstance(value, Tensor)}
