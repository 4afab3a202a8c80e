"""`damping: auto`, which keeps an ordinary recipe stable under DOWNPOUR's stale gradients.

Staleness acts as momentum of its own (Mitliagkas et al., "Asynchrony Begets Momentum", 2016), and
a shared momentum buffer on top of it diverges from about four workers. So SGD's momentum moves to
the workers, in Nesterov's form, and every optimizer's rate is lowered and warmed up.
docs/performance.md has the measurements.
"""

import math

import torch
from torch import Tensor

from rainband.job.plan import Plan
from rainband.tensors.optimizers import GroupValues
from rainband.trainer.device.kernels.choice import Momentum
from rainband.trainer.model.replica import Replica
from rainband.trainer.optim.solver import Solver

WARMUP_BATCHES = 200


class Damping:
    def __init__(self, plan: Plan, replica: Replica, solver: Solver) -> None:
        self._parameters = replica.parameters
        self._warmup = max(min(WARMUP_BATCHES, plan.total_batches // 10), 1)
        self._is_sgd = [
            isinstance(optimizer, torch.optim.SGD)
            for optimizer in solver.optimizers
            for _ in optimizer.param_groups
        ]
        groups = {id(p): n for n, group in enumerate(solver.groups) for p in group["params"]}
        self._group_of = [groups[id(parameter)] for parameter in replica.parameters]
        self._moved: dict[int, tuple[float, float]] = {}
        """By group, the momentum and the weight decay that are applied here."""
        self._velocities: dict[int, Tensor] = {}

    def reset(self) -> None:
        self._velocities.clear()

    def adapt(self, values: list[GroupValues], batch: int, live_workers: int) -> list[GroupValues]:
        """The values for the servers. What is left out of them, `momentum` gives."""
        scale = min((batch + 1) / self._warmup, 1) / math.sqrt(live_workers)
        self._moved, damped = {}, []
        for number, group in enumerate(values):
            changes: GroupValues = {"lr": group["lr"] * scale}
            if self._is_sgd[number] and group["momentum"]:
                decay = group["weight_decay"] * (-1 if group["maximize"] else 1)
                self._moved[number] = group["momentum"], decay
                changes["lr"] *= 1 - group["dampening"]
                changes |= {"momentum": 0, "dampening": 0, "nesterov": False, "weight_decay": 0}
            damped.append(group | changes)
        return damped

    def momentum(self, index: int) -> Momentum | None:
        """What is to be applied to one parameter's gradient before it is pushed."""
        if (moved := self._moved.get(self._group_of[index])) is None:
            return None
        weights = self._parameters[index].detach().view(-1)
        if index not in self._velocities:
            self._velocities[index] = torch.zeros_like(weights)
        return Momentum(self._velocities[index], weights, *moved)
