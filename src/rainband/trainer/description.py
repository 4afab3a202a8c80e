"""Says where a run's loss, optimizer and schedule come from, for its first lines."""

import inspect
from collections.abc import Iterable

from torch import nn
from torch.optim import Optimizer

from rainband.spec import RunSpec
from rainband.spec.messages import listing
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.optim.solver import Solver


def describe_recipe(recipe: Recipe, model: nn.Module, solver: Solver, spec: RunSpec) -> list[str]:
    kept = list(recipe.kept.values())
    if optimizers := [each for each in kept if isinstance(each, Optimizer)]:
        schedulers = [each for each in kept if getattr(each, "optimizer", None) in optimizers]
        optimizer = f"{_kinds(optimizers)}, which the script keeps"
        schedule = (
            f"{_kinds(schedulers)}, which it keeps" if schedulers else "as the script sets it"
        )
    else:
        optimizer, schedule = _optimizer(recipe, solver, spec), _schedule(recipe, solver, spec)
    return [
        f"loss: {_loss(recipe, model)}; optimizer: {optimizer}; schedule: {schedule}",
        *(f"{recipe.name}: {remark}" for remark in recipe.remarks),
    ]


def _loss(recipe: Recipe, model: nn.Module) -> str:
    if recipe.is_script:
        return "the script's own"
    if recipe.train_loop:
        return "from train_loop"
    if recipe.compute_loss:
        return f"from {recipe.source_of('compute_loss')}"
    try:
        inspect.signature(model.forward).bind_partial(labels=None)
    except (TypeError, ValueError):
        return "cross-entropy, by default"
    return "the model's own if a batch is a dict with labels, or else cross-entropy"


def _optimizer(recipe: Recipe, solver: Solver, spec: RunSpec) -> str:
    kinds, keys = _kinds(solver.optimizers), spec.solver
    if recipe.build_optimizer:
        return f"{kinds}, from {recipe.source_of('build_optimizer')}"
    is_chosen = keys.type or keys.lr is not None or keys.chosen_keys()
    source = "from the spec" if is_chosen else "by default"
    caveat = ", unless the loop has its own" if recipe.has_own_loop else ""
    return f"{kinds} at rate {keys.optimizer()[1]['lr']:g}, {source}{caveat}"


def _schedule(recipe: Recipe, solver: Solver, spec: RunSpec) -> str:
    policy, steps = spec.solver.lr_policy or "fixed", spec.solver.warmup_steps
    warmup = f", after the spec's warm-up to step {steps:,}" if steps else ""
    if recipe.build_scheduler:
        kinds = recipe.schedule or _kinds(solver.schedulers)
        return f"{kinds}, from {recipe.source_of('build_scheduler')}{warmup}"
    return ("none" if policy == "fixed" else f"{policy}, from the spec") + warmup


def _kinds(objects: Iterable[object]) -> str:
    return listing(dict.fromkeys(type(each).__name__ for each in objects), "and")
