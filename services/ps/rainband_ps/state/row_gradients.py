"""The sparse tables' share of a round's pushes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rainband.tensors.rows import decode_rows
from rainband_ps.decide.commits import Accept
from rainband_ps.state.inbox import Staged
from rainband_ps.state.table import Table


class RowGradients:
    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        self._pushes: dict[int, tuple[dict[int, tuple[Tensor, Tensor]], float]] = {}
        self._sums: dict[int, Tensor] | None = None

    def read(self, staged: Staged) -> dict[int, tuple[Tensor, Tensor]]:
        """By table, the rows and their gradients. Raises SpecError if they do not fit."""
        found = decode_rows(staged.blob, [table.weights for table in self._tables])
        return {n: (self._tables[n].rows(ids), values) for n, (ids, values) in found.items()}

    def add(self, accept: Accept, staged: Staged, weight: float) -> None:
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
