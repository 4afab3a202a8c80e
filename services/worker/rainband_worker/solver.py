"""The run's optimizers, and the values of their groups at any step."""

import json
import warnings
from collections import OrderedDict
from copy import deepcopy
from typing import Any

from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from rainband.errors import ModelError
from rainband.optimizers import LOCAL_KEYS, GroupValues, make_optimizer
from rainband.plan import Plan
from rainband_worker.model_file import ModelFile

_REMEMBERED_STEPS = 1024


class Solver:
    def __init__(self, file: ModelFile, plan: Plan, model: nn.Module) -> None:
        self._file, self._plan, self._spec = file, plan, plan.spec.solver
        build = file.optional("build_optimizer", "model")
        self._build_scheduler = file.optional(
            "build_scheduler", "optimizer", total_steps=plan.total_steps
        )
        self.own_optimizer, self.own_scheduler = bool(build), bool(self._build_scheduler)
        self._spec.check_overrides(self.own_optimizer, self.own_scheduler)
        trainable: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
        if not trainable:
            raise ModelError(f"{file.name}: the model has no parameter that requires a gradient")
        if build is None:
            name, values = self._spec.optimizer()
            self.optimizers = [make_optimizer(name, [(trainable, values)])]
        else:
            self.optimizers = self._checked(build(model))
        self._initial = [deepcopy(_without_params(group)) for group in self.groups]
        self.base_values = self._read()
        self._schedulers: list[Any] = []
        self._history: OrderedDict[int, list[GroupValues]] = OrderedDict()
        if self.own_scheduler:
            self._restart()

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def values(self, step: int) -> list[GroupValues]:
        """A function of the step alone, in whatever order the steps are asked for."""
        factor = self._spec.warmup_factor(step)
        if self.own_scheduler:
            groups = self._replay(step)
        else:
            groups = self.base_values
            factor *= self._spec.rate_factor(step, self._plan.total_steps)
        return [{**g, "lr": g["lr"] * factor} if "lr" in g else dict(g) for g in groups]

    def step(self, values: list[GroupValues]) -> None:
        """A step of the local optimizers, for a replica."""
        self._write(values)
        for optimizer in self.optimizers:
            optimizer.step()

    @property
    def clips(self) -> bool:
        return self._spec.clip_norm is not None or self._spec.clip_value is not None

    def clip(self, parameters: list[nn.Parameter]) -> None:
        """For one batch's gradient. A fully synchronous run clips on the servers instead."""
        if self._spec.clip_norm is not None:
            nn.utils.clip_grad_norm_(parameters, self._spec.clip_norm)
        if self._spec.clip_value is not None and any(p.grad is not None for p in parameters):
            nn.utils.clip_grad_value_(parameters, self._spec.clip_value)

    def _checked(self, result: Any) -> list[Optimizer]:
        optimizers = list(result) if isinstance(result, list | tuple) else [result]
        if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
            raise self._file.wrong("build_optimizer", result, "an optimizer, or a list of them")
        if any(isinstance(each, LBFGS) for each in optimizers):
            raise ModelError(
                f"{self._file.name}: LBFGS cannot be used, because it computes each batch again "
                "through a closure"
            )
        owned = [id(p) for each in optimizers for g in each.param_groups for p in g["params"]]
        if len(set(owned)) != len(owned):
            raise ModelError(f"{self._file.name}: build_optimizer uses a parameter twice")
        return optimizers

    def _restart(self) -> None:
        assert self._build_scheduler is not None
        for group, initial in zip(self.groups, self._initial, strict=True):
            for key in _without_params(group):
                del group[key]
            group.update(deepcopy(initial))
        self._schedulers = [self._build_scheduler(optimizer) for optimizer in self.optimizers]
        for scheduler in self._schedulers:
            if isinstance(scheduler, ReduceLROnPlateau):
                raise ModelError(
                    f"{self._file.name}: ReduceLROnPlateau cannot be used, because every worker "
                    "must be able to work out the rate from the step alone; "
                    "use MultiStepLR or CosineAnnealingLR"
                )
            if not callable(getattr(scheduler, "step", None)):
                raise self._file.wrong("build_scheduler", scheduler, "a scheduler")
        self._history = OrderedDict({0: self._read()})

    def _replay(self, step: int) -> list[GroupValues]:
        if step < next(iter(self._history)):
            self._restart()
        reached = next(reversed(self._history))
        if step > reached:
            self._write(self._history[reached])  # many schedulers go on from the group's rate
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)`")
                for passed in range(reached + 1, step + 1):
                    for scheduler in self._schedulers:
                        scheduler.step()
                    self._history[passed] = self._read()
                    if len(self._history) > _REMEMBERED_STEPS:
                        self._history.popitem(last=False)
        return self._history[step]

    def _read(self) -> list[GroupValues]:
        return [
            {key: plain for key, value in group.items() for plain in _plain(key, value)}
            for group in self.groups
        ]

    def _write(self, values: list[GroupValues]) -> None:
        for group, own in zip(self.groups, values, strict=True):
            group.update(own)


def _without_params(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def _plain(key: str, value: Any) -> list[Any]:
    """The value as JSON can hold it, or nothing if it cannot or should not travel."""
    if key in LOCAL_KEYS:
        return []
    if value is None or type(value) in (bool, int, float, str):
        return [value]
    try:
        plain = json.loads(json.dumps(value, default=float))  # tensors and NumPy's scalars
    except (TypeError, ValueError, RuntimeError):
        return []
    return [tuple(plain) if isinstance(value, tuple) else plain]
