"""Sorts a model's tensors into those that are trained, its statistics, and the rest."""

import json
import zlib
from collections.abc import Container, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from rainband.errors import ModelError
from rainband.job.blueprint import Blueprint, OptimizerSpec, ParameterGroup, TensorSpec
from rainband.job.plan import Plan
from rainband.tensors import wire
from rainband.tensors.flat import DTYPE_NAMES, bytes_of
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.code.refusal import refusal
from rainband.trainer.optim.solver import Solver

_TRAINABLE_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Inventory:
    """Each tensor stands once, under the first of its names in the state dict."""

    def __init__(
        self, model: nn.Module, solver: Solver, by_rows: bool, buffers: Container[str]
    ) -> None:
        """`buffers` are those to average. With `by_rows`, sparse tables stand apart."""
        self.tables: dict[str, nn.Parameter] = {}
        self.parameters: dict[str, nn.Parameter] = {}
        self.buffers: dict[str, Tensor] = {}
        self.frozen: dict[str, Tensor] = {}
        """All the rest, which may yet change."""
        self.aliases: dict[str, str] = {}
        optimized = {id(p) for group in solver.groups for p in group["params"] if p.requires_grad}
        names: dict[int, str] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if not isinstance(tensor, Tensor):
                continue
            check_storable(name, tensor)
            if names.setdefault(id(tensor), name) != name:
                self.aliases[name] = names[id(tensor)]
            elif id(tensor) in optimized and isinstance(tensor, nn.Parameter):
                is_table = by_rows and id(tensor) in solver.tables
                (self.tables if is_table else self.parameters)[name] = tensor
            else:
                (self.buffers if name in buffers else self.frozen)[name] = tensor
        self.empty_buffers = {
            f"{path}.{leaf}".lstrip(".")
            for path, module in model.named_modules()
            for leaf, buffer in module._buffers.items()
            if buffer is None
        }
        self.buffer_slots = {name: _slot(model, name) for name in self.buffers}
        """Modules may replace a buffer instead of changing it, so buffers are found by name."""
        listed = {id(p) for group in solver.groups for p in group["params"]}
        self.dormant = {
            name: tensor
            for name, tensor in self.frozen.items()
            if id(tensor) in listed
            or (isinstance(tensor, nn.Parameter) and not solver.own_optimizer)
        }
        """Frozen, though an optimizer has them, or would have in a plain loop."""
        self.unoptimized = [tensor for tensor in self.frozen.values() if tensor.requires_grad]
        """They get gradients, which only another optimizer can use."""
        if len(self.parameters) + len(self.tables) != len(optimized) or not optimized:
            raise ModelError("the optimizer must train the model's own parameters, and only those")
        self._check_parameters()

    def untrained_of(self, model: nn.Module) -> dict[str, Tensor]:
        """What stands for `frozen` now. Refuses a model whose other tensors are not the same."""
        state = model.state_dict(keep_vars=True)
        for alias, name in self.aliases.items():
            if state.pop(alias, None) is not state.get(name):
                raise _reshaped(f"{alias} is no longer tied to {name}")
        for name, parameter in (self.parameters | self.tables).items():
            if state.pop(name, None) is not parameter:
                raise _reshaped(f"the parameter {name} was removed or replaced")
        for name, slot in self.buffer_slots.items():
            if (buffer := state.pop(name, None)) is None:
                raise _reshaped(f"the buffer {name} was removed")
            if buffer is not getattr(*slot):
                self.buffer_slots[name] = _slot(model, name)
        if state.keys() == self.frozen.keys():
            return state
        for name in self.frozen.keys() - state.keys():
            raise _reshaped(f"{name} was removed")
        for name in state.keys() - self.frozen.keys():
            if isinstance(state[name], nn.Parameter):
                raise _reshaped(f"the parameter {name} was added")
        return {name: tensor for name, tensor in state.items() if isinstance(tensor, Tensor)}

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
            frozen_bytes=sum(tensor.nbytes for tensor in self.frozen.values()),
        )

    def origin(self) -> dict[str, Tensor]:
        """The run's first checkpoint, with the tensors that no later one repeats."""
        return {
            **{
                f"{wire.WEIGHTS}/{k}": v.detach().reshape(-1)
                for k, v in (self.parameters | self.tables).items()
            },
            **{f"{wire.BUFFERS}/{k}": v.detach().reshape(-1) for k, v in self.buffers.items()},
            **{f"{wire.FROZEN}/{k}": _readable(v) for k, v in self.frozen.items()},
        }

    def _frozen_checksum(self) -> int:
        checksum = 0
        for tensor in self.frozen.values():
            checksum = zlib.crc32(bytes_of(_readable(tensor)), checksum)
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


def averaged_buffers(recipe: Recipe, model: nn.Module) -> set[str]:
    """Those that the recipe chooses, or else those that are known to be statistics."""
    names = [name for name, _ in model.named_buffers(remove_duplicate=False)]
    if (choose := recipe.averaged_buffers) is None:
        return {name for name in names if name.rpartition(".")[2] in _STATISTICS}
    patterns, chosen = choose(model), set[str]()
    if not isinstance(patterns, list | tuple | set) or not all(type(p) is str for p in patterns):
        raise recipe.wrong("averaged_buffers", patterns, 'a list of names, such as ["*.running_*"]')
    for pattern in patterns:
        if not (found := [name for name in names if fnmatchcase(name, pattern)]):
            raise ModelError(
                f"{recipe.name}: averaged_buffers has {pattern!r}, which names no buffer"
            )
        chosen.update(found)
    return chosen


def check_storable(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise refusal(
            f"{name} is a {type(value).__name__}, and the exported file can hold only tensors; "
            "let get_extra_state return a tensor, or keep it in a buffer"
        )
    if value.dtype not in DTYPE_NAMES or value.layout != torch.strided:
        raise ModelError(f"{name} is a {value.type()}, which safetensors cannot store")


def _reshaped(fault: str) -> ModelError:
    return refusal(
        f"{fault} during training, but a run's parameters are fixed when it begins; give the "
        "model its last form in build_model (to prune, call prune.identity there)"
    )


def _readable(tensor: Tensor) -> Tensor:
    """Memory that NumPy has seen can never be resized, as a quantizer's buffers are."""
    return tensor.detach() if isinstance(tensor, nn.Parameter) else tensor.detach().clone()


def _slot(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, leaf = name.rpartition(".")
    return model.get_submodule(path), leaf


def _describe(tensors: Mapping[str, Tensor]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(k, DTYPE_NAMES[v.dtype], tuple(v.shape)) for k, v in tensors.items())


def difference(own: Blueprint, run: Blueprint) -> str | None:
    """How this worker's model or data differs from the first worker's, if it does."""
    for data in ("train", "eval"):
        here, there = (getattr(blueprint, f"{data}_samples") for blueprint in (own, run))
        if here != there:
            return f"{data}_data has {here:,} samples here, and had {there:,} when the run began"
    if (own.parameters, own.tables, own.buffers) != (run.parameters, run.tables, run.buffers):
        return "build_model gave other tensors here than when the run began"
    return None
