"""What every kind of file comes down to: columns, with a row for each sample."""

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

Key = str | int
"""A column's name; or its position, in a `.pt` file that holds a tuple."""


class Column(NamedTuple):
    kind: str | None
    """Of one row, in words. None where the file does not tell."""
    rows: int


class Rows(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, row: int, /) -> Any: ...


def from_numpy(array: np.ndarray) -> Tensor:
    native = array.dtype.newbyteorder("=")
    return torch.from_numpy(array.astype(native, copy=not array.flags.writeable))
