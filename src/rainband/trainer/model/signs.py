"""Cheap signs that a tensor may have changed.

PyTorch counts every change in place in `_version`, except those made through `.data`. So in a
trainer, `.data` first tells whoever listens. Only NumPy, compiled code and the like get past both.
"""

import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rainband.tensors.flat import bytes_of

SMALL_BYTES = 1 << 16
RESIDUE = 1e-6
"""What adding to a weight and taking that away again may leave."""
_ROW, _ROWS_AT_ONCE = 1024, 1024

_DATA: Any = torch._C.TensorBase.data
_listeners: dict[int, list[Callable[[], object]]] = {}


def listen(tensor: Tensor, callback: Callable[[], object]) -> None:
    """It is called before each use of the tensor's `.data`. The caller keeps the tensor alive."""
    torch.Tensor.data = _TELLING  # type: ignore[assignment]
    _listeners.setdefault(id(tensor), []).append(callback)


def stop_listening(tensor: Tensor) -> None:
    _listeners.pop(id(tensor), None)


def data_of(tensor: Tensor) -> Tensor:
    """`.data`, unheard."""
    data: Tensor = _DATA.__get__(tensor)
    return data


def set_data(tensor: Tensor, data: Tensor) -> None:
    _DATA.__set__(tensor, data)


def digest(tensor: Tensor) -> int:
    """A checksum. A large tensor is summed by rows and columns first, on its own device."""
    raw = data_of(tensor).reshape(-1).contiguous().view(torch.uint8)
    if len(raw) > SMALL_BYTES:
        whole = len(raw) // (4 * _ROW) * 4 * _ROW
        words = (raw.clone() if raw.storage_offset() % 4 else raw)[:whole].view(torch.int32)
        blocks = (block.long() for block in words.view(-1, _ROW).split(_ROWS_AT_ONCE))
        sums = [block.sum(axis).view(torch.uint8) for block in blocks for axis in (0, 1)]
        raw = torch.cat([*sums, raw[whole:]])
    # Of a copy, since memory that NumPy has seen can never be resized.
    return zlib.crc32(bytes_of(raw.clone()), zlib.crc32(f"{tensor.dtype}{tensor.shape}".encode()))


def _tell(tensor: Tensor) -> Tensor:
    for listener in _listeners.get(id(tensor), ()):
        listener()
    return tensor


_TELLING = property(lambda own: data_of(_tell(own)), lambda own, data: set_data(_tell(own), data))
