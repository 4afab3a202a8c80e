"""The optimizer's step, as a plain loop would take it, and the rate that it is taken at.

Whatever the optimizers, their hooks or the user keep in `param_groups` stays there. The spec's
warm-up and rate policy multiply the rate only for the moment of a step.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from rainband.errors import ModelError
from rainband.job.plan import Plan
from rainband.spec.solver import beside_own
from rainband.tensors.optimizers import GroupValues
from rainband.trainer.code.refusal import refusal
from rainband.trainer.optim.clipping import clip
from rainband.trainer.optim.groups import Group, read_values, write_value
from rainband.trainer.optim.loop_schedulers import LoopSchedulers
from rainband.trainer.optim.masters import Masters
from rainband.trainer.optim.schedule import Schedule
from rainband.trainer.optim.schedule_length import ScheduleLength
from rainband.trainer.optim.solver import Solver


class Stepper:
    """A step is `begin`, its batches, `prepare`, `step` unless the loop takes it, and `finish`.

    Where the workers step together, each goes through every step in order, and simply steps its
    schedulers. Elsewhere a worker is given any steps, and seeks each in the schedule.
    """

    def __init__(self, solver: Solver, plan: Plan, parameters: Sequence[nn.Parameter]) -> None:
        self.solver, self._settings = solver, plan.spec.solver
        self._parameters, self._is_in_order = list(parameters), plan.mode.workers_step
        self._has_replica = not plan.mode.sends_gradients
        # A replica's optimizer state is averaged in the dtype of its parameters.
        self._masters = Masters(parameters if self._is_in_order else (), solver.optimizers)
        self._tables = [p for p in parameters if self._is_in_order and id(p) in solver.tables]
        self._schedule: Schedule | None = None
        self._loop_schedulers: LoopSchedulers | None = None
        self.kept: dict[str, Any] = {}
        """What a checkpoint needs, under names that `run.keep` cannot be given."""
        if self._is_in_order:
            self.kept = self._name_state(plan)
        elif solver.schedulers:
            self._schedule = Schedule(solver.optimizers, solver.schedulers, solver.start_schedulers)
        self.loops_own: Optimizer | None = None
        """The optimizer that the loop has made, in the place of the spec's."""
        self.group_state: set[tuple[int, str]] = set()
        """By group and key: what a replica's optimizers keep in their groups."""
        self._groups_before: list[Group] = []
        self._factor, self._parameter_count = 1.0, self._count_parameters()
        self._scaled: list[tuple[Group, Any, Any]] = []
        self.runs_users_code = solver.own_optimizer or solver.own_scheduler or solver.has_step_hooks
        for optimizer in solver.optimizers if self._is_in_order or self._has_replica else ():
            optimizer.register_step_pre_hook(self._scale)
            optimizer.register_step_post_hook(self._unscale)

    def begin(self, step: int, rate_drops: int) -> None:
        """`rate_drops` is how often shard 0 has found a plateau."""
        self._factor = self.solver.factor(step, rate_drops)
        if self._loop_schedulers:
            self._loop_schedulers.seek(step)
        elif schedule := self._schedule:
            schedule.check_not_set_by_hand()
            if self.solver.follows_evaluations:
                schedule.set_values(self.solver.after_plateaus(schedule.first_values, rate_drops))
            else:
                schedule.seek(step)

    def prepare(self, changed_values: str) -> None:
        """Once the step's gradient is on the parameters. Another worker's batch may have set the
        rate by hand, which its `changed_values` would show."""
        if changed_values and changed_values != self.changed_values():
            self._adopt(json.loads(changed_values))
        for table in self._tables:  # their optimizers expect only the rows that were touched
            table.grad = None if table.grad is None else table.grad.to_sparse(1)
        clip(self._settings, self._parameters)
        if self._schedule:
            self._schedule.check_not_set_by_hand()
        if self._has_replica:
            self._groups_before = [dict(group) for group in self.solver.groups]

    def step(self, has_gradient: bool) -> None:
        """The schedule moves on even without one."""
        if has_gradient:
            for parameter in self._parameters:
                _match_strides(parameter)
            with self._masters.in_place():
                for optimizer in self.solver.optimizers:
                    optimizer.step()
        for scheduler in self.solver.schedulers if self._is_in_order else ():
            if not isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step()

    def finish(self, is_whole: bool) -> None:
        """Unless the step `is_whole`, the loop was left before the end of its body."""
        if self._loop_schedulers and is_whole:
            self._loop_schedulers.check_stepped_once()
        groups = zip(self.solver.groups, self._groups_before, strict=False)
        for number, (group, before) in enumerate(groups):
            for key in [key for key, value in group.items() if value is not before.get(key)]:
                if not (self._loop_schedulers and self._loop_schedulers.schedule.moves(group, key)):
                    self.set_group_state(number, key, group[key])

    def evaluated(self, metrics: Mapping[str, float]) -> None:
        for scheduler in self.solver.schedulers:
            is_due = isinstance(scheduler, ReduceLROnPlateau)
            if is_due and (metric := self.solver.plateau_metric(scheduler)) in metrics:
                scheduler.step(metrics[metric])

    @property
    def rate(self) -> float:
        if self.loops_own:
            return float(self.loops_own.param_groups[0].get("lr") or 0)
        return float(self.solver.groups[0].get("lr") or 0) * self._factor

    def values(self) -> list[GroupValues]:
        """For the servers' optimizer: the groups as they are now."""
        if self._schedule:
            self._schedule.check_not_set_by_hand()
        return [g | {"lr": g["lr"] * self._factor} for g in read_values(self.solver.groups)]

    def changed_values(self) -> str:
        """As JSON: those that are no longer as the optimizers were built."""
        pairs = zip(read_values(self.solver.groups), self.solver.base_values, strict=True)
        return json.dumps(
            [{k: v for k, v in now.items() if base.get(k, ...) != v} for now, base in pairs]
        )

    def set_group_state(self, number: int, key: str, value: Any) -> None:
        self.solver.groups[number][key] = value
        self.group_state.add((number, key))
        if self._schedule:
            self._schedule.allow(number, key)

    def give_way(self, name: str, optimizer: Optimizer) -> None:
        """To one that the loop has made. The spec's has every parameter, so it will lie idle."""
        if keys := self.solver.chosen_keys:
            raise ModelError(beside_own(keys[0], name)[1])
        if not self.solver.own_optimizer:
            self.loops_own = self.loops_own or optimizer

    def leave_replica_to_loop(
        self, optimizers: Sequence[Optimizer], schedulers: Mapping[str, LRScheduler]
    ) -> None:
        """Those that the loop keeps go before the run's own, which may lie idle."""
        solver = self.solver
        built = {f"run.scheduler[{n}]": each for n, each in enumerate(solver.schedulers)}
        others = {name: each for name, each in built.items() if each not in schedulers.values()}
        self._schedule, self._loop_schedulers = None, LoopSchedulers({**others, **schedulers})
        loops = [each for each in optimizers if each not in solver.optimizers]
        solver.optimizers = [*loops, *solver.optimizers]
        self._parameter_count = self._count_parameters()

    def check_groups(self) -> None:
        if self._count_parameters() != self._parameter_count:
            raise refusal(
                "an optimizer's parameters were changed during training, as add_param_group does; "
                "give it them all in build_optimizer, and freeze some for a while in a hook"
            )

    def _name_state(self, plan: Plan) -> dict[str, Any]:
        objects = {"optimizer": self.solver.optimizers, "scheduler": self.solver.schedulers}
        named = {f"{kind} {n}": each for kind in objects for n, each in enumerate(objects[kind])}
        length = ScheduleLength(self.solver.schedulers, plan.total_steps)
        return named | {"float32 masters": self._masters.values, "schedule length": length}

    def _count_parameters(self) -> int:
        return sum(len(group["params"]) for group in self.solver.groups)

    def _adopt(self, changed_values: list[GroupValues]) -> None:
        groups = zip(self.solver.groups, self.solver.base_values, changed_values, strict=True)
        for group, base, changed in groups:
            for key, value in (base | changed).items():
                write_value(group, key, value)

    def _scale(self, optimizer: Optimizer, *_: object) -> None:
        if self._factor != 1:
            groups = (group for group in optimizer.param_groups if group.get("lr") is not None)
            self._scaled = [(group, group["lr"], group["lr"] * self._factor) for group in groups]
            for group, _own, scaled in self._scaled:
                group["lr"] = scaled

    def _unscale(self, *_: object) -> None:
        while self._scaled:
            group, own, scaled = self._scaled.pop()
            if group["lr"] is scaled:  # or else the optimizer has chosen a rate of its own
                group["lr"] = own


def _match_strides(parameter: nn.Parameter) -> None:
    """Fused optimizers take a gradient's strides to be its parameter's."""
    grad = parameter.grad
    if grad is not None and not grad.is_sparse and grad.stride() != parameter.stride():
        parameter.grad = torch.empty_like(parameter).copy_(grad)
