"""Files of arrays: `.npz`, `.safetensors` and `.pt`."""

import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import torch
from torch import Tensor

from rainband.data.file import File
from rainband.data.formats.columns import Column, Key, from_numpy
from rainband.errors import DataError
from rainband.tensors.flat import DTYPES

_Headers = Iterator[tuple[Key, torch.dtype, Sequence[int]]]
_LONGEST_HEADER = 100_000_000
"""As in safetensors' own reader, which takes only a path."""


def describe(file: File, suffix: str, stream: IO[bytes]) -> dict[Key, Column]:
    read = {".npz": _npz_headers, ".safetensors": _safetensors_headers}.get(suffix, _pt_headers)
    # A value without rows, such as a version number, is no part of any sample.
    return {
        key: Column(f"{dtype} {list(shape[1:])}", shape[0])
        for key, dtype, shape in read(file, stream)
        if shape
    }


def load(file: File, suffix: str, path: Path, keys: list[Key]) -> list[Tensor]:
    if suffix == ".npz":
        with np.load(path, allow_pickle=False) as arrays:
            return [from_numpy(arrays[str(key)]) for key in keys]
    if suffix == ".safetensors":
        with safetensors.safe_open(path, "pt") as opened:
            return [opened.get_tensor(str(key)) for key in keys]
    tensors = _tensors(file, torch.load(path, map_location="cpu", weights_only=True))
    return [tensors[key] for key in keys]


def _npz_headers(_: File, stream: IO[bytes]) -> _Headers:
    readers = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}
    with zipfile.ZipFile(stream) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                shape, _order, dtype = readers[np.lib.format.read_magic(member)[0]](member)
            if dtype.kind in "biufc":
                yield name.removesuffix(".npy"), from_numpy(np.empty(0, dtype)).dtype, shape


def _safetensors_headers(file: File, stream: IO[bytes]) -> _Headers:
    length = int.from_bytes(stream.read(8), "little")
    if length > min(file.size - 8, _LONGEST_HEADER):
        raise ValueError("it does not begin with a header")
    header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    size = 8 + length + max((entry["data_offsets"][1] for entry in header.values()), default=0)
    if size != file.size:
        raise ValueError(f"it has {file.size:,} bytes, and its header says {size:,}")
    for key in sorted(header):
        yield key, DTYPES[header[key]["dtype"]], header[key]["shape"]


def _pt_headers(file: File, stream: IO[bytes]) -> _Headers:
    if isinstance(path := file.place, Path):
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    else:
        content = torch.load(stream, "meta", weights_only=True)
    for key, tensor in _tensors(file, content).items():
        yield key, tensor.dtype, tensor.shape


def _tensors(file: File, content: Any) -> dict[Key, Tensor]:
    if isinstance(content, Tensor):
        content = [content]
    if not isinstance(content, Mapping | list | tuple):
        raise DataError(f"{file} holds a {type(content).__name__}, not a dict or tuple of tensors")
    items = content.items() if isinstance(content, Mapping) else enumerate(content)
    return {key: value for key, value in items if isinstance(value, Tensor)}
