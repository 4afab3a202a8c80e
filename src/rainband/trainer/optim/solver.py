"""The run's optimizers, and the values of their groups at any step."""

import json
import warnings
from collections import OrderedDict
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from rainband.errors import ModelError
from rainband.job.plan import Plan
from rainband.tensors.optimizers import LOCAL_KEYS, GroupValues, make_optimizer
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.optim.sparse import check_tables, find_tables, sparse_counterpart

_REMEMBERED_STEPS = 1024
_PLATEAU_KEYS = ("factor", "patience", "threshold", "cooldown")


class Solver:
    def __init__(self, recipe: Recipe, plan: Plan, model: nn.Module) -> None:
        self._recipe, self._plan, self._spec = recipe, plan, plan.spec.solver
        build, self._build_scheduler = recipe.build_optimizer, recipe.build_scheduler
        self._built_for_steps = plan.total_steps
        self.own_optimizer, self.own_scheduler = bool(build), bool(self._build_scheduler)
        self._spec.check_overrides(self.own_optimizer, self.own_scheduler)
        trainable: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
        if not trainable:
            raise ModelError(f"{recipe.name}: the model has no parameter that requires a gradient")
        self.tables = find_tables(model)
        self.optimizers = self._checked(build(model)) if build else self._from_spec(trainable)
        check_tables(self.optimizers, self.tables)
        self._initial = [deepcopy(_without_params(group)) for group in self.groups]
        self.base_values = self._read()
        self.schedulers: list[Any] = []
        self._history: OrderedDict[int, list[GroupValues]] = OrderedDict()
        self._scheduled: dict[tuple[int, str], Any] = {}
        """By group and key, the values that the schedulers move, as `begin` left them."""
        self.group_state: set[tuple[int, str]] = set()
        self._factor, self._replays = 1.0, self.own_scheduler
        self.rate_drops = 0
        """How often shard 0 has found a plateau."""
        self._parameter_count = sum(len(group["params"]) for group in self.groups)
        steps = (vars(optimizer).get("step") for optimizer in self.optimizers)
        self._is_patched = any(step and not hasattr(step, "_wrapped_by_lr_sched") for step in steps)
        if self.own_scheduler:
            # For good, since each change of the filters makes every other warning appear again.
            warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)`")
            self._restart()

    @property
    def total_steps(self) -> int:
        return self._plan.total_steps

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def follows_evaluations(self) -> bool:
        return any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in self.schedulers)

    @property
    def has_step_hooks(self) -> bool:
        """Of the user's, as long as there is no `Stepper`."""
        hooks = [_global_optimizer_pre_hooks, _global_optimizer_post_hooks]
        for each in self.optimizers if self.own_optimizer else ():
            hooks += [each._optimizer_step_pre_hooks, each._optimizer_step_post_hooks]
        return self._is_patched or any(hooks)

    @property
    def chosen_keys(self) -> list[str]:
        return [] if self.own_optimizer else self._spec.chosen_keys()

    def settle(self, plan: Plan) -> None:
        """On the run's final spec, whose `plateau` goes before a scheduler's own values."""
        self._plan, self._spec = plan, plan.spec.solver
        for scheduler in self.schedulers if self._spec.plateau else ():
            for key in _PLATEAU_KEYS if isinstance(scheduler, ReduceLROnPlateau) else ():
                setattr(scheduler, key, getattr(self._spec.plateau, key))

    def plateau_keys(self) -> dict[str, Any]:
        """What has shard 0 find the plateaus that the model file's ReduceLROnPlateau would."""
        found = [each for each in self.schedulers if isinstance(each, ReduceLROnPlateau)]
        keys = [{k: getattr(s, k) for k in _PLATEAU_KEYS} | {"direction": s.mode} for s in found]
        if any(each != keys[0] for each in keys) or any(s.threshold_mode != "rel" for s in found):
            raise ModelError(
                "ReduceLROnPlateau needs a relative threshold, and the same values for every "
                "optimizer; or use optimizer_on workers, with no solver.plateau"
            )
        keys[0]["metric"] = self.plateau_metric(found[0])
        return {f"solver.plateau.{key}": value for key, value in keys[0].items()}

    def plateau_metric(self, scheduler: ReduceLROnPlateau) -> str:
        plateau = self._plan.spec.over(self._recipe.keys).solver.plateau
        metric = plateau.metric if plateau else "loss"
        if scheduler.mode == "max" and metric == "loss":
            raise ModelError(
                "ReduceLROnPlateau has mode max, but would follow the loss; name its metric, as in "
                "--set solver.plateau.metric=accuracy"
            )
        return metric

    def leave_steps_to_loop(self, optimizers: list[Optimizer]) -> None:
        """In a replica. The loop's own optimizers go before the run's, which may lie idle."""
        self.optimizers = [*(o for o in optimizers if o not in self.optimizers), *self.optimizers]
        self._parameter_count = sum(len(group["params"]) for group in self.groups)
        self._replays, self._scheduled = False, {}

    def factor(self, step: int) -> float:
        """By which the spec's warm-up, rate policy and plateaus multiply each group's rate."""
        policy = 1 if self.own_scheduler else self._spec.rate_factor(step, self._plan.total_steps)
        if self._spec.plateau and not self.follows_evaluations:
            policy *= self._spec.plateau.factor**self.rate_drops
        return self._spec.warmup_factor(step) * policy

    def begin(self, step: int) -> None:
        """Puts what the scheduler sets into the groups, in whatever order the steps come."""
        self._factor = self.factor(step)
        if self._replays:
            self._check_schedule()
            values = self._after_plateaus() if self.follows_evaluations else self._replay(step)
            self._scheduled = {(n, key): values[n][key] for n, key in self._scheduled}
            for (number, key), value in self._scheduled.items():
                self.groups[number][key] = value

    @property
    def rate(self) -> float:
        return float(self.groups[0].get("lr") or 0) * self._factor

    def values(self) -> list[GroupValues]:
        """For the servers' optimizer: the groups as they are now."""
        self._check_schedule()
        return [g | {"lr": g["lr"] * self._factor} for g in self._read()]

    def changed_values(self) -> str:
        """As JSON: those that are no longer as the optimizers were built."""
        pairs = zip(self._read(), self.base_values, strict=True)
        return json.dumps(
            [{k: v for k, v in now.items() if base.get(k, ...) != v} for now, base in pairs]
        )

    def adopt(self, changed_values: str) -> None:
        """Another worker's. Values that are equal already keep their own types."""
        if changed_values != self.changed_values():
            theirs = json.loads(changed_values)
            for group, base, changed in zip(self.groups, self.base_values, theirs, strict=True):
                for key, value in (base | changed).items():
                    value = tuple(value) if isinstance(group.get(key), tuple) else value
                    if key in group and _plain(key, group[key]) == [value]:
                        continue
                    if isinstance(group.get(key), Tensor):
                        group[key].fill_(value)
                    else:
                        group[key] = value

    def step(self) -> None:
        """A step of the local optimizers, for a replica."""
        self._check_schedule()
        groups = self.groups
        for parameter in (p for group in groups for p in group["params"]):
            grad = parameter.grad
            # Fused optimizers take a gradient's strides to be its parameter's.
            if grad is not None and not grad.is_sparse and grad.stride() != parameter.stride():
                parameter.grad = torch.empty_like(parameter).copy_(grad)
        before = self.copy_groups()
        with ExitStack() as stack:
            for group in groups if self._factor != 1 else ():
                if (own := group.get("lr")) is not None:
                    group["lr"] = own * self._factor
                    stack.callback(unscale, group, own, group["lr"])
            for optimizer in self.optimizers:
                optimizer.step()
        self.note_group_state(before)

    def copy_groups(self) -> list[dict[str, Any]]:
        return [dict(group) for group in self.groups]

    def note_group_state(self, before: list[dict[str, Any]]) -> None:
        """What the optimizers' step has put into the groups."""
        for number, (group, earlier) in enumerate(zip(self.groups, before, strict=True)):
            for key in [key for key, value in group.items() if value is not earlier.get(key)]:
                self.set_state(number, key, group[key])

    def set_state(self, number: int, key: str, value: Any) -> None:
        """Something that the optimizer itself keeps in a group."""
        self.groups[number][key] = value
        self.group_state.add((number, key))
        if (number, key) in self._scheduled:
            self._scheduled[number, key] = value

    def check_groups(self) -> None:
        if sum(len(group["params"]) for group in self.groups) != self._parameter_count:
            raise ModelError(
                "an optimizer's parameters were changed during training, as add_param_group does; "
                "give it them all in build_optimizer, and freeze some for a while in a hook"
            )

    @property
    def clips(self) -> bool:
        return self._spec.clip_norm is not None or self._spec.clip_value is not None

    def clip(self, parameters: list[nn.Parameter]) -> None:
        """For a whole gradient. Where the servers run the optimizer, they clip a step's."""
        if not self.clips:
            return
        grads = []
        for parameter in parameters:
            if (grad := parameter.grad) is not None:
                if grad.is_sparse:
                    parameter.grad = grad.coalesce()
                    grad = parameter.grad.values()
                grads.append(grad)
        if grads and self._spec.clip_norm is not None:  # as clip_grad_norm_, which refuses sparse
            scale = self._spec.clip_norm / (nn.utils.get_total_norm(grads) + 1e-6)
            torch._foreach_mul_(grads, scale.clamp(max=1))
        if (limit := self._spec.clip_value) is not None:
            for grad in grads:
                most = min(limit, torch.finfo(grad.dtype).max)
                grad.clamp_(-most, most)

    def _from_spec(self, trainable: list[Tensor]) -> list[Optimizer]:
        name, values = self._spec.optimizer()
        optimizers = []
        if dense := [p for p in trainable if id(p) not in self.tables]:
            optimizers.append(make_optimizer(name, [(dense, values)]))
        if sparse := [p for p in trainable if id(p) in self.tables]:
            name, values = sparse_counterpart(name, values)
            optimizers.append(make_optimizer(name, [(sparse, values)], sparse=True))
        return optimizers

    def _checked(self, result: Any) -> list[Optimizer]:
        optimizers = list(result) if isinstance(result, list | tuple) else [result]
        if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
            raise self._recipe.wrong("build_optimizer", result, "an optimizer, or a list of them")
        if any(isinstance(each, LBFGS) for each in optimizers):
            raise ModelError(
                f"{self._recipe.name}: LBFGS cannot be used, because it computes each batch again "
                "through a closure"
            )
        owned = [id(p) for each in optimizers for g in each.param_groups for p in g["params"]]
        if len(set(owned)) != len(owned):
            raise ModelError(f"{self._recipe.name}: build_optimizer uses a parameter twice")
        return optimizers

    def _restart(self) -> None:
        assert self._build_scheduler is not None
        for group, initial in zip(self.groups, self._initial, strict=True):
            for key in _without_params(group):
                del group[key]
            group.update(deepcopy(initial))
        self.schedulers = [
            self._build_scheduler(each, self._built_for_steps) for each in self.optimizers
        ]
        for scheduler in self.schedulers:
            if not callable(getattr(scheduler, "step", None)):
                raise self._recipe.wrong("build_scheduler", scheduler, "a scheduler")
        self._history.clear()
        self._note(0, self.base_values)

    def _replay(self, step: int) -> list[GroupValues]:
        """The schedulers see none of what the optimizer or the user has put into the groups."""
        if step not in self._history:
            live = self.copy_groups()
            if step < next(iter(self._history)):
                self._restart()
            reached = next(reversed(self._history))
            self._write(self._history[reached])  # many schedulers go on from the group's rate
            for passed in range(reached + 1, step + 1):
                for scheduler in self.schedulers:
                    scheduler.step()
                self._note(passed, self._history[passed - 1])
            for group, own in zip(self.groups, live, strict=True):
                group.update(own)
        return self._history[step]

    def _after_plateaus(self) -> list[GroupValues]:
        """As ReduceLROnPlateau would leave them."""
        values = deepcopy(self._history[0])
        floors = [
            (scheduler, floor) for scheduler in self.schedulers for floor in scheduler.min_lrs
        ]
        for group, (scheduler, floor) in zip(values, floors, strict=True):
            for _ in range(self.rate_drops):
                lower = max(group["lr"] * scheduler.factor, floor)
                group["lr"] = lower if group["lr"] - lower > scheduler.eps else group["lr"]
        return values

    def _note(self, step: int, earlier: list[GroupValues]) -> None:
        self._history[step] = self._read()
        for number, values in enumerate(self._history[step]):
            for key, value in values.items():
                if value != earlier[number].get(key, value) or key == "lr":
                    self._scheduled.setdefault((number, key), value)
        if len(self._history) > _REMEMBERED_STEPS:
            self._history.popitem(last=False)

    def _check_schedule(self) -> None:
        groups = self.groups
        for (number, key), value in self._scheduled.items():
            if groups[number][key] != value and _plain(key, groups[number][key]) != [value]:
                raise ModelError(
                    f"the optimizer's {key} was set by hand, but build_scheduler sets it too, from "
                    "the step alone; put the change into the scheduler, as with LambdaLR, or use "
                    "mode synchronous with optimizer_on workers"
                )

    def _read(self) -> list[GroupValues]:
        return [
            {key: plain for key, value in group.items() for plain in _plain(key, value)}
            for group in self.groups
        ]

    def _write(self, values: list[GroupValues]) -> None:
        for group, own in zip(self.groups, values, strict=True):
            group.update(own)


def unscale(group: dict[str, Any], own: Any, scaled: Any) -> None:
    if group["lr"] is scaled:  # or else the optimizer has chosen a rate of its own
        group["lr"] = own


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
