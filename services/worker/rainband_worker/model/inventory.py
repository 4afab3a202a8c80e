"""Sorts a model's tensors into those that are trained, its buffers, and the frozen rest."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rainband.errors import ModelError
from rainband.job.blueprint import Blueprint, OptimizerSpec, ParameterGroup, TensorSpec
from rainband.job.plan import Plan
from rainband.tensors import wire
from rainband.tensors.flat import DTYPE_NAMES, bytes_of
from rainband_worker.model.solver import Solver

_TRAINABLE_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class Inventory:
    """Each tensor stands once, under the first of its names in the state dict."""

    def __init__(self, model: nn.Module, solver: Solver, by_rows: bool) -> None:
        """With `by_rows`, sparse tables stand apart from the other trained parameters."""
        self.tables: dict[str, nn.Parameter] = {}
        self.parameters: dict[str, nn.Parameter] = {}
        self.buffers: dict[str, Tensor] = {}
        self.frozen: dict[str, Tensor] = {}
        self.aliases: dict[str, str] = {}
        optimized = {id(p) for group in solver.groups for p in group["params"] if p.requires_grad}
        buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
        names: dict[int, str] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if not isinstance(tensor, Tensor):
                continue
            if tensor.dtype not in DTYPE_NAMES or tensor.layout != torch.strided:
                raise ModelError(f"{name} is a {tensor.type()}, which safetensors cannot store")
            if names.setdefault(id(tensor), name) != name:
                self.aliases[name] = names[id(tensor)]
            elif id(tensor) in optimized and isinstance(tensor, nn.Parameter):
                is_table = by_rows and id(tensor) in solver.tables
                (self.tables if is_table else self.parameters)[name] = tensor
            else:
                (self.buffers if name in buffers else self.frozen)[name] = tensor
        listed = {id(p) for group in solver.groups for p in group["params"]}
        self.dormant = {
            name: tensor for name, tensor in self.frozen.items() if id(tensor) in listed
        }
        """Frozen, though an optimizer has them."""
        if len(self.parameters) + len(self.tables) != len(optimized) or not optimized:
            raise ModelError("the optimizer must train the model's own parameters, and only those")
        self._check_parameters()

    def blueprint(self, plan: Plan, solver: Solver, winds_up: bool) -> Blueprint:
        trained = self.parameters | self.tables
        numbers = {id(parameter): index for index, parameter in enumerate(trained.values())}
        values = iter(solver.base_values)

        def group_of(group: dict[str, Any]) -> ParameterGroup:
            own = tuple(numbers[id(p)] for p in group["params"] if id(p) in numbers)
            return ParameterGroup(own, json.dumps(next(values)))

        return Blueprint(
            parameters=_describe(self.parameters),
            buffers=_describe(self.buffers),
            tables=_describe(self.tables),
            optimizers=tuple(
                OptimizerSpec(
                    type(optimizer).__name__, tuple(map(group_of, optimizer.param_groups))
                )
                for optimizer in solver.optimizers
            ),
            train_samples=plan.train_samples,
            eval_samples=plan.eval_samples,
            frozen_checksum=self._frozen_checksum(),
            aliases=self.aliases,
            own_optimizer=solver.own_optimizer,
            own_scheduler=solver.own_scheduler,
            winds_up=winds_up,
        )

    def origin(self) -> dict[str, Tensor]:
        """The run's first checkpoint, with the tensors that no later one repeats."""
        return {
            **{
                f"{wire.WEIGHTS}/{k}": v.detach().reshape(-1)
                for k, v in (self.parameters | self.tables).items()
            },
            **{f"{wire.BUFFERS}/{k}": v.detach().reshape(-1) for k, v in self.buffers.items()},
            **{f"{wire.FROZEN}/{k}": v.detach() for k, v in self.frozen.items()},
        }

    def _frozen_checksum(self) -> int:
        checksum = 0
        for tensor in self.frozen.values():
            checksum = zlib.crc32(bytes_of(tensor), checksum)
        return checksum

    def _check_parameters(self) -> None:
        owners: dict[int, str] = {}
        for name, parameter in self.parameters.items():
            if parameter.dtype not in _TRAINABLE_DTYPES:
                raise ModelError(f"{name} has dtype {parameter.dtype}, which cannot be trained")
            if parameter.numel() and owners.setdefault(parameter.data_ptr(), name) != name:
                raise ModelError(
                    f"{name} and {owners[parameter.data_ptr()]} are two parameters on one memory; "
                    "tie them with `a.weight = b.weight`, not through `.data`"
                )


def _describe(tensors: Mapping[str, Tensor]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(k, DTYPE_NAMES[v.dtype], tuple(v.shape)) for k, v in tensors.items())


def difference(own: Blueprint, run: Blueprint) -> str | None:
    """How this worker's model or data differs from the founder's, if it does."""
    for data in ("train", "eval"):
        here, there = (getattr(blueprint, f"{data}_samples") for blueprint in (own, run))
        if here != there:
            return f"{data}_data has {here:,} samples here, and had {there:,} when the run began"
    if (own.parameters, own.tables, own.buffers) != (run.parameters, run.tables, run.buffers):
        return "build_model gave other tensors here than when the run began"
    return None
