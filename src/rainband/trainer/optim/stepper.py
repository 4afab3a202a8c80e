"""The run's optimizers and schedulers, stepped as a plain loop would step them.

Whatever they, their hooks or the user keep in `param_groups` stays there. The spec's warm-up and
rate policy multiply the rate only for the moment of a step.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from rainband.errors import ModelError
from rainband.spec.solver import beside_own
from rainband.trainer.optim.schedule_length import ScheduleLength
from rainband.trainer.optim.solver import Solver, unscale


class Stepper:
    def __init__(self, solver: Solver, parameters: Sequence[nn.Parameter]) -> None:
        self._solver, self._parameters = solver, list(parameters)
        self._factor = 1.0
        self._length = ScheduleLength(solver.schedulers, solver.total_steps)
        self.loops_own: Optimizer | None = None
        self._scaled: list[tuple[dict[str, Any], Any, Any]] = []
        self.masters: dict[int, Tensor] = {}
        """By parameter: the float32 values behind those that have half precision."""
        self._narrow = {i: p for i, p in enumerate(parameters) if p.element_size() < 4}
        self._tables = [p for p in parameters if id(p) in solver.tables]
        self.runs_users_code = solver.own_optimizer or solver.own_scheduler or solver.has_step_hooks
        for optimizer in solver.optimizers:
            optimizer.register_step_pre_hook(self._scale)
            optimizer.register_step_post_hook(self._unscale)

    @property
    def kept(self) -> dict[str, Any]:
        """What a checkpoint needs, under names that `run.keep` cannot be given."""
        objects = {"optimizer": self._solver.optimizers, "scheduler": self._solver.schedulers}
        named = {f"{kind} {n}": each for kind in objects for n, each in enumerate(objects[kind])}
        return named | {"float32 masters": self.masters, "schedule length": self._length}

    @property
    def rate(self) -> float:
        if self.loops_own:
            return float(self.loops_own.param_groups[0].get("lr") or 0)
        return float(self._solver.groups[0].get("lr") or 0) * self._factor

    def give_way(self, name: str, optimizer: Optimizer) -> None:
        """To one that the loop has made. The spec's has every parameter, so it will lie idle."""
        if keys := self._solver.chosen_keys:
            raise ModelError(beside_own(keys[0], name)[1])
        if not self._solver.own_optimizer:
            self.loops_own = self.loops_own or optimizer

    def begin(self, step: int) -> None:
        self._factor = self._solver.factor(step)

    def groups_json(self) -> str:
        return self._solver.changed_values()

    def prepare(self, groups_json: str) -> None:
        """Once the step's mean is on the parameters. A batch may have set its rate by hand."""
        if groups_json:
            self._solver.adopt(groups_json)
        for table in self._tables:  # their optimizers expect only the rows that were touched
            table.grad = None if table.grad is None else table.grad.to_sparse(1)
        self._solver.clip(self._parameters)

    def step(self, has_gradient: bool) -> None:
        """The schedule moves on even without one."""
        if has_gradient:
            with ExitStack() as stack:
                for index, parameter in self._narrow.items():
                    stack.callback(_narrow, parameter, self._widen(index, parameter))
                for optimizer in self._solver.optimizers:
                    optimizer.step()
        for scheduler in self._solver.schedulers:
            if not isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step()

    def evaluated(self, metrics: Mapping[str, float]) -> None:
        for scheduler in self._solver.schedulers:
            is_due = isinstance(scheduler, ReduceLROnPlateau)
            if is_due and (metric := self._solver.plateau_metric(scheduler)) in metrics:
                scheduler.step(metrics[metric])

    @torch.no_grad()
    def _widen(self, index: int, parameter: nn.Parameter) -> Tensor:
        """Puts the master in the place of the parameter's own values, and gives those."""
        own, grad, parameter.grad = parameter.data, parameter.grad, None
        if index not in self.masters:
            self.masters[index] = own.float()
            for optimizer in self._solver.optimizers:  # Adagrad has state from the start
                state = optimizer.state.get(parameter, {})
                state |= {
                    k: v.float() for k, v in state.items() if getattr(v, "dtype", 0) == own.dtype
                }
        master = self.masters[index]
        # Where the two disagree, something besides the optimizer has set the weight.
        parameter.data = torch.where(master.to(own.dtype) == own, master, own, out=master)
        parameter.grad = None if grad is None else grad.float()
        return own

    def _scale(self, optimizer: Optimizer, *_: object) -> None:
        if self._factor != 1:
            groups = (group for group in optimizer.param_groups if group.get("lr") is not None)
            self._scaled = [(group, group["lr"], group["lr"] * self._factor) for group in groups]
            for group, _own, scaled in self._scaled:
                group["lr"] = scaled

    def _unscale(self, *_: object) -> None:
        while self._scaled:
            unscale(*self._scaled.pop())


def _narrow(parameter: nn.Parameter, own: Tensor) -> None:
    parameter.grad = None
    parameter.data = own.copy_(parameter.data)
