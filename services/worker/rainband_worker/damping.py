"""`damping: auto`, which keeps an ordinary recipe stable under DOWNPOUR's stale gradients.

Staleness acts as momentum of its own (Mitliagkas et al., "Asynchrony Begets Momentum", 2016), and
a shared momentum buffer on top of it diverges from about four workers. So SGD's momentum moves to
the workers, in Nesterov's form, and every optimizer's rate is lowered and warmed up.
docs/modes.md has the measurements.
"""

import math

import torch
from torch import Tensor

from rainband.optimizers import GroupValues
from rainband.plan import Plan
from rainband_worker.gradient import Gradient
from rainband_worker.replica import Replica
from rainband_worker.solver import Solver

WARMUP_BATCHES = 200


class Damping:
    def __init__(self, plan: Plan, replica: Replica, solver: Solver, gradient: Gradient) -> None:
        self._replica, self._gradient = replica, gradient
        self._warmup = max(min(WARMUP_BATCHES, plan.total_batches // 10), 1)
        numbers = {id(parameter): index for index, parameter in enumerate(replica.parameters)}
        self._sgd_groups = [
            [numbers[id(p)] for p in group["params"] if id(p) in numbers]
            if isinstance(optimizer, torch.optim.SGD)
            else None
            for optimizer in solver.optimizers
            for group in optimizer.param_groups
        ]
        self._velocities: dict[int, Tensor] = {}

    def reset(self) -> None:
        self._velocities.clear()

    def apply(self, values: list[GroupValues], batch: int, live_workers: int) -> list[GroupValues]:
        """Turns the gradient into what is pushed, and gives the values for the servers."""
        scale = min((batch + 1) / self._warmup, 1) / math.sqrt(live_workers)
        damped = []
        for members, group in zip(self._sgd_groups, values, strict=True):
            changes: GroupValues = {"lr": group["lr"] * scale}
            if members is not None and group["momentum"]:
                self._add_momentum(members, group)
                changes["lr"] *= 1 - group["dampening"]
                changes |= {"momentum": 0, "dampening": 0, "nesterov": False, "weight_decay": 0}
            damped.append(group | changes)
        return damped

    @torch.no_grad()
    def _add_momentum(self, members: list[int], group: GroupValues) -> None:
        momentum = group["momentum"]
        decay = group["weight_decay"] * (-1 if group["maximize"] else 1)
        for index in members:
            if self._gradient.present[index]:
                gradient = self._gradient.views[index]
                if decay:
                    gradient.add_(self._replica.parameters[index], alpha=decay)
                if index not in self._velocities:
                    self._velocities[index] = torch.zeros_like(gradient)
                velocity = self._velocities[index]
                torch.add(gradient, velocity, alpha=momentum, out=velocity)
                gradient.add_(velocity, alpha=momentum)
