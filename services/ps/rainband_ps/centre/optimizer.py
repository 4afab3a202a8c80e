"""The run's own PyTorch optimizers, on one shard's slice of each parameter."""

import json
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rainband.errors import SpecError
from rainband.job.blueprint import OptimizerSpec
from rainband.tensors.flat import Vector
from rainband.tensors.optimizers import ELEMENT_WISE, LOCAL_KEYS, GroupValues, make_optimizer
from rainband_ps.centre.table import Table
from rainband_ps.centre.weights import Tensors

_PLANE = "optimizer."


class ShardOptimizer:
    def __init__(
        self, master: Vector, tables: Sequence[Table], specs: Sequence[OptimizerSpec]
    ) -> None:
        self._master, self._tables = master, tables
        views = dict(zip((p.index for p in master.span.pieces), master.pieces, strict=True))
        sparse = {table.piece.index: table.weights for table in tables}
        views |= sparse
        self._optimizers = []
        for spec in specs:
            if spec.name not in ELEMENT_WISE:
                raise SpecError(f"the optimizer {spec.name} cannot run on parameter servers")
            groups = [
                ([views[i] for i in group.parameters if i in views], json.loads(group.values_json))
                for group in spec.groups
            ]
            has_table = any(i in sparse for group in spec.groups for i in group.parameters)
            self._optimizers.append(make_optimizer(spec.name, groups, has_table))
        self._groups = [group for each in self._optimizers for group in each.param_groups]
        self._parsed: tuple[str, list[GroupValues]] | None = None

    def parse(self, groups_json: str) -> list[GroupValues]:
        """Raises SpecError unless every value can stand in for the one that it replaces."""
        if self._parsed is None or self._parsed[0] != groups_json:
            try:
                groups = json.loads(groups_json)
                fits = all(
                    key not in LOCAL_KEYS and (key not in own or _fits(value, own[key]))
                    for own, values in zip(self._groups, groups, strict=True)
                    for key, value in values.items()
                )
            except (AttributeError, OverflowError, RecursionError, TypeError, ValueError):
                fits = False
            if not fits:
                raise SpecError("the push's group values do not fit the run's optimizer")
            self._parsed = groups_json, groups
        return self._parsed[1]

    def step(
        self, gradient: Vector, mask: bytes, rows: Mapping[int, Tensor], groups_json: str
    ) -> None:
        """A parameter that the mask leaves out gets no decay and no momentum, as in PyTorch."""
        for group, values in zip(self._groups, self.parse(groups_json), strict=True):
            group.update(values)
        master = self._master
        for piece, view, grad in zip(
            master.span.pieces, master.pieces, gradient.pieces, strict=True
        ):
            view.grad = grad if not mask or mask[piece.index] else None
        for number, table in enumerate(self._tables):
            table.weights.grad = rows.get(number)
            if number in rows:
                table.before_change(rows[number].indices()[0])
        for optimizer in self._optimizers:
            optimizer.step()

    def state(self) -> Tensors:
        names = self._names()
        return {
            f"{_PLANE}{key}/{names[view]}": _stored(value)
            for optimizer in self._optimizers
            for view, state in optimizer.state.items()
            for key, value in state.items()
            if isinstance(value, Tensor | int)
        }

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        names = self._names()
        owners = {
            names[view]: (optimizer, view)
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            for view in group["params"]
        }
        for full_name, value in tensors.items():
            plane, _, name = full_name.partition("/")
            if plane.startswith(_PLANE):
                optimizer, view = owners[name]
                loaded: Tensor | int = value.view_as(view) if value.dim() else value
                if not value.is_floating_point():  # SparseAdam counts its steps in an int
                    loaded = int(value)
                optimizer.state[view][plane.removeprefix(_PLANE)] = loaded

    def _names(self) -> dict[Tensor, str]:
        pieces = zip(self._master.pieces, self._master.span.pieces, strict=True)
        names = {view: piece.name for view, piece in pieces}
        return names | {table.weights: table.name for table in self._tables}


def _stored(value: Tensor | int) -> Tensor:
    tensor = torch.as_tensor(value)
    return tensor.view(-1) if tensor.dim() else tensor


def _fits(value: object, own: object) -> bool:
    if isinstance(own, list | tuple):
        return isinstance(value, list) and len(value) == len(own) and all(map(_fits, value, own))
    if isinstance(own, int | float):
        return isinstance(value, int | float) and (math.isfinite(value) or not math.isfinite(own))
    return type(value) is type(own)
