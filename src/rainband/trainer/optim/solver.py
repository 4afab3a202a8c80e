"""Builds the run's optimizers and schedulers, from the user's code or from the spec."""

from copy import deepcopy
from typing import Any

from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from rainband.errors import ModelError
from rainband.job.plan import Plan
from rainband.tensors.optimizers import GroupValues, make_optimizer
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.optim.groups import Group, groups_of, read_values
from rainband.trainer.optim.sparse import check_tables, find_tables, sparse_counterpart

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
        self.base_values = read_values(self.groups)
        self.schedulers: list[Any] = []
        steps = (vars(optimizer).get("step") for optimizer in self.optimizers)
        self._is_patched = any(step and not hasattr(step, "_wrapped_by_lr_sched") for step in steps)
        if self.own_scheduler:
            self.start_schedulers()

    @property
    def groups(self) -> list[Group]:
        return groups_of(self.optimizers)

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

    def after_plateaus(self, first: list[GroupValues], rate_drops: int) -> list[GroupValues]:
        """The groups' values, as ReduceLROnPlateau would leave them."""
        values = deepcopy(first)
        floors = [(each, floor) for each in self.schedulers for floor in each.min_lrs]
        for group, (scheduler, floor) in zip(values, floors, strict=True):
            for _ in range(rate_drops):
                lower = max(group["lr"] * scheduler.factor, floor)
                group["lr"] = lower if group["lr"] - lower > scheduler.eps else group["lr"]
        return values

    def factor(self, step: int, rate_drops: int) -> float:
        """By which the spec's warm-up, rate policy and plateaus multiply each group's rate."""
        policy = 1 if self.own_scheduler else self._spec.rate_factor(step, self._plan.total_steps)
        if self._spec.plateau and not self.follows_evaluations:
            policy *= self._spec.plateau.factor**rate_drops
        return self._spec.warmup_factor(step) * policy

    def start_schedulers(self) -> list[Any]:
        """Builds them, on groups that are as the optimizers were built."""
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
        return self.schedulers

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


def _without_params(group: Group) -> Group:
    return {key: value for key, value in group.items() if key != "params"}
