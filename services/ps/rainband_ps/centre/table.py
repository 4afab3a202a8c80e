"""One shard's rows of the sparse embedding tables. Every operation costs by the rows it touches."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rainband.errors import SpecError
from rainband.job.blueprint import TensorSpec
from rainband.tensors.flat import DTYPES
from rainband.tensors.layout import Piece, rows_of
from rainband.tensors.rows import decode_rows
from rainband.v1.shard_pb2 import Commit
from rainband_ps.summing.inbox import Staged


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


class RowGradients:
    """The tables' share of a round's pushes."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        self._pushes: dict[int, tuple[dict[int, tuple[Tensor, Tensor]], float]] = {}
        self._sums: dict[int, Tensor] | None = None

    def read(self, staged: Staged) -> dict[int, tuple[Tensor, Tensor]]:
        """By table, the rows and their gradients. Raises SpecError if they do not fit."""
        found = decode_rows(staged.blob, [table.weights for table in self._tables])
        return {n: (self._tables[n].rows(ids), values) for n, (ids, values) in found.items()}

    def add(self, accept: Commit.Accept, staged: Staged, weight: float) -> None:
        if self._tables and weight > 0:
            self._pushes[accept.first_batch] = self.read(staged), weight

    def means(self) -> dict[int, Tensor]:
        """By table, a sparse tensor. It has no rows where only other shards' were touched."""
        if self._sums is None:
            pushes = [self._pushes[batch] for batch in sorted(self._pushes)]
            total, self._sums = sum(weight for _, weight in pushes), {}
            for number in {number for touched, _ in pushes for number in touched}:
                terms = [(*t[number], weight / total) for t, weight in pushes if number in t]
                rows, places = torch.cat([rows for rows, _, _ in terms]).unique(return_inverse=True)
                weights = self._tables[number].weights
                sums = weights.new_zeros(len(rows), weights.shape[1])
                sums.index_add_(
                    0, places, torch.cat([values * share for _, values, share in terms])
                )
                self._sums[number] = torch.sparse_coo_tensor(
                    rows[None], sums, weights.shape, check_invariants=False, is_coalesced=True
                )
        return self._sums

    def squares(self) -> list[Tensor]:
        """Of each row's norm."""
        norms = (torch.linalg.vector_norm(mean.values(), dim=1) for mean in self.means().values())
        return [norm.double().square() for norm in norms]

    def clear(self) -> None:
        self._pushes, self._sums = {}, None
