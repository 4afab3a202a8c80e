"""One shard's rows of a sparse embedding table. Every operation costs by the rows it touches."""

import numpy as np
import torch
from torch import Tensor

from rainband.errors import SpecError
from rainband.tensors.flat import DTYPES
from rainband.tensors.layout import Piece, rows_of
from rainband.v1.run_pb2 import TensorSpec


class _Undo:
    """The rows that have changed since a snapshot, as they were then."""

    def __init__(self, weights: Tensor) -> None:
        # NumPy's zeros cost nothing until they are touched.
        self._slots = torch.from_numpy(np.zeros(len(weights), dtype=np.int64))
        self._saved = weights.new_empty((1, *weights.shape[1:]))  # slot 0 means unchanged
        self._used = 1

    def save(self, weights: Tensor, rows: Tensor) -> None:
        new = rows[self._slots[rows] == 0]
        end = self._used + len(new)
        if end > len(self._saved):
            self._saved = torch.cat([self._saved, self._saved.new_empty((end, *weights.shape[1:]))])
        self._saved[self._used : end] = weights[new]
        self._slots[new] = torch.arange(self._used, end)
        self._used = end

    def restore(self, values: Tensor, rows: Tensor) -> Tensor:
        slots = self._slots[rows]
        changed = slots > 0
        values[changed] = self._saved[slots[changed]]
        return values


class Table:
    """`ids` number the whole table's rows; `rows` count from this shard's first."""

    def __init__(self, spec: TensorSpec, index: int, shard: int, shards: int) -> None:
        self.name = spec.name
        self._ids = rows_of(spec, shard, shards)
        width = spec.shape[1]
        self.weights = torch.zeros(len(self._ids), width, dtype=DTYPES[spec.dtype])
        self.piece = Piece(index, spec.name, self._ids.start * width, self.weights.numel(), 0, 0)
        self._undo: dict[int, _Undo] = {}

    def rows(self, ids: Tensor) -> Tensor:
        rows = ids - self._ids.start
        if len(rows) and not 0 <= int(rows.min()) <= int(rows.max()) < len(self._ids):
            raise SpecError(f"this shard does not hold all of those rows of {self.name}")
        return rows

    def read(self, rows: Tensor, snapshot: int | None = None) -> Tensor | None:
        """None if the snapshot has been forgotten."""
        values = self.weights.index_select(0, rows)
        if snapshot is None:
            return values
        return self._undo[snapshot].restore(values, rows) if snapshot in self._undo else None

    def before_change(self, rows: Tensor) -> None:
        for undo in self._undo.values():
            undo.save(self.weights, rows)

    def snapshot(self, snapshot: int) -> None:
        self._undo[snapshot] = _Undo(self.weights)

    def copy_at(self, snapshot: int) -> Tensor:
        rows = torch.arange(len(self.weights))
        return self._undo[snapshot].restore(self.weights.clone(), rows)

    def forget(self, snapshot: int) -> None:
        del self._undo[snapshot]
